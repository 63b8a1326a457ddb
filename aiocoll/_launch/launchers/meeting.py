"""Joins by whichever way the launcher offers."""

from aiocoll._control import ControlChannel, JoinSpec, join_channel
from aiocoll._core.errors import RendezvousError
from aiocoll._launch.launchers.ports import DerivedAddress, join_derived
from aiocoll._launch.launchers.store import SharedStore, introduced


async def meet(
    spec: JoinSpec, offer: bytes, way: SharedStore | DerivedAddress | None, advice: str
) -> ControlChannel:
    """Join, and add ``advice`` to the message of a failure."""
    try:
        if isinstance(way, DerivedAddress):
            return await join_derived(spec, offer, way)
        if way is None:
            return await join_channel(spec, offer)
        async with introduced(spec, way) as complete:
            return await join_channel(complete, offer)
    except RendezvousError as error:
        if advice:
            error.args = (f"{error}. {advice}",)
        raise
