"""A call whose buffers are on a GPU, on its way from a plan to the group's stream."""

from collections.abc import Callable, Sequence

from aiocoll._cuda.device import Device, Event
from aiocoll.backend import Call


class DeviceCall(Call, eq=False, kw_only=True):
    device: Device
    ready: Sequence[Event] = ()
    """The buffers must not be touched before these."""
    queued: Callable[[Event], None] | None = None
    """Once all its work is on the stream, given the event that follows it, from any thread."""
