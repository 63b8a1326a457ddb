"""Where a group's CUDA work runs."""

import os
from contextlib import suppress

from aiocoll._cuda.device import Device
from aiocoll._cuda.driver import call
from aiocoll._cuda.interruption import Interruption
from aiocoll.backend import Gpu


class OwnedStream(int):
    """Destroyed with its last reference, since memory that outlives a group is freed on it."""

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


class StreamContext:
    """A device, the group's stream on it, and the sign that work there is in vain."""

    def __init__(self, device: Device, interrupted: Interruption) -> None:
        self.device = device
        self.stream = OwnedStream(device)
        self.interrupted = interrupted
        self.gpu = Gpu(ordinal=device.ordinal, uuid=device.uuid, stream=self.stream)
