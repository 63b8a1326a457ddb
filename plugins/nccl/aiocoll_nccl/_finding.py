"""Which libnccl to use, and what is wrong with it, told without loading it."""

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path

OLDEST = 22602
"""2.26.2, which fixed hangs in abort."""
NAME = "libnccl.so.2"

_VARIABLE = "AIOCOLL_NCCL_LIBRARY"
REMEDY = f"Install aiocoll with its `cu12` or `cu13` extra, or a CUDA torch, or set {_VARIABLE}"


class Unusable(RuntimeError):
    """Says why NCCL cannot be used, and what to do."""


def find_library() -> str:
    """A path, or the bare name if it is the system loader that knows the path."""
    if given := os.environ.get(_VARIABLE):
        return _check_given(given)
    wheel, releases = _find_wheel()
    if len(releases) > 1:
        raise Unusable(
            f"{' and '.join(releases)} are both installed, and each overwrites the other's {NAME}. "
            f"Run `pip uninstall {' '.join(releases)}`, then install the one for your CUDA"
        )
    with contextlib.suppress(OSError):
        ctypes.CDLL(NAME, mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
        return NAME  # The loader answers with the copy that it has, such as torch's.
    if wheel is not None:
        for version in releases.values():
            check_version(str(wheel), version)
        return str(wheel)
    if not _on_loader_path():
        raise Unusable(f"there is no {NAME} in site-packages or on the loader's path. {REMEDY}")
    return NAME


def check_version(library: str, version: int) -> None:
    if version < OLDEST:
        raise Unusable(
            f"{library} is NCCL {spell(version)}, and {spell(OLDEST)} or later is needed. Upgrade "
            "nvidia-nccl-cu12 or nvidia-nccl-cu13, or the torch that brought it"
        )


def spell(version: int) -> str:
    major, rest = divmod(version, 10000 if version >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _check_given(given: str) -> str:
    if not os.path.isfile(given):
        raise Unusable(f"{_VARIABLE}={given} is not a file; set it to the path of {NAME}")
    with contextlib.suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="replace")
        for mapped in set(re.findall(r"/.*/libnccl\.so[.\d]*$", maps, re.MULTILINE)):
            if not os.path.samefile(mapped, given):
                raise Unusable(
                    f"{_VARIABLE}={given} would be a second NCCL beside {mapped}, which is "
                    "loaded. Unset it, or name that file in LD_PRELOAD so that all use it"
                )
    return os.path.abspath(given)


def _find_wheel() -> tuple[Path | None, dict[str, int]]:
    """The library, and the version of each distribution that claims it."""
    for folder in sys.path:
        if (library := Path(folder, "nvidia", "nccl", "lib", NAME)).is_file():
            names = "\n".join(sorted(os.listdir(folder or ".")))
            found = re.findall(r"(?m)^nvidia_nccl_(cu\d+)-(\d+)\.(\d+)\.(\d+).*\.dist-info$", names)
            return library.absolute(), {
                f"nvidia-nccl-{cuda}": int(major) * 10000 + int(minor) * 100 + int(patch)
                for cuda, major, minor, patch in found
            }
    return None, {}


def _on_loader_path() -> bool:
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/lib64", "/usr/lib"]
    folders.append(os.path.join(sys.base_prefix, "lib"))  # conda's Python looks there.
    if any(Path(folder, NAME).is_file() for folder in folders if folder):
        return True
    with contextlib.suppress(OSError):
        return f"/{NAME}\0".encode() in Path("/etc/ld.so.cache").read_bytes()
    return False
