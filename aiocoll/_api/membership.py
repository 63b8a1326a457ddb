"""`Membership`: who is in a group, and the calls that change that."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from time import monotonic
from typing import Any, Self, overload

from aiocoll._api.communicator import Communicator
from aiocoll._api.pending_join import Join
from aiocoll._control.membership.reconfiguration import describe
from aiocoll._control.membership.vote import Count
from aiocoll._core.call_keys import encode_key
from aiocoll._core.future import Future, all_settled
from aiocoll._core.shared_wait import SharedWait
from aiocoll._core.validation import check_count, check_rank, check_seconds, integer
from aiocoll._ops import fixed_size
from aiocoll._ops.steps import Plan
from aiocoll._runtime.lifecycle import GroupRuntime
from aiocoll._runtime.regrouping import grow, shrink


class Membership(Communicator):
    """The base class that lets a group be split, shrunk, grown and closed."""

    def __init__(
        self, runtime: GroupRuntime, parent_ranks: Sequence[int | None] | None = None
    ) -> None:
        super().__init__(runtime)
        self._parent_ranks = None if parent_ranks is None else list(parent_ranks)
        # A shrink or grow that was cancelled when it had succeeded: this group's, by its call, and
        # the one that formed this group.
        self._kept: dict[str, Join[Self]] = {}
        self._kept_by: Join[Self] | None = None

    @property
    def local_rank(self) -> int:
        """This rank's place among the group's ranks on its host."""
        hosts = self._runtime.control.hosts
        return hosts[: self.rank].count(hosts[self.rank])

    @property
    def local_world_size(self) -> int:
        """How many of the group's ranks are on this host."""
        hosts = self._runtime.control.hosts
        return hosts.count(hosts[self.rank])

    @property
    def closed(self) -> bool:
        """Whether this rank has closed the group, as `shrink`, `grow` and `replace` also do."""
        return self._dispatcher.closed

    @property
    def parent_ranks(self) -> list[int | None] | None:
        """For each rank, its rank in the group that this one was made from; None if it is new."""
        return None if self._parent_ranks is None else list(self._parent_ranks)

    @property
    def labels(self) -> list[str]:
        """Each rank's label, which it keeps through `shrink`, `grow`, `replace` and `split`.

        It is the ``label`` that the rank joined with, or else its host and process id.
        """
        return list(self._runtime.control.labels)

    @property
    def lost_ranks(self) -> list[int]:
        """The ranks that have closed, died or been cut off, known with no operation pending.

        It also has those that a broken group's `PeerLostError` names, and so this rank itself if
        the others gave it up. It stops changing when this rank closes the group.
        """
        return self._dispatcher.losses.ranks

    def wait_lost(self) -> Future[list[int]]:
        """Wait until `lost_ranks` is not empty, and give it. Any one rank may ask.

        Raises:
            GroupClosedError: This rank closed the group first, as `shrink` and `grow` also do.

        Example::

            await group.wait_lost()
            group = await group.replace()
        """
        self._dispatcher.require_open("wait_lost")
        label = f"group {self._dispatcher.name!r}: wait_lost"
        return SharedWait(self._dispatcher.losses.wait(), label, self.rank)

    @overload
    def split(self, color: int | str, order: int | None = None) -> Join[Self]: ...

    @overload
    def split(self, color: int | str | None, order: int | None = None) -> Join[Self | None]: ...

    def split(self, color: int | str | None, order: int | None = None) -> Join[Any]:
        """Form a group of the ranks that give the same ``color``. Every rank calls it.

        This group stays open. The new one is named ``name/color``.

        Args:
            color: Which group this rank goes to. With None it goes to none, and gets None.
            order: The new ranks are numbered by this, and then by their rank here.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the wait, if a rank is lost, calls something else, or does not
                call within ``join_timeout``.

        Example::

            row = await group.split(group.rank // 4)
        """

        def plan() -> Plan[None]:
            if color is not None:
                encode_key(color, "color")
            if order is not None:
                integer(order, "order")
            yield from fixed_size.barrier("split")

        # Matched like any collective, so a rank that calls something else is an error, not a hang.
        settings = self._runtime.settings
        deadline = monotonic() + settings.join_timeout
        timeout = min(settings.op_timeout, settings.join_timeout)
        agreed = self._start("split", b"", None, plan(), timeout, None)

        async def form() -> Any:
            formed = await self._runtime.split(agreed, color, order, deadline)
            return None if formed is None else type(self)(*formed)

        return Join(form)

    def shrink(self, min_size: int | None = None, *, exclude: Iterable[int] = ()) -> Join[Self]:
        """Form a group of the survivors, in order, and close this one. Every live rank calls it.

        Args:
            min_size: How many must be left. By default a majority of the ranks that have not
                closed, so that two sides of a partition never both go on.
            exclude: Ranks to drop although they live, and without their help: they may be stuck.
                That happens at once and breaks this group, and they get `PeerLostError`. If the
                ranks name different ones, all of those are dropped. Half of the ranks may drop the
                other half, unless all of that is frozen or cut off.

        Raises:
            ValueError: ``exclude`` has this rank, or one that does not exist.
            PeerLostError: Too few ranks are left, or the others have given this one up.
            CollectiveTimeout: A live rank did not call within ``join_timeout``.
        """
        leaving = self._check_leaving(min_size, exclude)
        return self._regroup(0, partial(shrink, self._runtime, *leaving))

    def grow(self, count: int | None = 1) -> Join[Self]:
        """Admit processes that wait in `aiocoll.join_running`, and close this group.

        Every live rank calls it. The newcomers come last in the new group, and lost ranks are left
        out as by `shrink`. A newcomer that dies on its way in is passed over.

        Args:
            count: How many to wait for, up to ``join_timeout``. None admits whoever waits now. If
                that is nobody, and this group is whole and works, the result is this same group.

        Raises:
            RendezvousError: Too few newcomers came, or the group has no address.
            PeerLostError: Too few ranks are left, or one left during the wait for ``count``.

        Example::

            group = await group.grow(None)
        """
        wanted: Count = "waiting" if count is None else check_count(count, "count")
        return self._regroup(wanted, partial(grow, self._runtime, wanted, None, ()))

    def replace(self, min_size: int | None = None, *, exclude: Iterable[int] = ()) -> Join[Self]:
        """Form a group of the same size, with a newcomer for each lost rank, and close this one.

        Every live rank calls it, and keeps its number. It waits up to ``join_timeout`` for
        processes in `aiocoll.join_running`, also for the places of ranks that are lost meanwhile.
        One that has a lost rank's label gets its number.

        Args:
            min_size: How many old ranks must be left. By default half of those that have not
                closed: of two halves that are cut off from each other, only one gets newcomers.
                It takes a majority if the rendezvous has moved to another host, or has restarted
                while the lost ranks may only be cut off.
            exclude: Live ranks to replace too, as in `shrink`.

        Raises:
            RendezvousError: Too few newcomers came, or the group has no address.
            PeerLostError: Too few ranks are left, or the others have given this one up.
        """
        leaving = self._check_leaving(min_size, exclude)
        return self._regroup("vacant", partial(grow, self._runtime, "vacant", *leaving))

    def wait_joiners(self, timeout: float | None = None) -> Future[int]:
        """Wait until a process waits to join, and give how many do; 0 after ``timeout``.

        It is not a collective: any one rank may ask.

        Args:
            timeout: Seconds to wait. None is no limit.

        Raises:
            GroupClosedError: This rank has closed the group.
        """
        self._dispatcher.require_open("wait_joiners")
        counted = self._runtime.wait_joiners(check_seconds(timeout, "timeout"))
        return SharedWait(counted, f"group {self._dispatcher.name!r}: wait_joiners", self.rank)

    def close(self, timeout: float = 10) -> Future[None]:
        """Let this rank's operations finish, receives apart, then `abort`.

        The other ranks need not close. The future is done once everything has been released.

        Args:
            timeout: Seconds that the operations get.
        """
        closed = self._runtime.close(check_seconds(timeout, "timeout"))
        others = [group.close(timeout) for group in self._unclaimed()]
        return all_settled([closed, *others]) if others else closed

    def abort(self) -> None:
        """Close at once. Unfinished operations fail, here and on the ranks that need them."""
        self._runtime.abort()
        for group in self._unclaimed():
            group.abort()

    def _check_leaving(self, min_size: object, exclude: object) -> tuple[int | None, set[int]]:
        least = None if min_size is None else check_count(min_size, "min_size")
        if not isinstance(exclude, Iterable) or isinstance(exclude, str | bytes):
            raise TypeError(f"exclude must be a list of ranks, not {type(exclude).__name__}")
        ranks = {check_rank(rank, "exclude", self.world_size) for rank in exclude}
        if len(ranks) == self.world_size:
            raise ValueError("exclude has every rank, so no group would be left. Call close()")
        if self.rank in ranks:
            raise ValueError(f"rank {self.rank} cannot exclude itself. To leave, call close()")
        return least, ranks

    def _regroup(
        self,
        count: Count,
        start: Callable[[float], Awaitable[tuple[GroupRuntime, Sequence[int | None]]]],
    ) -> Join[Self]:
        kept = self._kept.get(call := describe(count))
        if kept is not None and not kept._claimed and not kept._outcome.result().closed:
            return kept
        self._dispatcher.require_open(call)
        deadline = monotonic() + self._runtime.settings.join_timeout

        async def form() -> Self:
            runtime, parents = await start(deadline)
            return self if runtime is self._runtime else type(self)(runtime, parents)

        def keep(join: Join[Self]) -> None:
            self._kept[call] = join._outcome.result()._kept_by = join

        return Join(form, keep)

    def _unclaimed(self) -> list[Self]:
        """The group that has replaced this one, if nobody has been given it to close."""
        kept = [join._outcome.result() for join in list(self._kept.values()) if not join._claimed]
        return [group for group in kept if group is not self]
