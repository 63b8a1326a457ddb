"""The groups that are open in this process, and what becomes of them at exit and at fork."""

import atexit
import os
from contextlib import suppress

from aiocoll import _native
from aiocoll._api.group import Group, open_groups
from aiocoll._api.pending_join import give_up_joins
from aiocoll._core.errors import GroupClosedError
from aiocoll._core.exiting import wait_for_holds
from aiocoll._core.future import Future, all_settled

_EXIT_SECONDS = 2.0

# Freeing these in a forked child would run clean-ups meant for the parent.
_inherited: list[Group] = []


def _named(name: str) -> list[Group]:
    return [group for group in list(open_groups) if group.name == name and not group.closed]


def get_group(name: str = "default", rank: int | None = None) -> Group:
    """Return this process's open group of that name.

    Args:
        name: The name that it was joined with.
        rank: Which rank, if this process holds several of the group.

    Raises:
        GroupClosedError: There is none.
        ValueError: There are several.
    """
    found = [group for group in _named(name) if rank in (None, group.rank)]
    if not found:
        which = f"group {name!r}" if rank is None else f"rank {rank} of group {name!r}"
        raise GroupClosedError(f"this process holds no open {which}. Join it first")
    if len(found) > 1:
        ranks = sorted(group.rank for group in found)
        raise ValueError(
            f"this process holds ranks {ranks} of group {name!r}. Say which, with rank="
        )
    if found[0]._kept_by is not None:
        found[0]._kept_by._claimed = True
    return found[0]


def is_initialized(name: str = "default") -> bool:
    """Whether this process holds an open group of that name.

    Args:
        name: The name that it was joined with.
    """
    return bool(_named(name))


def destroy_group(name: str = "default") -> Future[None]:
    """Close every rank of that name in this process, as `Group.close` does.

    Args:
        name: The name that they were joined with. An unknown one is no error.
    """
    return all_settled([group.close() for group in list(open_groups) if group.name == name])


def abort_all() -> None:
    runtimes = [group._runtime for group in list(open_groups)]
    # All before any aborts, since that fails the operations of its peers in this process.
    for runtime in runtimes:
        runtime.dispatcher.exiting = True
    unwinding = give_up_joins()
    for runtime in runtimes:
        runtime.abort()
    with suppress(TimeoutError):
        all_settled([*unwinding, *(runtime.ended for runtime in runtimes)]).wait(_EXIT_SECONDS)


def _disown_all() -> None:
    _inherited.extend(open_groups)
    for group in open_groups:
        group._runtime.disown()
    open_groups.clear()


atexit.register(_native.begin_exit)
atexit.register(wait_for_holds)  # They run last to first.
atexit.register(abort_all)
os.register_at_fork(after_in_child=_disown_all)
