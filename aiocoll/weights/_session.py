"""A replica's connection to one publisher, and the updates that come through it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn

import aiocoll
from aiocoll import CollectiveError, Group
from aiocoll.lowlevel import unlogged
from aiocoll.weights._bucketing import Bucket, Bucketing, make_bucketing
from aiocoll.weights._connections import JOIN_SECONDS, Connections, unless_lost
from aiocoll.weights._messages import Commit, Offer, Route, Status, Ticket
from aiocoll.weights._side import Side
from aiocoll.weights._tasks import cancel, in_thread, work_on_arrays
from aiocoll.weights._transfer import Buffers, Bytes, Relay
from aiocoll.weights._unpacking import Assembly, Template
from aiocoll.weights._update import StreamedUpdate, Update

# A stream's consumer that takes nothing for this long counts as frozen.
_CONSUMER_SECONDS = 10.0


@dataclass
class Consumer:
    """What a session needs to know of the code that takes its updates."""

    streams: Callable[[], bool]
    wait_asking: Callable[[], Awaitable[Any]]
    put: Callable[[Update | StreamedUpdate], None]


class _Arrival:
    """The version that is on its way to this rank."""

    def __init__(self, offer: Offer, assembly: Assembly, *, streams: bool, on_gpu: bool) -> None:
        self.offer, self.assembly, self._on_gpu = offer, assembly, on_gpu
        self.stream = StreamedUpdate(offer.version) if streams else None
        self.position = 0  # It has its buckets before this one. A new chain may bring them again.
        self.is_complete = False

    def place(self, bucket: Bucket) -> Bytes | None:
        return self.assembly.place(bucket) if bucket.index >= self.position else None

    async def take(self, bucket: Bucket, data: Bytes) -> None:
        if bucket.index < self.position:
            return
        tensors = await work_on_arrays(
            partial(self.assembly.unpack, bucket, data), on_gpu=self._on_gpu
        )
        self.position = bucket.index + 1
        if self.stream is not None:
            self.stream._put(tensors, bucket.nbytes)
            del tensors
            await self._wait_for_room(self.stream)

    async def complete(self, position: int) -> None:
        if not self.is_complete:
            tensors = await work_on_arrays(self.assembly.finish, on_gpu=self._on_gpu)
            self.position, self.is_complete = position, True
            if self.stream is not None:
                self.stream._put(tensors)

    def cut(self, why: str, kind: type[CollectiveError] = aiocoll.PeerLostError) -> None:
        if self.stream is not None:
            self.stream._end(kind(f"version {self.offer.version} was cut short: {why}"))

    async def _wait_for_room(self, stream: StreamedUpdate) -> None:
        try:
            while room := stream._room():
                async with asyncio.timeout(_CONSUMER_SECONDS):
                    await room
        except TimeoutError:
            why = f"its consumer took nothing for {_CONSUMER_SECONDS:g} s"
            self.cut(why, aiocoll.CollectiveTimeout)


class Session:
    """One rank's part in it. All ranks of the replica act on each message of the publisher's."""

    def __init__(
        self,
        side: Side,
        connections: Connections,
        buffers: Buffers,
        template: Template,
        consumer: Consumer,
    ) -> None:
        self._side, self._connections, self._buffers = side, connections, buffers
        self._template, self._consumer = template, consumer
        self._group: Group | None = None
        self._links: dict[str, Group] = {}  # To its neighbours, by "upstream" and "downstream".
        self._targets: list[bytes] = []
        self._bucketing = Bucketing(())
        self._arrival: _Arrival | None = None
        self._last_stream: StreamedUpdate | None = None

    async def connect(self, ticket: Ticket, contact: Group | None) -> None:
        side = self._side

        async def join() -> None:
            rank, size = ticket.sources + side.rank, ticket.sources + side.size
            self._group = await self._connections.join(ticket.group, rank, size)

        async def introduce() -> None:
            await unless_lost(contact, join())
            assert self._group is not None
            info = side.group.labels[side.rank], self._template.layout
            infos = await unlogged(self._group.allgather_object(info, timeout=JOIN_SECONDS))
            self._targets = [layout for _, layout in infos[ticket.sources :]]

        await side.together(introduce)

    async def run(self) -> NoReturn:
        """Take updates, until it raises on every rank."""
        status = None
        answers = [asyncio.create_task(self._echo())]
        if self._side.leads:
            answers.append(asyncio.create_task(self._report_publishers()))
        try:
            while True:
                match await self._side.from_leader(partial(self._answer, status)):
                    case Offer() as offer:
                        status = await self._consider(offer)
                    case Route() as route:
                        status = await self._follow(route)
                    case Commit(keep=True):
                        status = await self._commit()
                    case Commit():
                        self._arrival, status = None, Status("finished")
        finally:
            await cancel(answers)

    def close(self, why: str) -> None:
        if self._arrival is not None:
            self._arrival.cut(why)
        self._connections.release(self._group, *self._links.values())

    async def _echo(self) -> None:
        """Show the publisher that this rank is not frozen, whenever it asks."""
        assert self._group is not None
        with suppress(CollectiveError):  # For `run` to raise, on all ranks together.
            while True:
                await unlogged(self._group.recv_object(0, tag="alive"))
                unlogged(self._group.send_object(None, 0, tag="alive"))

    async def _report_publishers(self) -> None:
        """Tell a publisher that has lost the rendezvous whom this rank finds there."""
        assert self._group is not None
        with suppress(CollectiveError):
            while True:
                await unlogged(self._group.recv_object(0, tag="successor"))
                found = await self._connections.find_publisher()
                unlogged(self._group.send_object(found, 0, tag="successor"))

    async def _answer(self, status: Status | None) -> Any:
        """Answer the publisher's last message, and give its next."""
        assert self._group is not None
        if status is not None:
            unlogged(self._group.send_object(status, 0))
        return await unlogged(self._group.recv_object(0))

    async def _consider(self, offer: Offer) -> Status:
        async def prepare() -> bool:
            if offer.sources is not None:
                # A large model's takes seconds, in which `_echo` must run.
                self._bucketing = await in_thread(
                    partial(make_bucketing, offer.sources, self._targets)
                )
            return self._consumer.streams()

        async def begin() -> None:
            make = partial(
                Assembly, self._template, self._bucketing, self._side.rank, stream=streams
            )
            on_gpu = self._template.on_gpu
            assembly = await work_on_arrays(make, on_gpu=on_gpu)
            self._arrival = _Arrival(offer, assembly, streams=streams, on_gpu=on_gpu)

        streams = any(await self._side.each(prepare))
        if streams and not offer.checked:  # Its consumer could not take back what it has loaded.
            return Status("early")
        if streams and not all(await self._side.each(partial(self._asks, offer.stall_seconds))):
            return Status("finished")
        status = await self._status_after(begin)
        assert self._arrival is not None
        if self._arrival.stream is not None:
            self._last_stream = self._arrival.stream
            self._consumer.put(self._arrival.stream)
        return status

    async def _asks(self, stall_seconds: float) -> bool:
        """Whether the consumer asks for an update in time, which is longer while it reads the last.

        That one's `publish` has returned before its end was read, so the next may come at once.
        """
        last = self._last_stream
        while True:
            unread = last and last._unread()
            with suppress(TimeoutError):
                async with asyncio.timeout(stall_seconds):
                    await self._consumer.wait_asking()
                    return True
            if last is None or last._unread() == unread:
                return False

    async def _follow(self, route: Route) -> Status:
        arrival, side = self._arrival, self._side
        assert arrival is not None
        stall_seconds = arrival.offer.stall_seconds

        async def receive() -> None:
            await self._join_neighbours(route, 2 * stall_seconds)
            from_publisher = route.upstream is None
            upstream = self._group if from_publisher else self._links.get("upstream")
            if upstream is None:
                self._connections.release(*self._links.values())
                return
            downstream = self._links.get("downstream")
            relay = Relay(
                side.rank,
                side.size,
                upstream,
                downstream,
                from_publisher,
                stall_seconds,
                self._buffers,
            )
            with suppress(CollectiveError, TimeoutError):  # The status tells how far it got.
                await relay.run(self._bucketing.buckets[route.start :], arrival.place, arrival.take)
                await arrival.complete(len(self._bucketing.buckets))

        return await self._status_after(receive)

    async def _commit(self) -> Status:
        arrival, self._arrival = self._arrival, None
        assert arrival is not None
        if arrival.stream is None:
            self._consumer.put(Update(arrival.offer.version, arrival.assembly.state()))
        else:
            arrival.stream._end()
        # Once `publish` has returned, no rank may be handed an older version.
        await self._side.gather(None, "committed")
        return Status("finished")

    async def _status_after(self, work: Callable[[], Awaitable[None]]) -> Status:
        async def report() -> tuple[int, bool, bool, str | None, str | None]:
            await work()
            arrival = self._arrival
            assert arrival is not None
            gave_up = arrival.stream is not None and arrival.stream._has_lost_items
            links = self._working("upstream"), self._working("downstream")
            return arrival.position, arrival.is_complete, gave_up, *links

        positions, complete, gave_up, ups, downs = zip(*await self._side.each(report), strict=True)
        assert self._arrival is not None
        streams = self._arrival.stream is not None
        stage: Literal["wanting", "whole", "finished"] = "whole" if all(complete) else "wanting"
        if any(gave_up):
            self._arrival.cut(f"rank {gave_up.index(True)} stopped reading", aiocoll.WithdrawnError)
            self._arrival, stage = None, "finished"
        up, down = (names[0] if all(names) else None for names in (ups, downs))
        return Status(stage, min(positions), streams, up, down)

    def _working(self, end: str) -> str | None:
        link = self._links.get(end)
        return None if link is None or link.closed or link.lost_ranks else link.name

    async def _join_neighbours(self, route: Route, timeout: float) -> None:
        """Afterwards it has those of the route's groups that could be joined in time."""
        side = self._side

        async def join(end: str, name: str, rank: int) -> None:
            with suppress(CollectiveError):
                self._links[end] = await self._connections.join(name, rank, 2 * side.size)

        joins = []
        for end, name, rank in (
            ("upstream", route.upstream, side.size + side.rank),
            ("downstream", route.downstream, side.rank),
        ):
            if end in self._links and self._links[end].name != name:
                self._connections.release(self._links.pop(end))
            if end not in self._links and name is not None:
                joins.append(asyncio.create_task(join(end, name, rank)))
        try:
            if joins:
                await asyncio.wait(joins, timeout=timeout)
        finally:
            await cancel(joins)
