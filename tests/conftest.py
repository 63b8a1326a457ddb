import gc
import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))

# The suite starts thousands of processes. Each would compile aiocoll, and start spinning threads.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Large tensors get huge pages, as large arrays do, which saves most of their page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

from components import UCC_LIBRARY

if UCC_LIBRARY.exists():
    os.environ.setdefault("AIOCOLL_UCC_LIBRARY", str(UCC_LIBRARY))

import forking
from internals.limits import end_flood_period

pytest_plugins = ["pytester"]
collect_ignore = ["frameworks"]  # `make test-frameworks` names the folder, which overrides this.

# The longest files, then folders of long ones. At the end each would keep one worker busy alone.
_STARTED_FIRST = (
    *("test_weight_sync.py", "test_ray_cluster.py", "test_conformance_backends.py"),
    *("test_process_group_on_cuda.py", "torch_api", "examples", "docs", "gpu", "launchers"),
)

# Folders and files that start many new interpreters, and test no leaks: see quick_imports.
_QUICK_IMPORTS = {
    *("cli", "docs", "examples", "launchers", "mpi", "nccl", "pytest_plugin", "ray_api", "spawn"),
    *("test_across_hosts.py", "test_capture.py", "test_compile.py", "test_every_backend.py"),
    *("test_core_typing.py", "test_differentiable_rules.py", "test_other_users.py"),
}

_LAUNCHER_VARIABLES = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "ALPS_APP_PE", "KUBERNETES_SERVICE_HOST"),
}
_LAUNCHER_PREFIXES = (
    *("AIOCOLL_RANK", "AIOCOLL_WORLD_SIZE", "AIOCOLL_ADDRESS", "AIOCOLL_BACKEND", "AIOCOLL_LOCAL_"),
    *("OMPI_COMM_WORLD_", "OMPI_MCA_ess_", "OMPI_MCA_orte_", "PMI_", "PMIX_"),
    *("SLURM_", "TORCHELASTIC_", "PET_", "FLUX_", "PALS_", "JSM_", "MV2_COMM_", "HOROVOD_"),
)


@pytest.fixture(
    params=[
        pytest.param(("asyncio", {}), id="asyncio"),
        pytest.param(("asyncio", {"use_uvloop": True}), id="uvloop"),
        pytest.param(("trio", {}), id="trio"),
    ]
)
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    """Tests behave the same whatever launched pytest."""
    for name in list(os.environ):
        if name in _LAUNCHER_VARIABLES or name.startswith(_LAUNCHER_PREFIXES):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _no_summed_warnings():
    """A test's warnings are not held back because an earlier test repeated them."""
    yield
    end_flood_period()


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """With all that earlier files have imported, each full collection of garbage would be long."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _quick_imports(request):
    with pytest.MonkeyPatch.context() as patch:
        if _QUICK_IMPORTS & {request.path.name, request.path.parent.name}:
            folder = str(Path(__file__).with_name("quick_imports"))
            patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
            patch.setattr(sys, "path", [*sys.path, folder])  # A pool hands its own path on.
        yield


@pytest.fixture
def forked_ranks():
    """The test's ranks are forked from processes that have done the imports: see forking.py."""
    with forking.forked_ranks():
        yield


@pytest.fixture
def forked_with_torch(forked_ranks):
    with forking.forked_ranks(torch=True):
        yield


@pytest.fixture
def forked_programs():
    """So is every Python program that the test starts, and every one that those start."""
    with forking.forked_programs(children=True):
        yield


def pytest_collection():
    gc.disable()  # Importing the test modules makes many objects, and little garbage.


def pytest_collection_modifyitems(items):
    def place(item):
        names = item.path.name, item.path.parent.name
        found = (_STARTED_FIRST.index(name) for name in names if name in _STARTED_FIRST)
        return next(found, len(_STARTED_FIRST))

    items.sort(key=place)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()
    gc.enable()
