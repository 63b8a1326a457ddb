"""How a publisher's rank 0 brings one version to its replicas."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from aiocoll import CollectiveError, Group
from aiocoll.weights._messages import Commit, Layouts, Offer, Route, Status, Ticket
from aiocoll.weights._tasks import cancel, unlogged

_log = logging.getLogger("aiocoll")

_LONGEST_PATIENCE = 2.0
# The share of that for which replicas that are ready wait for the others, to form one chain.
_GATHERING = 0.25


def patience_for(timeout: float) -> float:
    """How long a chain waits for a replica, which leaves time to feed those behind it anew."""
    return min(_LONGEST_PATIENCE, timeout / 5)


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


class Delivery:
    """One version's way to the replicas.

    Those with equal layouts form a chain, of which the publisher feeds only the first. A replica
    whose chain is cut asks again, and is put in a new chain that starts where it has got to. The
    first of a chain depends on no other replica, so each chain brings at least one to an end.
    """

    def __init__(
        self,
        title: str,
        version: int,
        sources: Layouts,
        timeout: float,
        start_feed: Callable[[Replica, int], None],
        new_name: Callable[[str], str],
    ) -> None:
        self._title, self._version, self._sources, self._timeout = title, version, sources, timeout
        self._start_feed, self._new_name = start_feed, new_name
        self._patience = patience_for(timeout)
        self._unfinished: list[Replica] = []
        self._wanting: dict[Replica, tuple[Status, asyncio.Future[Route]]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._labels: dict[Replica, list[str]] = {}

    async def run(self, replicas: Sequence[Replica]) -> list[str]:
        """Give the labels that have the version. Those that fail or are too late are aborted."""
        self._unfinished = list(replicas)
        tasks = [asyncio.create_task(self._serve(replica)) for replica in replicas]
        try:
            if tasks:
                done, _ = await asyncio.wait(tasks, timeout=self._timeout)
                for task in done:
                    task.result()
        finally:
            late, self._unfinished = self._unfinished, []
            self._wanting.clear()
            for replica in late:
                replica.group.abort()
            await cancel(tasks)
            self._route()
        for replica in late:
            self._warn(replica, f"publish's timeout of {self._timeout:g} s has passed")
        return [label for replica in replicas for label in self._labels.get(replica, ())]

    async def _serve(self, replica: Replica) -> None:
        sources = None if replica.offered == self._sources else self._sources
        replica.offered = self._sources
        committed = False
        try:
            status = await replica.ask(Offer(self._version, sources, self._patience))
            while status.stage == "wanting":
                route: asyncio.Future[Route] = asyncio.get_running_loop().create_future()
                self._wanting[replica] = status, route
                self._route_soon()
                status = await replica.ask(await route)
            if committed := status.stage == "whole":
                await replica.ask(Commit())
        except CollectiveError as error:
            replica.group.abort()
            # One that leaves as soon as it has the update may not have answered the commit.
            if not committed:
                self._warn(replica, "it has left or is lost" if replica.group.lost_ranks else error)
        if committed:
            replica.has_fitted = True
            self._labels[replica] = replica.labels
        self._unfinished.remove(replica)
        self._route_soon()

    def _route_soon(self) -> None:
        """Wait a little for more replicas to ask, since each further chain costs the publisher."""
        if len(self._wanting) == len(self._unfinished):
            self._route()
        elif self._wanting and self._timer is None:
            delay = _GATHERING * self._patience
            self._timer = asyncio.get_running_loop().call_later(delay, self._route)

    def _route(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        wanting, self._wanting, self._timer = self._wanting, {}, None
        chains: dict[Layouts, list[Replica]] = {}
        # In order of arrival, so that neighbours stay neighbours and keep their group. A stream
        # moves at its consumer's pace, so those come last.
        ready = (replica for replica in self._unfinished if replica in wanting)
        for replica in sorted(ready, key=lambda each: wanting[each][0].streams):
            chains.setdefault(replica.targets, []).append(replica)
        for chain in chains.values():
            statuses = [wanting[replica][0] for replica in chain]
            start = min(status.position for status in statuses)
            links = [None, *(self._link(*pair) for pair in pairwise(statuses)), None]
            for replica, (upstream, downstream) in zip(chain, pairwise(links), strict=True):
                wanting[replica][1].set_result(Route(start, upstream, downstream))
            self._start_feed(chain[0], start)

    def _link(self, before: Status, after: Status) -> str:
        if before.downstream is not None and before.downstream == after.upstream:
            return before.downstream
        return self._new_name("chain")

    def _warn(self, replica: Replica, why: object) -> None:
        who = ", ".join(replica.labels)
        _log.warning("%s: %s did not get version %d: %s", self._title, who, self._version, why)
