"""Checks of the streams that users name, and the two kinds that aiocoll makes for itself."""

import os
from collections import defaultdict
from contextlib import suppress

from aiocoll._cuda.device import Device
from aiocoll._cuda.driver import call

_idle: defaultdict[Device, list[int]] = defaultdict(list)


def require_on(device: Device, stream: object) -> None:
    """Refuse a stream that says that it belongs to another GPU."""
    ordinal = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    if ordinal not in (-1, None, device.ordinal):
        raise ValueError(
            f"stream is on cuda:{ordinal}, but this rank uses {device}. Pass a stream of {device}"
        )


def refuse_capture(device: Device, stream: int) -> None:
    if device.is_capturing(stream):
        raise ValueError(
            "the stream is capturing a CUDA graph, and an operation cannot be captured, since it "
            "is matched on the host each time. Call it outside the capture"
        )


class OwnedStream(int):
    """A stream that lives until its last reference goes: memory is freed on it after its group."""

    _device: Device
    _pid: int

    def __new__(cls, device: Device) -> "OwnedStream":
        stream = super().__new__(cls, device.new_stream())
        stream._device, stream._pid = device, os.getpid()
        return stream

    def __del__(self) -> None:
        with suppress(Exception):  # The driver may be shutting down. Destroying never blocks.
            if self._pid == os.getpid():
                with self._device.current():
                    call("cuStreamDestroy_v2", self)


class SpareStream:
    """A stream that one operation has to itself, so that it waits for no other's producer.

    None is ever destroyed, since memory is freed in their order.
    """

    reusable = False

    def __init__(self, device: Device) -> None:
        self._idle = _idle[device]
        try:
            self.handle = self._idle.pop()
        except IndexError:
            self.handle = device.new_stream()
        self.reusable = True

    def __del__(self) -> None:
        if self.reusable:
            self._idle.append(self.handle)


os.register_at_fork(after_in_child=_idle.clear)
