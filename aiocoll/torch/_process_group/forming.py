"""Forms the aiocoll group behind a torch process group."""

import atexit
import threading
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

import aiocoll
from aiocoll.lowlevel import join_subgroup, join_through_store

# The default group's, if that is on aiocoll.
_world: aiocoll.Group | None = None
_subgroups: WeakSet[aiocoll.Join[aiocoll.Group]] = WeakSet()


def form(place: Any) -> aiocoll.Join[aiocoll.Group]:
    """Join the group that torch's ``_DistributedBackendOptions`` describe.

    A subgroup of an aiocoll world goes on forming in the background, as NCCL's do until first used.
    """
    global _world
    name, seconds = f"aiocoll.torch/{place.group_id}", place.timeout.total_seconds()
    # Not below aiocoll's default, or a short timeout would let load break the group.
    timeouts = {"join_timeout": seconds, "heartbeat_timeout": max(seconds, 10)}
    members = place.global_ranks_in_group
    if members and _world and dist.is_initialized() and "aiocoll" in dist.get_backend_config():
        _subgroups.add(join := join_subgroup(_world, name, members, **timeouts))
        return join
    rank, size = place.group_rank, place.group_size
    join = join_through_store(place.store, name, rank=rank, world_size=size, **timeouts)
    group = join.wait()
    if not dist.is_initialized():
        _world = group
    return join


def abort(join: aiocoll.Join[aiocoll.Group]) -> None:
    """Abort its group, now or as soon as that has formed."""

    def when_formed(timeout: float | None = None) -> None:
        with suppress(aiocoll.CollectiveError):
            join.wait(timeout).abort()

    _subgroups.discard(join)
    try:
        when_formed(0)
    except TimeoutError:
        threading.Thread(target=when_formed, name="aiocoll-abort", daemon=True).start()


@atexit.register
def _finish_forming() -> None:
    """The other members may have a use for a group that this rank has not."""
    for join in list(_subgroups):
        with suppress(aiocoll.CollectiveError):
            join.wait()
