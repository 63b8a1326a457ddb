"""Every rank of a group in this one process."""

from typing import Any

from aiocoll._api.group import Group
from aiocoll._api.local_ranks import Cohort
from aiocoll._api.pending_join import Join
from aiocoll._core.future import Future, all_settled
from aiocoll._core.validation import check_count


class LocalGroups(list[Group]):
    """The groups, in rank order."""

    def close(self, timeout: float = 10) -> Future[None]:
        return all_settled([group.close(timeout) for group in self])

    def abort(self) -> None:
        for group in self:
            group.abort()


def local_groups(n: int, name: str = "default", **options: Any) -> Join[LocalGroups]:
    """Join ``n`` ranks. The result is used as that of `aiocoll.join`, which gets the options."""
    check_count(n, "n")

    async def form() -> LocalGroups:
        own = [{"rank": rank, "world_size": n} for rank in range(n)]
        return LocalGroups(await Cohort(name, own, options, private=True).formed())

    return Join(form)
