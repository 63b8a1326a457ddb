"""How a publisher's rank 0 brings one version to its replicas."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from aiocoll import CollectiveError, Group
from aiocoll.lowlevel import unlogged
from aiocoll.weights._messages import Commit, Layouts, Offer, Route, Status, Ticket
from aiocoll.weights._tasks import cancel

_log = logging.getLogger("aiocoll")

_LONGEST_STALL_SECONDS = 2.0
# The share of that for which replicas that are ready wait for the others, to form one chain.
_GATHERING = 0.25
# A rank that has not answered for this many ticks counts as frozen. Ticks are counted, and not
# seconds, so that a pause of the publisher's own is not held against it.
_TICK_SECONDS, _SILENT_TICKS = 1.0, 10


def stall_seconds_for(timeout: float) -> float:
    """How long a chain waits for a replica, which leaves time to feed those behind it anew."""
    return min(_LONGEST_STALL_SECONDS, timeout / 5)


@dataclass(eq=False)
class Replica:
    """A subscriber's ranks, as a rank of the publisher knows them."""

    ticket: Ticket
    group: Group
    labels: list[str]
    targets: Layouts
    offered: Layouts | None = None
    """The publisher's layouts that it was last sent."""
    has_fitted: bool = False
    """Whether it has taken a version from this publisher."""

    async def ask(self, message: Offer | Route | Commit) -> Status:
        leader = self.ticket.sources
        unlogged(self.group.send_object(message, leader))
        status: Status = await unlogged(self.group.recv_object(leader))
        return status

    async def find_publisher(self) -> str | None:
        """The id of the publisher that it finds at the rendezvous, if any."""
        leader = self.ticket.sources
        unlogged(self.group.send_object(None, leader, tag="successor"))
        found: str | None = await unlogged(self.group.recv_object(leader, tag="successor"))
        return found

    async def answers(self) -> bool:
        """Whether all its ranks run Python. Heartbeats go on while a rank holds the GIL."""
        silent = set()
        for rank in range(self.ticket.sources, self.group.world_size):
            unlogged(self.group.send_object(None, rank, tag="alive"))
            silent.add(unlogged(self.group.recv_object(rank, tag="alive")))
        for _ in range(_SILENT_TICKS):
            _, silent = await asyncio.wait(silent, timeout=_TICK_SECONDS)  # type: ignore[type-var]
            if not silent:
                return True
        return False


