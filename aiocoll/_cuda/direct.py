"""Direct launches, which native code makes with no Python: native/endpoint/direct.hpp."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from aiocoll import _native
from aiocoll._cuda.agreements import CONFIRMATION
from aiocoll._cuda.device import Event
from aiocoll._cuda.driver import address_of
from aiocoll._cuda.launch_order import DeviceCall
from aiocoll._cuda.stream_context import StreamContext
from aiocoll.backend import StreamBackend

_DRIVER = (
    "cuCtxSetCurrent",
    "cuThreadExchangeStreamCaptureMode",
    "cuStreamWaitEvent",
    "cuEventRecord",
    "cuEventSynchronize",
)
_ARGUMENTS = 8


class DirectState(NamedTuple):
    taken: int
    """Native code has taken no match from this sequence number on."""
    oldest: int
    """The sequence number of the oldest launch that it has not confirmed, or -1."""
    matches: int
    error: int
    launching: bool
    """Some that it has taken are not yet on the stream."""


class Direct:
    """One rank's direct launches. There are none until `open` has been given a suitable engine."""

    def __init__(self, native: _native.Endpoint) -> None:
        self._native = native
        self._engine: StreamBackend | None = None
        self.allow = native.allow_direct

    @property
    def is_open(self) -> bool:
        return self._engine is not None

    def state(self) -> DirectState:
        return DirectState(*self._native.direct_state() or (0, -1, 0, 0, False))

    def open(self, gpu: StreamContext, engine: StreamBackend) -> None:
        if (status := engine.status_function()) is not None:
            words = *map(address_of, _DRIVER), gpu.device.context, gpu.stream, *status
            self._native.open_direct(struct.pack(f"{len(words)}Q", *words), CONFIRMATION)
            self._engine = engine

    def check(self) -> None:
        if error := self.state().error:
            raise RuntimeError(f"the driver or the engine gave error {error} in a launch")

    def stop(self) -> None:
        self.allow(-1)

    def close(self) -> None:
        """It blocks until the stream has drained."""
        self._engine = None
        self._native.close_direct()

    def program(self, call: DeviceCall) -> bytes | None:
        """What launches a collective, if the engine can do all of it in one quick C call."""
        engine, device = self._engine, call.device
        if engine is None or len(call.inputs) > 1 or len(call.outputs) > 1:
            return None
        if (launch := engine.launch_function(call)) is None:
            return None
        call.done = Event(device, None)
        words = [device.was_current(), call.done.handle, *launch]
        words += [0] * (_ARGUMENTS + 1 - len(launch))
        words += [event.handle for event in call.ready]
        return struct.pack(f"{len(words)}Q", *words)

    @contextmanager
    def holding_engine(self) -> Iterator[None]:
        """Wait for the direct launches that have matched, and keep native code off the engine."""
        self._native.hold_engine()
        try:
            yield
        finally:
            self._native.release_engine()
