"""The process's pinned host memory. It is never freed, since that waits for the whole device."""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Final

import numpy as np

from aiocoll._algorithms.arithmetic import Array
from aiocoll._cuda.device import Device, Event, copy
from aiocoll._cuda.driver import CudaError, fetch
from aiocoll._cuda.waiting import wait_for

SLAB_BYTES: Final = 16 * 2**20
MAX_SLABS: Final = 8
_PORTABLE = 1  # Pinned for every device.


class _Slab:
    """`SLAB_BYTES` of host memory: pinned, or else pageable."""

    def __init__(self, pinned_at: int | None) -> None:
        self.pageable = None if pinned_at else np.empty(SLAB_BYTES, np.uint8)
        self.address = self.pageable.ctypes.data if self.pageable is not None else pinned_at or 0
        self.last_copy: Event | None = None

    def is_idle(self) -> bool:
        try:
            return self.last_copy is None or self.last_copy.done()
        except CudaError:  # A device that has failed copies nothing more.
            return True


class _Pool:
    """The process's slabs.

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
                return _Slab(None)
            self._pinned += 1
        try:
            with device.current():
                return _Slab(fetch("cuMemHostAlloc", ctypes.c_void_p, SLAB_BYTES, _PORTABLE))
        except CudaError:
            with self._lock:
                self._pinned -= 1
            return _Slab(None)


_pool = _Pool()


class HostDeviceCopier:
    """Copies between the host and a device, in the order of one stream."""

    def __init__(
        self, device: Device, stream: int, interrupted: threading.Event, check: Callable[[], None]
    ) -> None:
        self._device = device
        self._stream = stream
        self._interrupted = interrupted
        self._check = check

    def copy(self, target: Any, source: Any) -> None:
        """Each is a contiguous `DeviceView`, or part of a `slab`."""
        if target.nbytes != source.nbytes:
            raise ValueError(f"{source.nbytes} bytes met an output of {target.nbytes}")
        copy(self._device, _address(target), _address(source), source.nbytes, self._stream)

    def drain(self) -> None:
        """Wait for all that is on the stream."""
        wait_for(Event(self._device, self._stream), self._interrupted, self._check)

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
                slab.last_copy = Event(self._device, self._stream)
            raise
        if slab.pageable is None:
            give_back()
        else:
            give_back.detach()


def _address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.address)
