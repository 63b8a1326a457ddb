"""Makes a checkout runnable with no network, and lets ranks share a GPU under NCCL."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / ".gpu-wheels"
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


def digest(*folders):
    """Changes whenever the source in them does."""
    found = hashlib.sha256()
    for path in sorted(each for folder in folders for each in (ROOT / folder).rglob("*")):
        if path.suffix in (".py", ".cpp", ".hpp", ".txt"):
            found.update(bytes(path.relative_to(ROOT)) + path.read_bytes())
    return found.hexdigest()[:16]


def project():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def wheels_for(wheels, machine):
    """The part of that folder which suits this Python on that kind of CPU."""
    return wheels / f"{sys.implementation.cache_tag}-{machine}"


def native_in(gathered):
    """Where the module is that was built from native/ as it is now."""
    return gathered / f"native-{digest('native')}"


def use_checkout(folder, wheels):
    """Unless aiocoll is installed, stand in for an install, here and in child processes.

    The Python source is always the checkout's, so a change to it needs no new wheels.
    """
    if _version("aiocoll"):
        return
    gathered = wheels_for(wheels, platform.machine())
    # CuPy and torch are known to work with the NumPy that is beside them.
    has_numpy = int((_version("numpy") or "0").partition(".")[0]) >= 2
    for wheel in gathered.glob("*.whl"):
        if not (has_numpy and wheel.name.startswith("numpy-")):
            shutil.unpack_archive(wheel, folder, "zip")
    _copy_checkout(folder)
    os.environ["PYTHONPATH"] = python_path(folder)
    os.environ["PYTHONSAFEPATH"] = "1"  # Or the working directory's aiocoll would hide this one.
    sys.path.insert(0, str(folder))
    names = [re.match(r"[\w-]+", each)[0] for each in project()["dependencies"]]
    if missing := [name for name in names if not _version(name)]:
        python = "{}.{}".format(*sys.version_info)
        sys.exit(
            f"This Python lacks {', '.join(missing)}, and they are not in {gathered}. On a machine "
            f"that is online, run `make gpu-wheels GPU_PYTHON={python} "
            f"GPU_CPU={platform.machine()}`, and bring {wheels.name} here."
        )
    if why := _use_native(native_in(gathered), folder):
        print(f"Building aiocoll._native, since {why}", flush=True)
        _build_native(folder)


def _version(name):
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)


def _copy_checkout(folder):
    version, lines = project()["version"], []
    for group, entries in project()["entry-points"].items():
        lines += [f"[{group}]", *map(" = ".join, entries.items())]
    (record := folder / f"aiocoll-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: aiocoll\nVersion: {version}\n")
    (record / "entry_points.txt").write_text("\n".join(lines))
    for package in ROOT / "aiocoll", *ROOT.glob("plugins/*/aiocoll_*/"):
        shutil.copytree(package, folder / package.name)


def _use_native(built, folder):
    """Take the module that was built elsewhere, or say why not."""
    for module in built.glob("_native.*"):
        copy = shutil.copy(module, folder / "aiocoll")
        command = [sys.executable, "-c", "import aiocoll._native"]
        loaded = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if loaded.returncode == 0:
            return None
        os.unlink(copy)
        return f"{module} does not load here: {loaded.stderr.strip().splitlines()[-1:]}"
    return "none was gathered for native/ as it is now"


def _build_native(folder):
    work, python = folder / "build", f"-DPython_EXECUTABLE={sys.executable}"
    jobs = str(len(os.sched_getaffinity(0)))
    options = ["-DSKBUILD=1", "-DCMAKE_BUILD_TYPE=Release"]
    options += ["-GNinja"] if shutil.which("ninja") else []
    try:
        for arguments in (
            [ROOT / "native", "-B", work, python, *options],
            ["--build", work, "--parallel", jobs],
            ["--install", work, "--prefix", folder],
        ):
            command = ["cmake", *arguments]
            subprocess.run(command, check=True, timeout=_BUILD_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(
            f"aiocoll._native was not built: {error}\nIt takes CMake, a C++ compiler and Python's "
            "headers. Or run `make gpu-wheels` on a machine with this CPU and no newer a Linux."
        )
