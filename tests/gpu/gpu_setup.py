"""Makes a checkout runnable with what is installed, and lets ranks share a GPU under NCCL."""

import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
_BUILD_SECONDS = 300

# NCCL takes processes with different host ids for different machines. NVIDIA does not support it.
_SHARING = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}
_SITECUSTOMIZE = """
import importlib, os, sys
os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
sys.path.remove(os.path.dirname(__file__))
this = sys.modules.pop("sitecustomize")
try:
    importlib.import_module("sitecustomize")  # The one that this hides.
except ImportError:
    sys.modules["sitecustomize"] = this
"""


def python_path(*first):
    return os.pathsep.join(filter(None, [*map(str, first), os.environ.get("PYTHONPATH")]))


def sharing(folder):
    """The variables for a job with more ranks than there are GPUs."""
    (folder := folder / "sharing").mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return {**_SHARING, "PYTHONPATH": python_path(folder)}


def use_checkout(folder, native=None):
    """Unless aiocoll is installed, stand in for an install, here and in child processes.

    ``native`` is the compiled module's file. Without it, the module is built.
    """
    with suppress(metadata.PackageNotFoundError):
        metadata.distribution("aiocoll")
        return
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [" = ".join(each) for each in project["entry-points"]["aiocoll.backends"].items()]
    (record := folder / f"aiocoll-{project['version']}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: aiocoll\nVersion: {project['version']}\n")
    (record / "entry_points.txt").write_text("\n".join(["[aiocoll.backends]", *lines]))
    for package in ROOT / "aiocoll", *ROOT.glob("plugins/*/aiocoll_*/"):
        shutil.copytree(package, folder / package.name)
    os.environ["PYTHONPATH"] = python_path(folder)
    os.environ["PYTHONSAFEPATH"] = "1"  # Or the working directory's aiocoll would hide this one.
    sys.path.insert(0, str(folder))
    if native is None:
        _build_native(folder)
    else:
        shutil.copy(native, folder / "aiocoll")


def _build_native(folder):
    work, python = folder / "build", f"-DPython_EXECUTABLE={sys.executable}"
    jobs = str(len(os.sched_getaffinity(0)))
    try:
        for arguments in (
            [ROOT / "native", "-B", work, python, "-DSKBUILD=1", "-DCMAKE_BUILD_TYPE=Release"],
            ["--build", work, "--parallel", jobs],
            ["--install", work, "--prefix", folder],
        ):
            command = ["cmake", *arguments]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=_BUILD_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(
            f"aiocoll._native was not built: {error}\nIt takes CMake, a C++ compiler and Python's "
            "headers. Or install aiocoll, or give a built module in --native."
        )
