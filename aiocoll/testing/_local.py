"""Every rank of a group in this one process."""

from typing import Any

from aiocoll._api.group import Group
from aiocoll._api.local_ranks import LocalJoins, LocalRanks
from aiocoll._api.pending_join import Join
from aiocoll._core.validation import check_count


class LocalGroups(list[Group], LocalRanks):
    """A list of every rank of a group, in order. Made by `local_groups`."""


def local_groups(n: int, name: str = "default", **options: Any) -> Join[LocalGroups]:
    """Start joining all ranks of a group in this process. Use the result as that of `aiocoll.join`.

    Start an operation on every rank before you wait for any.

    Args:
        n: How many ranks.
        name: The group's name.
        options: For each rank's `aiocoll.join`, such as ``backend``.

    Example::

        with local_groups(2) as groups:
            pending = [group.allreduce(1) for group in groups]
            assert [each.wait() for each in pending] == [2, 2]
    """
    check_count(n, "n")

    async def form() -> LocalGroups:
        own = [{"rank": rank, "world_size": n} for rank in range(n)]
        return LocalGroups(await LocalJoins(name, own, options, private=True).formed())

    return Join(form)