class Delivery:
    """One version's way to the replicas.

    Those with equal layouts form a chain, of which the publisher feeds only the first. A replica
    whose chain is cut asks again, and is put in a new chain that starts where it has got to. The
    first of a chain depends on no other replica, so each chain brings at least one to an end.

    ``check`` compares the values of the publisher's ranks meanwhile. If it fails, no replica keeps
    the version. ``name_link`` names a new group of two neighbours, unless none can be formed now.
    """

    def __init__(
        self,
        title: str,
        version: int,
        sources: Layouts,
        timeout: float,
        start_feed: Callable[[Replica, int], None],
        name_link: Callable[[], str | None],
        check: asyncio.Task[None],
    ) -> None:
        self._title, self._version, self._sources, self._timeout = title, version, sources, timeout
        self._start_feed, self._name_link, self._check = start_feed, name_link, check
        self._stall_seconds = stall_seconds_for(timeout)
        self._unfinished: list[Replica] = []
        self._wanting: dict[Replica, tuple[Status, asyncio.Future[Route]]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._frozen: set[Replica] = set()
        self._labels: dict[Replica, list[str]] = {}

    async def run(self, replicas: Sequence[Replica]) -> list[str]:
        """Give the labels that have the version. Those that fail or are too late are aborted."""
        self._unfinished = list(replicas)
        tasks = [asyncio.create_task(self._serve(replica)) for replica in replicas]
        watches = [asyncio.create_task(self._watch(replica)) for replica in replicas]
        try:
            if tasks:
                await self._passes_check()  # The time for that is not the replicas' to answer for.
                done, _ = await asyncio.wait(tasks, timeout=self._timeout)
                for task in done:
                    task.result()
        finally:
            late, self._unfinished = self._unfinished, []
            self._wanting.clear()
            for replica in late:
                replica.group.abort()
            await cancel([*tasks, *watches])
            self._route()
        for replica in late:
            self._warn(replica, f"publish's timeout of {self._timeout:g} s has passed")
        return [label for replica in replicas for label in self._labels.get(replica, ())]

    async def _serve(self, replica: Replica) -> None:
        sources = None if replica.offered == self._sources else self._sources
        replica.offered = self._sources
        committed = False
        try:
            checked = self._check.done() and self._check.exception() is None
            status = await replica.ask(Offer(self._version, sources, self._stall_seconds, checked))
            if status.stage == "early" and await self._passes_check():
                status = await replica.ask(Offer(self._version, None, self._stall_seconds, True))
            while status.stage == "wanting":
                route: asyncio.Future[Route] = asyncio.get_running_loop().create_future()
                self._wanting[replica] = status, route
                self._route_soon()
                status = await replica.ask(await route)
            if status.stage == "whole":
                committed = await self._passes_check()
                await replica.ask(Commit(committed))
        except CollectiveError as error:
            replica.group.abort()
            # One that leaves as soon as it has the update may not have answered the commit.
            if not committed and replica not in self._frozen:
                self._warn(replica, "it has left or is lost" if replica.group.lost_ranks else error)
        if committed:
            replica.has_fitted = True
            self._labels[replica] = replica.labels
        self._unfinished.remove(replica)
        self._route_soon()

    async def _passes_check(self) -> bool:
        await asyncio.wait([self._check])
        return self._check.exception() is None

    async def _watch(self, replica: Replica) -> None:
        await asyncio.sleep(_TICK_SECONDS)
        with suppress(CollectiveError):  # For `_serve` to report.
            while replica in self._unfinished and await replica.answers():
                await asyncio.sleep(_TICK_SECONDS)
            if replica in self._unfinished:
                self._frozen.add(replica)
                self._warn(replica, f"it has not answered for {_SILENT_TICKS * _TICK_SECONDS:g} s")
                replica.group.abort()

    def _route_soon(self) -> None:
        """Wait a little for more replicas to ask, since each further chain costs the publisher."""
        if len(self._wanting) == len(self._unfinished):
            self._route()
        elif self._wanting and self._timer is None:
            delay = _GATHERING * self._stall_seconds
            self._timer = asyncio.get_running_loop().call_later(delay, self._route)

    def _route(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        wanting, self._wanting, self._timer = self._wanting, {}, None
        chains: dict[tuple[Layouts, bool], list[Replica]] = {}
        # In order of arrival, so that neighbours stay neighbours and keep their group. A stream's
        # consumer sets the pace of its whole chain, so streams have their own.
        for replica in self._unfinished:
            if replica in wanting:
                key = replica.targets, wanting[replica][0].streams
                chains.setdefault(key, []).append(replica)
        for chain in chains.values():
            statuses = [wanting[replica][0] for replica in chain]
            start = min(status.position for status in statuses)
            links = [None, *(self._link(*pair) for pair in pairwise(statuses)), None]
            for replica, (upstream, downstream) in zip(chain, pairwise(links), strict=True):
                wanting[replica][1].set_result(Route(start, upstream, downstream))
            # After the routes, so that those are sent before any packing holds the loop.
            for replica, upstream in zip(chain, links, strict=False):
                if upstream is None:
                    self._start_feed(replica, start)

    def _link(self, before: Status, after: Status) -> str | None:
        if before.downstream is not None and before.downstream == after.upstream:
            return before.downstream
        return self._name_link()

    def _warn(self, replica: Replica, why: object) -> None:
        who = ", ".join(replica.labels)
        _log.warning("%s: %s did not get version %d: %s", self._title, who, self._version, why)
