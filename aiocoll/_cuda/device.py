"""Devices, streams and events. A stream is the driver's handle, as an int."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_int, c_uint64, c_void_p

from aiocoll._arrays.binding import Binding
from aiocoll._core.errors import BackendUnavailableError
from aiocoll._core.once import once
from aiocoll._cuda.driver import NOT_READY, CudaError, call, fetch

_NON_BLOCKING = 1
_SLEEPING_UNTIMED = 1 | 2
_RELAXED_CAPTURE = 2
_DEVICE_ORDINAL = 9
_MOST_SPARE_EVENTS = 256
_CAPTURE_IMPLICIT = 906  # The answer for the legacy stream, while one that it joins captures.


class Device:
    """One GPU's primary context, which torch and CuPy use too. Get it from `get_device`."""

    def __init__(self, ordinal: int) -> None:
        count = fetch("cuDeviceGetCount", c_int)
        if not 0 <= ordinal < count:
            raise CudaError(
                f"there is no cuda:{ordinal}, as {count} GPUs are visible. Check device= and "
                "CUDA_VISIBLE_DEVICES"
            )
        handle = fetch("cuDeviceGet", c_int, ordinal)
        uuid = ctypes.create_string_buffer(16)
        call("cuDeviceGetUuid_v2", uuid, handle)
        self.ordinal = ordinal
        self.uuid = uuid.raw
        self.context = fetch("cuDevicePrimaryCtxRetain", c_void_p, handle)
        self.spare_events: list[int] = []

    def __str__(self) -> str:
        return f"cuda:{self.ordinal}"

    def current(self) -> "_Current":
        """Make it this thread's device, and then restore the one before."""
        return _Current(self)

    def was_current(self) -> bool:
        """Whether this thread had it by itself, when it last asked for it."""
        return _thread.found is self

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """As `current`, for calls that are no part of a user's graph capture, nor may break it."""
        mode = c_int(_RELAXED_CAPTURE)
        call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            with self.current():
                yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))

    def new_stream(self) -> int:
        with self.current():
            return fetch("cuStreamCreate", c_void_p, _NON_BLOCKING)

    def is_capturing(self, stream: int) -> bool:
        status = ctypes.pointer(c_int())
        with self.current():
            known = call("cuStreamIsCapturing", stream, status, tolerating=_CAPTURE_IMPLICIT)
        return bool(status[0]) or not known


class _Thread(threading.local):
    inside: Device | None = None  # That of the innermost `Device.current`.
    found: Device | None = None


_thread = _Thread()


class _Current:
    """It asks the driver only in the outermost block, and switches only if it has to."""

    __slots__ = ("_device", "_outer", "_pushed")

    def __init__(self, device: Device) -> None:
        self._device, self._pushed = device, False

    def __enter__(self) -> None:
        device, self._outer = self._device, _thread.inside
        if self._outer is not device:
            if fetch("cuCtxGetCurrent", c_void_p) != device.context:
                call("cuCtxPushCurrent_v2", device.context)
                self._pushed = True
            _thread.inside, _thread.found = device, None if self._pushed else device

    def __exit__(self, *_: object) -> None:
        _thread.inside = self._outer
        if self._pushed:
            fetch("cuCtxPopCurrent_v2", c_void_p)


@once
def get_device(ordinal: int) -> Device:
    return Device(ordinal)


def device_of(binding: Binding) -> Device:
    """The rank's GPU. If it has none, this chooses one, which may block."""
    if (ordinal := binding.ordinal) is None:
        if (guess := binding.hint) is None:
            guess = binding.local_rank % max(fetch("cuDeviceGetCount", c_int), 1)
        ordinal = binding.fix(get_device(guess).ordinal)
    return get_device(ordinal)


def require_gpu(ordinal: int | None) -> None:
    """Refuse a ``device=`` that is not there. It may block."""
    try:
        if ordinal is None:
            fetch("cuDeviceGetCount", c_int)
        else:
            get_device(ordinal)
    except CudaError as error:
        raise BackendUnavailableError(f"no backend moves arrays on a GPU here: {error}") from None


def ordinal_of(address: int) -> int:
    """Which GPU holds this memory."""
    return fetch("cuPointerGetAttribute", c_int, _DEVICE_ORDINAL, address)


class Event:
    """The work that was on a stream when this was made. With no stream, native code records it."""

    __slots__ = ("_device", "_pid", "handle")

    def __init__(self, device: Device, stream: int | None) -> None:
        self._device, self.handle, self._pid = device, 0, os.getpid()
        try:
            self.handle = device.spare_events.pop()
        except IndexError:
            with device.current():
                self.handle = fetch("cuEventCreate", c_void_p, _SLEEPING_UNTIMED)
        if stream is not None:
            with device.current():
                call("cuEventRecord", self.handle, stream)

    def precede(self, stream: int) -> None:
        """Make the stream's later work wait for this."""
        with self._device.current():
            call("cuStreamWaitEvent", stream, self.handle, 0)

    def done(self) -> bool:
        return call("cuEventQuery", self.handle, tolerating=NOT_READY)

    def wait(self) -> None:
        """Sleep until it is done. Never on an event loop."""
        call("cuEventSynchronize", self.handle)

    def __del__(self) -> None:
        with suppress(Exception):  # The driver may be shutting down. Destroying never blocks.
            if not self.handle or self._pid != os.getpid():
                return
            # A wait takes the event as it is at that moment, so recording it again changes none.
            if len(self._device.spare_events) < _MOST_SPARE_EVENTS:
                self._device.spare_events.append(self.handle)
            else:
                call("cuEventDestroy_v2", self.handle)


def have_ended(device: Device, events: Sequence[Event]) -> bool:
    """Also true if the device has failed."""
    with suppress(CudaError), device.in_background():
        return all(event.done() for event in events)
    return True


class Allocation:
    """Device memory for use on one stream. It is freed in that stream's order."""

    __slots__ = ("__weakref__", "address")

    def __init__(self, device: Device, nbytes: int, stream: int) -> None:
        self.address = 0
        if nbytes:
            with device.current():
                self.address = fetch("cuMemAllocAsync", c_uint64, nbytes, stream)
            # Not __del__: in a cycle of garbage, the stream's own might run first and destroy it.
            weakref.finalize(self, _free, device, self.address, stream, os.getpid()).atexit = False


def _free(device: Device, address: int, stream: int, pid: int) -> None:
    if pid == os.getpid():
        with suppress(CudaError), device.in_background():
            call("cuMemFreeAsync", address, stream)


def copy(device: Device, target: int, source: int, nbytes: int, stream: int) -> None:
    """Queue a copy between any two addresses. With unpinned host memory it may block."""
    if nbytes:
        with device.current():
            call("cuMemcpyAsync", target, source, nbytes, stream)
