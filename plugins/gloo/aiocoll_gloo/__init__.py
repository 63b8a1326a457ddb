"""The Gloo backend: torch's ProcessGroupGloo over TCP. torch is loaded only when it opens."""

import importlib.util
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from aiocoll.backend import Backend, Call, Context, preload_torch

from ._exiting import exit_held

__all__ = ["GlooBackend"]

# The plugin depends on torch's private bindings and on the layout of its C++.
_OLDEST_TORCH, _NEWEST_TORCH = (2, 9), (2, 14)
_SIGN_BLIND = ("sum", "prod", "and", "or", "xor")
# Gloo rounds 16-bit floats at every hop, loses a NaN in min and max, adds bools up to 2, and has
# no 16-bit integers. Wide unsigned integers pass as signed, which only min and max would notice.
_EXACT = {
    **dict.fromkeys(["float32", "float64"], ("sum", "prod")),
    **dict.fromkeys(["int8", "uint8", "int32", "int64"], (*_SIGN_BLIND, "min", "max")),
    **dict.fromkeys(["uint32", "uint64"], _SIGN_BLIND),
}


def _version(package: str) -> str:
    """Read the version of the torch whose ``__init__.py`` is given, without importing it."""
    with suppress(OSError, IndexError):
        text = Path(package).with_name("version.py").read_text()
        return str(re.findall(r"^__version__ = ['\"](.+)['\"]", text, re.MULTILINE)[0])
    return "of an unknown version"


class GlooBackend(Backend):
    """Moves host arrays between any hosts, wherever torch is installed."""

    api_version = 1
    priority = 50
    # Gloo's reduce overwrites the buffers off the root, and its gathers copy through a temporary.
    # Its broadcast and alltoall send what the core would, but cannot be ended half way.
    operations: Collection[str] = ("send", "recv", "allreduce")  # type: ignore[misc]

    @classmethod
    def unavailable(cls) -> str | None:
        if (spec := importlib.util.find_spec("torch")) is None or spec.origin is None:
            return "Gloo comes with torch, which is not installed: pip install 'aiocoll[gloo]'"
        version = _version(spec.origin)
        if not _OLDEST_TORCH <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= _NEWEST_TORCH:
            wanted = "{}.{} to {}.{}".format(*_OLDEST_TORCH, *_NEWEST_TORCH)
            return f"Gloo needs torch {wanted}, not torch {version}: pip install 'aiocoll[gloo]'"
        return None

    @classmethod
    def reduces(cls, dtype: str, op: str) -> bool:
        return op in _EXACT.get(dtype, ())

    @classmethod
    def describe_interface(cls, context: Context) -> str:
        if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
            return f"GLOO_SOCKET_IFNAME={chosen}"
        return super().describe_interface(context)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._engine = None
        if context.world_size > 1:  # A lone rank is given no calls, so it is spared the import.
            with exit_held(True):
                preload_torch()
                from ._engine import Engine

                self._engine = Engine(context)
            if not self._engine.ends_collectives:  # All ranks agree on that.
                self.operations = ("send", "recv")

    def start(self, call: Call) -> None:
        assert self._engine is not None
        self._engine.start(call)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
