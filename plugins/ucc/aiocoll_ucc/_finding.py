"""Where libucc is and whether its version is known, told without loading it."""

import contextlib
import os
import re
from pathlib import Path

KNOWN_VERSIONS = ((1, 6), (1, 7), (1, 8), (1, 9), (1, 10))
"""Those whose headers agree with our declarations, but for 1.5, which crashes when a peer dies."""
OLDEST_UCX = (1, 15)

_NAME = "libucc.so.1"
_VARIABLE = "AIOCOLL_UCC_LIBRARY"
_CUDA_MODULES = ("ucc/libucc_mc_cuda", "ucc/libucc_ec_cuda")
_REMEDY = f"Run `conda install -c conda-forge ucc=1.8`, or set {_VARIABLE}"


class Unusable(RuntimeError):
    """Says why UCC cannot be used, and what to do."""


def find_library() -> str:
    """A path, or the bare name if it is the system loader that knows the path."""
    if given := os.environ.get(_VARIABLE):
        if not os.path.isfile(given):
            raise Unusable(f"{_VARIABLE}={given} is not a file; set it to the path of {_NAME}")
        return os.path.abspath(given)
    if (prefix := os.environ.get("CONDA_PREFIX")) and Path(prefix, "lib", _NAME).is_file():
        return str(Path(prefix, "lib", _NAME))
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    for folder in filter(None, folders):
        if Path(folder, _NAME).is_file():
            return os.path.abspath(Path(folder, _NAME))
    with contextlib.suppress(OSError):
        if f"/{_NAME}\0".encode() in Path("/etc/ld.so.cache").read_bytes():
            return _NAME
    if any(Path(folder, _NAME).is_file() for folder in ("/usr/lib64", "/usr/lib")):
        return _NAME
    raise Unusable(f"there is no {_NAME} in the conda prefix or on the loader's path. {_REMEDY}")


def has_cuda_modules() -> bool:
    """Whether they are installed beside the library. Whether they load shows only on opening."""
    try:
        library = find_library()
    except Unusable:
        return False
    folder = Path(library).resolve().parent
    return library != _NAME and all(any(folder.glob(f"{name}.so*")) for name in _CUDA_MODULES)


def check_header(library: str) -> None:
    """Refuse an unknown version early, if the library was installed with its headers."""
    if library == _NAME:
        return
    include = Path(library).resolve().parent.parent / "include"
    for name, check in ("ucc", check_version), ("ucp", check_ucx_version):
        with contextlib.suppress(OSError, UnicodeError):
            text = (include / name / "api" / f"{name}_version.h").read_text()
            numbers = dict(re.findall(r"#define UC._API_(MAJOR|MINOR)\s+(\d+)", text))
            if len(numbers) == 2:
                check(library, int(numbers["MAJOR"]), int(numbers["MINOR"]))


def check_ucx_version(library: str, major: int, minor: int) -> None:
    if (major, minor) < OLDEST_UCX:
        oldest = ".".join(map(str, OLDEST_UCX))
        raise Unusable(
            f"{library} runs on UCX {major}.{minor}, and it needs UCX {oldest} or later. {_REMEDY}"
        )


def check_version(library: str, major: int, minor: int) -> None:
    if (major, minor) not in KNOWN_VERSIONS:
        known = ", ".join(f"{a}.{b}" for a, b in KNOWN_VERSIONS)
        raise Unusable(
            f"{library} is UCC {major}.{minor}, whose binary interface is not known; "
            f"those of {known} are. {_REMEDY}"
        )
