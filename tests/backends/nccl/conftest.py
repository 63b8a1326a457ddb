import pytest
from nccl_helpers import HERE, build, wheel

from aiocoll._cuda.driver import PROTOTYPES


@pytest.fixture(autouse=True)
def _plain_nccl(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_RAS_ENABLE", "0")
    for name in "HOSTID", "MULTI_RANK_GPU_ENABLE", "COMM_BLOCKING", "COMM_ID", "DEBUG":
        monkeypatch.delenv(f"NCCL_{name}", raising=False)
    monkeypatch.delenv("AIOCOLL_NCCL_LIBRARY", raising=False)


@pytest.fixture(scope="session")
def nccl_flags(tmp_path_factory):
    """What compiles the wheel's nccl.h, which needs only two names from the toolkit."""
    folder = tmp_path_factory.mktemp("toolkit")
    (folder / "cuda_fp16.h").touch()
    (folder / "cuda_runtime.h").write_text(
        "#include <stddef.h>\ntypedef struct S* cudaStream_t;\ntypedef struct E* cudaEvent_t;\n"
    )
    return [f"-I{folder}", f"-I{wheel()[1] / 'include'}"]


@pytest.fixture(scope="session")
def build_nccl(nccl_flags):
    return lambda path, version=23003: build(
        path, *nccl_flags, f"-DSTUB_VERSION={version}", HERE / "nccl_stub.c"
    )


@pytest.fixture(scope="session")
def driver_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    rest = [f"__attribute__((weak)) int {name}() {{ return 0; }}" for name in PROTOTYPES]
    (folder / "rest.c").write_text("\n".join(rest))
    build(folder / "libcuda.so.1", HERE / "driver_stub.c", folder / "rest.c")
    return folder
