"""`Subscriber`: a replica's side."""

import asyncio
import logging
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

import aiocoll
from aiocoll import CollectiveError, Future, Group, lowlevel
from aiocoll.lowlevel import Promise, unlogged
from aiocoll.weights._bucketing import check_targets
from aiocoll.weights._connections import JOIN_SECONDS
from aiocoll.weights._messages import Ticket
from aiocoll.weights._party import Party
from aiocoll.weights._session import Consumer, Session
from aiocoll.weights._unpacking import Template
from aiocoll.weights._update import StreamedUpdate, Update

U = TypeVar("U", Update, StreamedUpdate)

_log = logging.getLogger("aiocoll")

# Between attempts to connect: the first pause, and the longest.
_PAUSES = 0.02, 1.0
# One failure may be that of a publisher which is just leaving.
_MOST_FAILURES = 3
_WARNING_SECONDS = 60.0


class Subscriber(Party):
    """Receives the versions that a `Publisher` sends: an async or plain iterator of `Update`.

    It is an async or plain context manager, which every rank of ``group`` enters. It connects in
    the background, so it may start before the publisher, and it takes up with a successor. Its
    first update is the first that is published after it has connected.

    Updates arrive whether or not it is asked for one, and it hands over the newest. Every rank
    gets the same versions, so each waits until all have asked. A cancelled wait loses nothing.

    Args:
        name: The publisher's.
        address: The publisher's.
        like: This rank's arrays by name, such as a ``state_dict``. They give each update's names,
            dtypes, devices and sharding, and are neither changed nor kept. A value is a whole
            array, a DTensor or a `Shard`.
        group: The replica's ranks, which hold shards of one model. Leave it out for a single
            process. No call is made on it, so it stays free for other work.
        label: A single process's name in what `Publisher.publish` gives. By default its host and
            process id. The ranks of a group have its ``labels``.
        token: As for `aiocoll.join`.
        backend: As for `aiocoll.join`.

    Raises:
        TypeError, ValueError: On entering: ``like`` cannot be received, or its shards overlap or
            leave a hole.
        MismatchError: A name, shape or dtype of ``like`` does not fit the publisher's state. This
            and the next two come from the iteration, on every rank, and end the subscriber.
        PeerLostError: One of the replica's own ranks has died or left its block.
        RendezvousError: It cannot connect, as with a wrong token. Once it has been connected, it
            logs a warning instead and keeps trying.

    Example::

        async with Subscriber("policy", address=address, like=model.state_dict()) as updates:
            async for update in updates:
                model.load_state_dict(update.state)
    """

    _role = "subscriber"

    def __init__(
        self,
        name: str,
        *,
        address: str,
        like: Mapping[str, Any],
        group: Group | None = None,
        label: str | None = None,
        token: str | None = None,
        backend: str | Mapping[str, str] = "auto",
    ) -> None:
        if group is not None and label is not None:
            raise ValueError("label is for a single process. Give a group's ranks theirs in join()")
        super().__init__(name, address, group, token, backend, label)
        self._template: Template | Exception
        try:
            self._template = Template(like)
        except (TypeError, ValueError) as error:  # For entering to raise, on every rank.
            self._template = error
        self._streams: bool | None = None  # None until the consumer has shown which it does.
        # The answer to the consumer's request, until that has taken it.
        self._request: Promise[Update | StreamedUpdate] | None = None
        self._waits = 0
        self._asking, self._has_newest = asyncio.Event(), asyncio.Event()
        self._newest: tuple[int, Update | StreamedUpdate] | None = None  # With its serial number.
        self._serial = 0
        self._stream: StreamedUpdate | None = None  # The last that was handed over.
        self._contact: Group | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        return await anext(Updates[Update](self, streams=False))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Update:
        return next(Updates[Update](self, streams=False))

    def stream(self) -> "Updates[StreamedUpdate]":
        """Give each update tensor by tensor, for a model that does not fit in memory twice.

        The result is an async or plain iterator of `StreamedUpdate`. Call this as the block
        begins, in place of iterating over the subscriber.

        Only some 16 MiB wait for the consumer, so that sets the pace of `Publisher.publish`. It
        misses a version unless all ranks ask for one within 2 s of the publish, or are still
        reading the last. An update is cut short if the consumer takes nothing for 10 s, or asks for
        the next one.

        Raises:
            RuntimeError: The subscriber has been asked for whole updates.

        Example::

            async for update in subscriber.stream():
                async for name, array in update:
                    parameters[name].copy_(array)
        """
        self._choose(streams=True)
        return Updates(self, streams=True)

    def _choose(self, streams: bool) -> None:
        if self._streams not in (None, streams):
            raise RuntimeError(f"{self._title} gives either whole updates or stream(), not both")
        self._streams = streams

    @contextmanager
    def _asking_for(self, *, streams: bool) -> Iterator[Future[Any]]:
        """Give the next update's future, for the block to wait for.

        If that is cancelled the request stands, since the other ranks may get their answer.
        """
        self._choose(streams)
        with self._lock:
            request = self._request
            # A single process need not take an answer that has grown old meanwhile.
            if request is None or (request.done() and self._newest and self._side.size == 1):
                request = self._request = self._promise()
            if self._stream is not None and not request.done():
                self._stream._end(aiocoll.WithdrawnError("the next update has been asked for"))
                self._stream = None
            self._waits += 1
        try:
            self._call(self._review_request)
            yield request
            with self._lock:
                if self._request is request:
                    self._request = None
        finally:
            with self._lock:
                self._waits -= 1
            self._call(self._review_request)

    def _review_request(self) -> None:
        with self._lock:
            if self._waits and self._request is not None and not self._request.done():
                self._asking.set()
            else:
                self._asking.clear()

    async def _open(self) -> None:
        template = self._template
        del self._template  # It keeps an update's memory, which is to end with the block.

        async def describe() -> bytes:
            if isinstance(template, Exception):
                raise template
            return template.layout

        check_targets(await self._side.each(describe))
        assert isinstance(template, Template)
        self._spawn(self._subscribe(template))
        self._spawn(self._hand_over())

    def _put(self, update: Update | StreamedUpdate) -> None:
        self._serial += 1
        self._newest = self._serial, update
        self._has_newest.set()

    async def _take_newest(self) -> tuple[int, Update | StreamedUpdate]:
        await self._has_newest.wait()
        self._has_newest.clear()
        newest, self._newest = self._newest, None
        assert newest is not None
        return newest

    async def _hand_over(self) -> None:
        try:
            while True:
                await self._has_newest.wait()
                await self._asking.wait()
                await self._answer()
        finally:
            self._newest = None

    async def _answer(self) -> None:
        serial, update = await self._take_newest()
        # Every rank gets every update, but one that asked early may hold an older one.
        while len(serials := set(await self._side.gather(serial, "hand over"))) > 1:
            if serial < max(serials):
                serial, update = await self._take_newest()
        if self._streams and isinstance(update, Update):  # It came before stream() was called.
            state, update = update.state, StreamedUpdate(update.version)
            update._put(list(state.items()))
            update._end()
        self._asking.clear()
        with self._lock:
            assert self._request is not None
            self._stream = update if isinstance(update, StreamedUpdate) else None
            self._resolve(self._request, update)

    async def _subscribe(self, template: Template) -> None:
        consumer = Consumer(lambda: bool(self._streams), self._asking.wait, self._put)
        has_connected, failures = False, 0
        while True:
            session = Session(self._side, self._connections, self._buffers, template, consumer)
            why = f"{self._title} has ended"
            try:
                ticket = await self._side.from_leader(self._get_ticket)
                await session.connect(ticket, self._contact)
                self._connections.release(self._contact)
                has_connected, failures = True, 0
                await session.run()
            except (aiocoll.MismatchError, aiocoll.BackendUnavailableError):
                raise
            except CollectiveError as error:
                if self._side.group.lost_ranks or self._side.group.closed:
                    raise
                why = f"the publisher has gone, or has dropped this subscriber ({error})"
                _log.info("%s: %s", self._title, why)
                if (failures := failures + 1) == _MOST_FAILURES:
                    if not has_connected and not isinstance(error, aiocoll.PeerLostError):
                        raise
                    _log.warning("%s cannot connect, and keeps trying: %s", self._title, error)
            finally:
                session.close(why)
                self._connections.release(self._contact)
                del session  # With any part of an update that it holds.
            await asyncio.sleep(_PAUSES[failures >= _MOST_FAILURES])

    async def _get_ticket(self) -> Ticket:
        pause, longest = _PAUSES
        warn_at: float | None = time.monotonic() + _WARNING_SECONDS
        self._contact = None
        while self._contact is None:
            try:
                self._contact = await self._connections.meet(1)
            except lowlevel.RankTakenError:  # Another subscriber is making contact.
                await asyncio.sleep(random.uniform(0, pause))
                pause = min(2 * pause, longest)
            if warn_at is not None and time.monotonic() > warn_at and self._contact is None:
                warn_at, address = None, self._connections.address
                _log.warning("%s has found no publisher at %s, and waits on", self._title, address)
        unlogged(self._contact.send_object(self._side.size, 0))
        ticket: Ticket = await unlogged(self._contact.recv_object(0, timeout=JOIN_SECONDS))
        return ticket


class Updates(Generic[U]):
    """An async or plain iterator of a subscriber's updates. It ends when that is closed."""

    def __init__(self, subscriber: Subscriber, streams: bool) -> None:
        self._subscriber, self._streams = subscriber, streams

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> U:
        try:
            with self._subscriber._asking_for(streams=self._streams) as request:
                update: U = await request
        except aiocoll.GroupClosedError:
            raise StopAsyncIteration from None
        return update

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> U:
        try:
            with self._subscriber._asking_for(streams=self._streams) as request:
                update: U = request.wait()
        except aiocoll.GroupClosedError:
            raise StopIteration from None
        return update
