"""The NCCL backend: libnccl through its C API, with communicators that never block."""

import ctypes
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from aiocoll.backend import Call, Context, ExitHold, StreamBackend

from . import _finding, _library, _roster, _steps
from ._library import CUDA_ERROR, IN_PROGRESS, SUCCESS, NcclError, UniqueId

__all__ = ["NcclBackend"]

_log = logging.getLogger("aiocoll")

_YIELD_SECONDS = 0.0005
_LONGEST_SLEEP_SECONDS = 0.01
_CLOSE_SECONDS = 2.0
_ABORT_SECONDS = 5.0
_MOST_SHAPES = 4096


class NcclBackend(StreamBackend):
    """Moves CUDA arrays from GPU to GPU, on one communicator. One thread at a time uses it."""

    api_version = 1
    priority = 100
    operations = ("send", "recv", "broadcast", "allgather", "allreduce", "reduce", "reduce_scatter")
    dtypes = ("bool", *_library.DTYPES)
    reductions = (*_library.OPS, "and", "or", "fmin", "fmax")
    in_place = True

    @classmethod
    def reduces(cls, dtype: str, op: str) -> bool:
        return _steps.reduction(dtype, op) is not None

    @classmethod
    def unavailable(cls) -> str | None:
        if sys.platform != "linux":
            return "NCCL runs on Linux only"
        try:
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
        self._nccl = _library.load()
        _roster.check_ranks(context, context.gpu.uuid, self._nccl.version)
        self._stream = context.gpu.stream
        # NCCL connects at each algorithm's first launch, and picks the algorithm by the size.
        self._connected: set[tuple[object, ...]] = set()
        self._handle = ctypes.c_void_p()
        self._connect()

    def _connect(self) -> None:
        nccl, rank, size = self._nccl, self.context.rank, self.context.world_size
        ids = self.context.exchange(b"" if rank else nccl.new_unique_id())
        handle, config = ctypes.byref(self._handle), ctypes.byref(_library.non_blocking())
        self._hold = ExitHold("NCCL")  # Its own threads use CUDA until the handle is freed.
        try:
            unique = UniqueId.from_buffer_copy(ids[0])
            nccl.call("ncclCommInitRankConfig", handle, size, unique, rank, config)
            self._settle("connecting", self.context.interrupted.is_set)
            # Older releases keep the opening job in this thread's storage until the next real
            # call, and this thread may be gone by then.
            nccl.call("ncclCommCount", self._handle, ctypes.byref(ctypes.c_int()))
        except BaseException as error:
            if not self._handle:
                self._hold.release()
            self.close(abort=True)
            if isinstance(error, NcclError) and error.code == CUDA_ERROR:
                hint = f"Check that the driver is new enough for the CUDA of {nccl.path}"
                raise NcclError(f"{error}. {hint}", error.code) from None
            raise

    def launch(self, calls: Sequence[Call]) -> None:
        # All are spelled first, so that a bad one cannot leave half a group launched.
        if not (steps := [_steps.step_for(call, self.context.rank) for call in calls]):
            return
        call, interrupted = self._nccl.call, self.context.interrupted.is_set
        call("ncclGroupStart")
        try:
            for name, arguments in steps:
                call(name, *arguments, self._handle, self._stream)
        except BaseException:
            with suppress(NcclError):  # It repeats the error.
                call("ncclGroupEnd")
            raise
        call("ncclGroupEnd")
        # Until then the kernels may not be on the stream, and an event would fire too soon.
        self._settle("a launch", interrupted)
        if len(steps) == 1 and calls[0].kind not in ("send", "recv"):
            if len(self._connected) >= _MOST_SHAPES:
                self._connected.clear()
            self._connected.add(_shape_of(calls[0]))

    def status_function(self) -> tuple[int, int, int]:
        return self._nccl.address_of("ncclCommGetAsyncError"), self._handle.value or 0, IN_PROGRESS

    def launch_function(self, call: Call) -> Sequence[int] | None:
        if not (call.inputs or call.outputs) or _shape_of(call) not in self._connected:
            return None
        name, arguments = _steps.step_for(call, self.context.rank)
        words = self._nccl.address_of(name), *arguments, self._handle.value, self._stream
        return [word or 0 for word in words]

    def check(self) -> None:
        self._in_progress("an operation")

    def close(self, *, abort: bool) -> None:
        if not self._handle:
            return
        deadline = time.monotonic() + _CLOSE_SECONDS
        if not abort and self._finalize(deadline):
            # It waits for the host's other ranks, which need not close. It can end without us.
            self._release("ncclCommDestroy", deadline - time.monotonic())
        elif not self._release("ncclCommAbort", _ABORT_SECONDS):
            _log.warning(
                "NCCL has not aborted after %g s. Another communicator's kernel may be stuck on "
                "this GPU: abort that one too",
                _ABORT_SECONDS,
            )

    def _finalize(self, deadline: float) -> bool:
        with suppress(NcclError, InterruptedError):
            if not self._in_progress("an operation"):
                self._nccl.call("ncclCommFinalize", self._handle)
                self._settle("closing", lambda: time.monotonic() > deadline)
                return True
        return False

    def _release(self, name: str, seconds: float) -> bool:
        """Both ways to free the handle block, even in this mode. Say whether it ended in time."""
        handle, self._handle = self._handle, ctypes.c_void_p()
        # NCCL ends by restoring its thread's device. With none, it would start a context on GPU 0.
        enter_context = _library.this_context()

        def release() -> None:
            try:
                enter_context()
                self._nccl.call(name, handle)
            except NcclError as error:
                _log.warning("%s", error)
            finally:
                self._hold.release()

        thread = threading.Thread(target=release, name="aiocoll-nccl-close", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python is exiting.
            release()
            return True
        thread.join(max(seconds, 0))
        return not thread.is_alive()

    def _in_progress(self, what: str) -> bool:
        state = ctypes.c_int()
        self._nccl.call("ncclCommGetAsyncError", self._handle, ctypes.byref(state))
        if state.value not in (SUCCESS, IN_PROGRESS):
            raise self._nccl.error(what, state.value)
        return state.value == IN_PROGRESS

    def _settle(self, what: str, give_up: Callable[[], bool]) -> None:
        began = time.monotonic()
        while self._in_progress(what):
            if give_up():
                raise InterruptedError(f"the group ended while NCCL was busy with {what}")
            if (waited := time.monotonic() - began) < _YIELD_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 8, _LONGEST_SLEEP_SECONDS))


def _shape_of(call: Call) -> tuple[object, ...]:
    first = (call.inputs or call.outputs)[0]
    return call.kind, call.op, call.peer, call.op and first.dtype, first.nbytes
