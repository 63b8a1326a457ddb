"""The NCCL backend: libnccl through its C API, with communicators that never block."""

import os
import sys
from collections.abc import Sequence

from aiocoll.backend import Call, Context, StreamBackend

from . import _finding, _library, _roster, _steps
from ._communicator import Communicator

__all__ = ["NcclBackend"]


class NcclBackend(StreamBackend):
    """Moves CUDA arrays from GPU to GPU, on one communicator."""

    api_version = 1
    priority = 100
    operations = ("send", "recv", "broadcast", "allgather", "allreduce", "reduce", "reduce_scatter")
    dtypes = ("bool", *_library.DTYPES)
    reductions = (*_library.OPS, "and", "or")

    @classmethod
    def reduces(cls, dtype: str, op: str) -> bool:
        return _steps.reduction(dtype, op) is not None

    @classmethod
    def unavailable(cls) -> str | None:
        if sys.platform != "linux":
            return "NCCL runs on Linux only"
        try:
            _finding.require_driver()
            _finding.find_library()
        except _finding.Unusable as error:
            return str(error)
        return None

    @classmethod
    def describe_interface(cls, context: Context) -> str:
        if chosen := os.environ.get("NCCL_SOCKET_IFNAME"):
            return f"NCCL_SOCKET_IFNAME={chosen}"
        return "the interface that NCCL chose, which NCCL_DEBUG=INFO shows"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.gpu is None:
            raise ValueError("NCCL moves CUDA arrays only. Ask for it as {'cuda': 'nccl'}")
        library = _library.load()
        _roster.check_ranks(context, context.gpu.uuid, library.version)
        self._communicator = Communicator(library, context, context.gpu)

    def launch(self, calls: Sequence[Call]) -> None:
        # All are spelled first, so that a bad one cannot leave half a group launched.
        if steps := [_steps.step_for(call, self.context.rank) for call in calls]:
            self._communicator.launch(steps)

    def check(self) -> None:
        self._communicator.check()

    def close(self, *, abort: bool) -> None:
        if abort:
            self._communicator.abort()
        else:
            self._communicator.close()
