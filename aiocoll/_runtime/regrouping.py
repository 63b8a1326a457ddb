"""Replaces a group with another of the same name, which has other ranks."""

import asyncio
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from aiocoll._control import ControlChannel
from aiocoll._control.deadline import with_grace
from aiocoll._control.labels import add_legend
from aiocoll._control.membership.reconfiguration import describe
from aiocoll._control.membership.vote import Count
from aiocoll._core.errors import CollectiveError, PeerLostError, RendezvousError
from aiocoll._runtime.lifecycle import GroupRuntime

_log = logging.getLogger("aiocoll")

# What the old group's operations get, to finish while the new one is already in use.
_HANDOVER_SECONDS = 10
# What newcomers get to apply again after one of them has died, and how often they are counted.
_RETURN_SECONDS, _RETURN_STEP = 1.0, 0.02


async def shrink(
    parent: GroupRuntime, min_size: int | None, exclude: Collection[int], deadline: float
) -> tuple[GroupRuntime, list[int]]:
    name, settings = parent.dispatcher.name, parent.settings
    with _only_successor(parent, "shrink()"):
        await parent.control.exclude(exclude, 0, min_size)
        cut_off = await parent.dispatcher.link.paths.unreachable((deadline - monotonic()) / 2)
        control, parents = await parent.control.shrink(min_size, deadline, cut_off)
        least = control.quorum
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
    parent: GroupRuntime,
    count: Count,
    min_size: int | None,
    exclude: Collection[int],
    deadline: float,
) -> tuple[GroupRuntime, list[int | None]]:
    """Admit newcomers. The result is ``parent`` itself if nothing would change."""
    name, old = parent.dispatcher.name, parent.control
    with _only_successor(parent, describe(count)):
        await old.exclude(exclude, count, min_size)
        while True:
            control, parents = await old.grow(count, deadline, min_size, parent.dispatcher.broken)
            if control is old:
                _call_off(parent)
                return parent, parents
            try:
                runtime = await GroupRuntime.open(control, name, parent.settings, deadline)
                break
            except PeerLostError as error:
                # As in a shrink, all learn it at this point. The other newcomers apply again.
                if monotonic() >= deadline:
                    raise
                _log.warning(
                    "group %r: %s starts again without %s, which died or froze on the way in",
                    name,
                    describe(count),
                    ", ".join(repr(control.labels[rank]) for rank in error.ranks),
                )
            if count == "waiting" and old.rank == old.hub:
                await _await_return(old, parents.count(None) - 1)
    parent.close(_HANDOVER_SECONDS)
    return runtime, parents


async def _await_return(control: ControlChannel, newcomers: int) -> None:
    """Or a grow by whoever waits would miss those that were waiting when it was called."""
    with suppress(TimeoutError, RendezvousError):
        async with asyncio.timeout(_RETURN_SECONDS):
            while newcomers > 0 and await control.wait_joiners(0) < newcomers:
                await asyncio.sleep(_RETURN_STEP)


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
    except BaseException as error:
        add_legend(error, parent.control.labels)
        _call_off(parent)
        raise


def _call_off(parent: GroupRuntime) -> None:
    parent.regrouping = None
    parent.dispatcher.losses.add(parent.control.gone)  # Some may have seemed to be moving on.
