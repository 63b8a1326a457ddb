"""`DeviceCall`: a call on its way from a plan to the group's stream."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from aiocoll._cuda.device import Device, Event
from aiocoll._cuda.driver import CudaError
from aiocoll.backend import Call


class DeviceCall(Call, eq=False, kw_only=True):
    """A call whose buffers are on a GPU."""

    device: Device
    ready: Sequence[Event] = ()
    """The buffers must not be touched before these."""
    queued: Callable[[Event], None] | None = None
    """Once all its work is on the stream, given the event that follows it, from any thread."""

    def is_ready(self) -> bool:
        """Whether the caller's work that it follows has ended, or never will."""
        with suppress(CudaError), self.device.in_background():
            return all(event.done() for event in self.ready)
        return True
