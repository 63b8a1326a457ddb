"""The UCC backend: libucc through its C API, introduced over the rendezvous and with no MPI."""

import importlib.util
import os
import sys

from aiocoll.backend import Backend, Call, Context

from . import _finding

__all__ = ["UccBackend"]

_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))


class _Devices:
    """A class attribute that follows whichever library would be loaded now."""

    def __get__(self, instance: object, owner: type) -> tuple[str, ...]:
        return ("cpu", "cuda") if _finding.has_cuda_modules() else ("cpu",)


class UccBackend(Backend):
    api_version = 1
    priority = 60
    devices = _Devices()
    operations = (
        *("send", "recv", "broadcast", "allgather", "alltoall"),
        *("allreduce", "reduce", "reduce_scatter"),
    )
    # UCC has no bool, and rounds 16-bit floats at every step.
    dtypes = (*_INTEGERS, "float32", "float64")
    reductions = ("sum", "prod", "min", "max", "and", "or", "xor")

    @classmethod
    def reduces(cls, dtype: str, op: str) -> bool:
        # Its min and max can drop a NaN.
        return super().reduces(dtype, op) and (dtype in _INTEGERS or op in ("sum", "prod"))

    @classmethod
    def unavailable(cls) -> str | None:
        if sys.platform != "linux":
            return "UCC runs on Linux only"
        if importlib.util.find_spec("cffi") is None:
            return "cffi is not installed; install aiocoll with its `ucc` extra"
        try:
            _finding.check_header(_finding.find_library())
        except _finding.Unusable as error:
            return str(error)
        return None

    @classmethod
    def describe_interface(cls, context: Context) -> str:
        from ._network import default_devices

        if (chosen := os.environ.get("UCX_NET_DEVICES")) is not None:
            return f"UCX_NET_DEVICES={chosen}"
        return f"interface {' or '.join(default_devices(context))}"

    def __init__(self, context: Context) -> None:
        from ._progress import Progress
        from ._team import Team

        super().__init__(context)
        self._progress = Progress(Team(context), context.gpu) if context.world_size > 1 else None

    def start(self, call: Call) -> None:
        if self._progress is None:
            raise ValueError(f"a group of one has no peer for a {call.kind}")
        self._progress.start(call)

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()
