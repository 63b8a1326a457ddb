"""Replaces a group with a smaller or a larger one of the same name."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from aiocoll._control.deadline import with_grace
from aiocoll._core.errors import CollectiveError, PeerLostError
from aiocoll._runtime.lifecycle import GroupRuntime

# What the old group's operations get, to finish while the new one is already in use.
_HANDOVER_SECONDS = 10


async def shrink(
    parent: GroupRuntime, min_size: int | None, deadline: float
) -> tuple[GroupRuntime, list[int]]:
    name, settings = parent.dispatcher.name, parent.settings
    least = parent.control.size // 2 + 1 if min_size is None else min_size
    with _only_successor(parent, "shrink()"):
        cut_off = await parent.dispatcher.link.paths.unreachable((deadline - monotonic()) / 2)
        control, parents = await parent.control.shrink(least, deadline, cut_off)
        try:
            while True:
                try:
                    runtime = await GroupRuntime.open_on(control, name, settings, deadline)
                    break
                except PeerLostError:
                    # Another rank has gone since. Every survivor learns that at this same point.
                    failed = control
                    failed.number_as(parents, parent.control.size)
                    control, kept = await failed.shrink(least, with_grace(deadline))
                    parents = [parents[rank] for rank in kept]
                    await failed.close()
        except BaseException:
            await control.close()
            raise
    # A rank that dropped out of the new group may still be in the old one, and try to go on there.
    parent.control.keep_only(parents)
    parent.close(_HANDOVER_SECONDS)
    return runtime, parents


async def grow(
    parent: GroupRuntime, count: int, deadline: float
) -> tuple[GroupRuntime, list[int | None]]:
    with _only_successor(parent, f"grow({count})"):
        control, parents = await parent.control.grow(count, deadline)
        runtime = await GroupRuntime.open(
            control, parent.dispatcher.name, parent.settings, deadline
        )
    parent.close(_HANDOVER_SECONDS)
    return runtime, parents


@contextmanager
def _only_successor(parent: GroupRuntime, call: str) -> Iterator[None]:
    """Refuse every other shrink or grow of this group, unless this one fails."""
    if parent.regrouping is not None:
        raise CollectiveError(
            f"group {parent.dispatcher.name!r} is already in {parent.regrouping} on rank "
            f"{parent.control.rank}. Call it from one task, and share the result"
        )
    parent.regrouping = call
    try:
        yield
    except BaseException:
        parent.regrouping = None
        parent.dispatcher.losses.add(parent.control.gone)
        raise
