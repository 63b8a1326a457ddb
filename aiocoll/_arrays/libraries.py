"""The names of the array libraries, and which of them are loaded."""

import ctypes
import functools
import importlib.util
import os
import sys
from contextlib import suppress
from typing import Any, Final

FOREIGN: Final = "cuda"
"""The library of a CUDA array that is known only through DLPack or the CUDA array interface."""
_MAKERS = ("cupy", "torch.cuda")
ON_CUDA: Final = frozenset([*_MAKERS, FOREIGN])


def imported(name: str) -> Any:
    """The module, or None. It is in sys.modules as soon as any thread starts to import it."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


@functools.cache
def import_quietly(module: str) -> None:
    # Missing or broken, it only means that the arrays are NumPy's.
    with suppress(Exception):
        if module == "torch" and sys.platform == "linux":
            _preload_torch()
        importlib.import_module(module)


def _preload_torch() -> None:
    """Load torch's largest library without the GIL, as the Gloo plugin does for itself."""
    spec = None if "torch" in sys.modules else importlib.util.find_spec("torch")
    if spec is not None and spec.origin is not None:
        dlopen = ctypes.CDLL(None).dlopen
        dlopen.restype = ctypes.c_void_p
        start = os.fsencode(os.path.join(os.path.dirname(spec.origin), "lib", "libtorch_"))
        if dlopen(start + b"global_deps.so", os.RTLD_NOW | os.RTLD_GLOBAL):
            dlopen(start + b"cpu.so", os.RTLD_NOW)


def makers(library: str) -> list[str]:
    """The libraries that may make a new CUDA array for this one, the best first."""
    return list(_MAKERS) if library == FOREIGN else [library] if library in _MAKERS else []
