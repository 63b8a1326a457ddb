"""The Gloo backend: torch's ProcessGroupGloo over TCP. torch is loaded only when it opens."""

import ctypes
import importlib.util
import os
import sys

from aiocoll.backend import Backend, Call, Context

from ._exiting import exit_held

__all__ = ["GlooBackend"]

_SIGN_BLIND = ("sum", "prod", "and", "or", "xor")
# Gloo rounds 16-bit floats at every hop, loses a NaN in min and max, adds bools up to 2, and has
# no 16-bit integers. Wide unsigned integers pass as signed, which only min and max would notice.
_EXACT = {
    **dict.fromkeys(["float32", "float64"], ("sum", "prod")),
    **dict.fromkeys(["int8", "uint8", "int32", "int64"], (*_SIGN_BLIND, "min", "max")),
    **dict.fromkeys(["uint32", "uint64"], _SIGN_BLIND),
}


def _preload_torch() -> None:
    """Load torch's largest library without the GIL. An import would hold that for all the time."""
    spec = None if "torch" in sys.modules else importlib.util.find_spec("torch")
    if spec is None or spec.origin is None or sys.platform != "linux":
        return
    folder = os.path.join(os.path.dirname(spec.origin), "lib")
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = ctypes.c_void_p
    # In torch's own order and modes. What fails here is left to the import.
    for name, mode in ("global_deps", os.RTLD_GLOBAL), ("cpu", os.RTLD_LOCAL):
        if not dlopen(os.fsencode(f"{folder}/libtorch_{name}.so"), os.RTLD_NOW | mode):
            return


class GlooBackend(Backend):
    """Moves host arrays between any hosts, wherever torch is installed."""

    api_version = 1
    priority = 50
    # Gloo's reduce overwrites the buffers off the root, and its gathers copy through a temporary.
    # Its broadcast and alltoall send what the core would, but cannot be ended half way.
    operations = ("send", "recv", "allreduce")

    @classmethod
    def unavailable(cls) -> str | None:
        if importlib.util.find_spec("torch") is None:
            return "Gloo comes with torch, which is not installed: pip install 'aiocoll[gloo]'"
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
                _preload_torch()
                from ._engine import Engine

                self._engine = Engine(context)

    def start(self, call: Call) -> None:
        assert self._engine is not None
        self._engine.start(call)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
