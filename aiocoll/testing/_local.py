"""Every rank of a group in this one process."""

from typing import Any

from aiocoll._api.group import Group
from aiocoll._api.local_ranks import Cohort
from aiocoll._api.pending_join import Join
from aiocoll._core.future import Future, all_settled
from aiocoll._core.validation import check_count


class LocalGroups(list[Group]):
    """A list of every rank of a group, in order. Made by `local_groups`."""

    def close(self, timeout: float = 10) -> Future[None]:
        """Close every rank, as `Group.close` does.

        Args:
            timeout: Seconds that their operations get to finish.
        """
        return all_settled([group.close(timeout) for group in self])

    def abort(self) -> None:
        """Close every rank at once, as `Group.abort` does."""
        for group in self:
            group.abort()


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
        return LocalGroups(await Cohort(name, own, options, private=True).formed())

    return Join(form)
