"""A non-blocking communicator, from its making to its end. One thread at a time uses it."""

import ctypes
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from aiocoll.backend import Context, Gpu

from ._library import CUDA_ERROR, IN_PROGRESS, SUCCESS, Library, NcclError, UniqueId, non_blocking

Step = tuple[str, tuple[int | None, ...]]
"""A function, and its arguments up to the communicator."""

_log = logging.getLogger("aiocoll")

_YIELD_SECONDS = 0.0005
_LONGEST_SLEEP_SECONDS = 0.01
_CLOSE_SECONDS = 2.0
_ABORT_SECONDS = 5.0

# NCCL forbids parallel launches on two communicators of one device.
_launching: dict[int, threading.Lock] = {}


class Communicator:
    """One rank's NCCL communicator, which queues its work on the group's stream."""

    def __init__(self, library: Library, context: Context, gpu: Gpu) -> None:
        self._library = library
        self._interrupted = context.interrupted
        self._stream = gpu.stream
        self._lock = _launching.setdefault(gpu.ordinal, threading.Lock())
        self._handle = ctypes.c_void_p()
        unique = context.exchange(b"" if context.rank else library.new_unique_id())[0]
        # Without the lock: ranks may open their groups in different orders.
        try:
            library.call(
                "ncclCommInitRankConfig",
                ctypes.byref(self._handle),
                context.world_size,
                UniqueId.from_buffer_copy(unique),
                context.rank,
                ctypes.byref(non_blocking()),
            )
            self._settle("connecting", self._interrupted.is_set)
            # Older releases keep the opening job in this thread's storage until the next real
            # call, and this thread may be gone by then.
            library.call("ncclCommCount", self._handle, ctypes.byref(ctypes.c_int()))
        except BaseException as error:
            self.abort()
            if isinstance(error, NcclError) and error.code == CUDA_ERROR:
                hint = f"Check that the driver is new enough for the CUDA of {library.path}"
                raise NcclError(f"{error}. {hint}", error.code) from None
            raise

    def launch(self, steps: Sequence[Step]) -> None:
        call = self._library.call
        with self._device_lock():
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
            self._settle("a launch", self._interrupted.is_set)

    def check(self) -> None:
        self._in_progress("an operation")

    def close(self) -> None:
        if not self._handle:
            return
        deadline = time.monotonic() + _CLOSE_SECONDS
        try:
            if self._in_progress("an operation"):
                raise InterruptedError
            self._library.call("ncclCommFinalize", self._handle)
            self._settle("closing", lambda: time.monotonic() > deadline)
        except (NcclError, InterruptedError):
            self.abort()
        else:
            # It waits for the host's other ranks, which need not close. It can end without us.
            self._release("ncclCommDestroy", deadline - time.monotonic())

    def abort(self) -> None:
        if self._handle and not self._release("ncclCommAbort", _ABORT_SECONDS):
            _log.warning(
                "NCCL has not aborted after %g s. Another communicator's kernel may be stuck on "
                "this GPU: abort that one too",
                _ABORT_SECONDS,
            )

    def _release(self, name: str, seconds: float) -> bool:
        """Both ways to free the handle block, even in this mode. Say whether it ended in time."""
        handle, self._handle = self._handle, ctypes.c_void_p()

        def release() -> None:
            try:
                self._library.call(name, handle)
            except NcclError as error:
                _log.warning("%s", error)

        thread = threading.Thread(target=release, name="aiocoll-nccl-close", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python is exiting.
            release()
            return True
        thread.join(max(seconds, 0))
        return not thread.is_alive()

    @contextmanager
    def _device_lock(self) -> Iterator[None]:
        while not self._lock.acquire(timeout=_LONGEST_SLEEP_SECONDS):
            if self._interrupted.is_set():
                raise InterruptedError("the group ended while another was launching on its GPU")
        try:
            yield
        finally:
            self._lock.release()

    def _in_progress(self, what: str) -> bool:
        state = ctypes.c_int()
        self._library.call("ncclCommGetAsyncError", self._handle, ctypes.byref(state))
        if state.value not in (SUCCESS, IN_PROGRESS):
            raise self._library.error(what, state.value)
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
