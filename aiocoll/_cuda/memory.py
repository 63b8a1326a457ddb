"""The memory that a group's CUDA calls work in: scratch on the device, and slabs on the host."""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, Final

import numpy as np

from aiocoll._algorithms.memory import HOST, Array, Memory
from aiocoll._cuda.device import Device, Event, copy, get_device
from aiocoll._cuda.driver import CudaError, fetch
from aiocoll._cuda.libraries import scratch
from aiocoll._cuda.view import DeviceView
from aiocoll.backend import Context

SLAB_BYTES: Final = 16 * 2**20
MAX_SLABS: Final = 8
_ALIGNMENT = 128
_PORTABLE = 1  # Pinned for every device.
_SHORTEST_SLEEP_SECONDS = 0.00002
LONGEST_SLEEP_SECONDS: Final = 0.02


class Interrupted(RuntimeError):
    """A wait was cut short by the group's end."""

    def __init__(self) -> None:
        super().__init__("the group ended while a CUDA operation was running")


class _Slab:
    """`SLAB_BYTES` of host memory: pinned, or else pageable."""

    def __init__(self, pinned_at: int = 0) -> None:
        self.pageable = None if pinned_at else np.empty(SLAB_BYTES, np.uint8)
        self.address = pinned_at if self.pageable is None else self.pageable.ctypes.data
        self.last_copy: Event | None = None

    def is_idle(self) -> bool:
        with suppress(CudaError):  # A device that has failed copies nothing more.
            return self.last_copy is None or self.last_copy.done()
        return True


class _Pool:
    """The process's slabs. A pinned one is never freed, since that waits for the whole device.

    Taking never waits: ranks whose groups each held what another's needed would deadlock. So a slab
    is of pageable memory, which is only slower, while all the pinned ones are in use.
    """

    def __init__(self) -> None:
        self.returned: deque[_Slab] = deque()  # A finaliser adds to it, so that needs no lock.
        self._pinned = 0
        self._lock = threading.Lock()

    def take(self, device: Device) -> _Slab:
        with self._lock:
            for _ in range(len(self.returned)):
                slab = self.returned.popleft()
                if not slab.is_idle():
                    self.returned.append(slab)
                elif slab.pageable is None:
                    slab.last_copy = None
                    return slab
            if self._pinned >= MAX_SLABS:
                return _Slab()
            self._pinned += 1
        try:
            with device.current():
                return _Slab(fetch("cuMemHostAlloc", ctypes.c_void_p, SLAB_BYTES, _PORTABLE))
        except CudaError:
            with self._lock:
                self._pinned -= 1
            return _Slab()


_pool = _Pool()


class DeviceMemory(Memory):
    """Works in the order of a group's stream. We have no kernels, so the host does the arithmetic.

    ``check`` raises if the work that it waits for has failed.
    """

    def __init__(self, context: Context, check: Callable[[], None]) -> None:
        assert context.gpu is not None
        self._device, self.stream = get_device(context.gpu.ordinal), context.gpu.stream
        self._interrupted = context.interrupted
        self._check = check
        self._room: DeviceView | None = None
        self._used = 0

    @contextmanager
    def taking_from(self, room: DeviceView | None) -> Iterator[None]:
        """Have `empty` use these bytes, which the caller holds until the work has ended."""
        self._room, self._used = room, 0
        try:
            yield
        finally:
            self._room = None

    def reuse(self) -> None:
        """Nothing more will be queued on what `empty` has given so far."""
        self._used = 0

    def empty(self, count: int, dtype: np.dtype[Any]) -> Any:
        begin, nbytes = self._used, count * dtype.itemsize
        if self._room is None or begin + nbytes > self._room.size:
            return scratch(nbytes, self._device, self.stream).view(dtype)
        self._used += aligned(nbytes)
        return self._room[begin : begin + nbytes].view(dtype)

    def copy(self, target: Any, source: Any) -> None:
        """Each is a contiguous `DeviceView`, or part of a `slab`."""
        if target.nbytes != source.nbytes:
            raise ValueError(f"{source.nbytes} bytes met an output of {target.nbytes}")
        if (to := _address(target)) != (of := _address(source)):
            copy(self._device, to, of, source.nbytes, self.stream)

    def combine(self, rows: Any, out: Any, dtype: str, op: str) -> None:
        """The composer's scratch buffers are far smaller than a slab."""
        if len(rows) == 1:
            return self.copy(out, rows)
        with self.slab() as slab:
            room = slab.view(out.dtype)
            table, total = room[: rows.size], room[rows.size : rows.size + out.size]
            self.copy(table, rows)
            self.drain()
            HOST.combine(table.reshape(rows.shape), total, dtype, op)
            self.copy(out, total)

    def divide(self, array: Any, count: int) -> None:
        width = SLAB_BYTES // array.itemsize
        with self.slab() as slab:
            for at in range(0, array.size, width):
                chunk = array[at : at + width]
                place = slab.view(array.dtype)[: chunk.size]
                self.copy(place, chunk)
                self.drain()
                HOST.divide(place, count)
                self.copy(chunk, place)

    def drain(self) -> None:
        """Wait for all that is on the stream, or until soon after the group ends.

        It polls, since the driver's own wait could not be ended to abort a stuck kernel.
        """
        event, start = Event(self._device, self.stream), monotonic()
        while not event.done():
            self._check()
            seconds = max((monotonic() - start) / 8, _SHORTEST_SLEEP_SECONDS)
            if self._interrupted.wait(min(seconds, LONGEST_SLEEP_SECONDS)):
                raise Interrupted

    @contextmanager
    def slab(self) -> Iterator[Array]:
        """Lend `SLAB_BYTES` of host memory. Leaving waits for the copies."""
        slab = _pool.take(self._device)
        loan: Any = (ctypes.c_char * SLAB_BYTES).from_address(slab.address)
        # After a failure an engine may go on using the memory, for as long as it holds an array.
        give_back = weakref.finalize(loan, _pool.returned.append, slab)
        try:
            if slab.pageable is not None:
                self.drain()  # Or a copy would wait for the stream, and not be interrupted.
            yield np.frombuffer(loan, np.uint8)
            self.drain()
        except BaseException:
            with suppress(CudaError):
                slab.last_copy = Event(self._device, self.stream)
            raise
        if slab.pageable is None:
            give_back()
        else:
            give_back.detach()


def aligned(nbytes: int, alignment: int = _ALIGNMENT) -> int:
    """The room that an array of this size takes, by default in a workspace."""
    return nbytes + -nbytes % alignment


def _address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.address)
