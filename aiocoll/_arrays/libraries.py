"""The names of the array libraries, and which of them are loaded."""

import functools
import importlib.util
import sys
from contextlib import suppress
from typing import Any, Final

from aiocoll._core.libtorch import preload_torch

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
        if module == "torch":
            preload_torch()
        importlib.import_module(module)


def makers(library: str) -> list[str]:
    """The libraries that may make a new CUDA array for this one, the best first."""
    return list(_MAKERS) if library == FOREIGN else [library] if library in _MAKERS else []
