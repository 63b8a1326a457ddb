"""`Publisher`: the trainers' side."""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import aiocoll
from aiocoll import CollectiveError, Future, Group
from aiocoll.lowlevel import SharedWait, check_integer, check_timeout, unlogged
from aiocoll.weights._bucketing import Bucketing, check_sources, make_bucketing
from aiocoll.weights._claim import Claim
from aiocoll.weights._connections import JOIN_SECONDS, unless_lost
from aiocoll.weights._delivery import Delivery, Replica, stall_seconds_for
from aiocoll.weights._layout import Layout
from aiocoll.weights._messages import Layouts, Ticket
from aiocoll.weights._packing import Snapshot
from aiocoll.weights._party import Party
from aiocoll.weights._replicated import Replicated
from aiocoll.weights._tasks import cancel, race
from aiocoll.weights._transfer import feed

_log = logging.getLogger("aiocoll")

# Each has its own buffers, so this bounds a rank's memory.
_MOST_FEEDS = 6
# A first contact's group takes some 30 descriptors until its replica has connected.
_MOST_CONTACTS = 8
_RETRY_SECONDS = 0.1


class Publisher(Party):
    """Sends versions of a model's weights to subscribers, which may come and go.

    It is an async or plain context manager, which every rank of ``group`` enters. It keeps no copy
    of the weights, so a subscriber that arrives between two publishes starts with the next. To
    serve those that are still starting, call `wait_subscribers`, or publish a version again.

    Args:
        name: What subscribers ask for, in up to 200 bytes.
        address: Where they find it, as for `aiocoll.join`. Rank 0 listens there, unless
            ``aiocoll rendezvous`` does. Every rank of every party must be able to reach it.
        group: The ranks that hold the model's shards. Leave it out for a single process. No call
            is made on it, so it stays free for other work.
        token: As for `aiocoll.join`.
        backend: As for `aiocoll.join`.
        timeout: The most seconds for which subscribers can hold a `publish`. It must be enough to
            send a whole update.

    Raises:
        RendezvousError: On entering: another live publisher has the name, or the address cannot
            be used by every rank.

    Example::

        async with Publisher("policy", address=address, group=trainers) as publisher:
            await publisher.wait_subscribers(2)
            await publisher.publish(model.state_dict(), version=step)
    """

    _role = "publisher"

    def __init__(
        self,
        name: str,
        *,
        address: str,
        group: Group | None = None,
        token: str | None = None,
        backend: str | Mapping[str, str] = "auto",
        timeout: float = 300,
    ) -> None:
        super().__init__(name, address, group, token, backend)
        self._timeout = check_timeout(timeout, "timeout")
        self._replicas: dict[str, Replica] = {}  # By their groups' names, in order of arrival.
        self._claim = Claim(self._title, self._connections)
        self._admissions: dict[str, asyncio.Task[None]] = {}
        self._arrived = asyncio.Condition()
        self._waits: dict[int, Future[list[str]]] = {}  # Those with no timeout, by count.
        self._turn = asyncio.Lock()
        self._feeding = asyncio.Semaphore(_MOST_FEEDS)
        self._version: int | None = None
        self._sources: Layouts = ()
        self._replicated = Replicated({})
        self._bucketings: dict[
            Layouts, Bucketing
        ] = {}  # For those sources, by the replica's layouts.

    def publish(
        self, state: Mapping[str, Any], *, version: int, timeout: float | None = None
    ) -> Future[list[str]]:
        """Send a version to the subscribers that are connected now. Every rank calls it.

        It starts at the call. Leave the arrays unchanged until the future is done: cancelling a
        task that awaits it ends only the wait.

        No subscriber makes it fail. One that has not got the version when the timeout passes is
        dropped with a warning, and connects again when it can. So is one that has died, or has
        been frozen or held the GIL for 10 s.

        Args:
            state: This rank's arrays by name, such as a ``state_dict``. A value is a whole array,
                a DTensor or a `Shard`. What several ranks hold must be equal, except for a batch
                norm's statistics, which are taken from the lowest rank.
            version: The same on every rank, and no lower than this publisher's last.
            timeout: In place of the publisher's. It counts from when every rank has called.

        Returns:
            A future of the labels of the subscribers' ranks that have the version, which are the
            same on every rank. Await it, or call its ``wait()``.

        Raises:
            TypeError, ValueError: The state cannot be published, its shards overlap or leave a
                hole, or the version has gone backwards. As with the next, every rank gets it from
                the future, no subscriber gets it, and the publisher stays usable.
            MismatchError: The ranks gave different versions, or different values for what several
                of them hold, or the state fits no subscriber, though one of them has taken an
                earlier state.
            PeerLostError: The publisher has lost one of its own ranks, and has ended.
            RendezvousError: A successor took its name while it was cut off, so it has ended.
        """
        try:
            limit = self._timeout if timeout is None else check_timeout(timeout, "timeout")
            return self._submit(
                partial(self._publish, Snapshot(state), check_integer(version, "version"), limit)
            )
        except (TypeError, ValueError) as error:
            return self._submit(partial(self._refuse, error))

    def wait_subscribers(self, count: int = 1, timeout: float | None = None) -> Future[list[str]]:
        """Wait until ``count`` subscribers are connected, and give the labels of all that are.

        A replica counts once, however many ranks it has. Any one rank may ask.

        Args:
            count: How many subscribers to wait for.
            timeout: Seconds to wait. None is no limit.

        Raises:
            CollectiveTimeout: Fewer were connected after ``timeout`` seconds.
        """
        count, seconds = check_integer(count, "count", 0), check_timeout(timeout, "timeout")
        # Waits with no timeout share one task, or those that are given up would pile up.
        arrival = self._waits.get(count) if seconds == math.inf else None
        if arrival is None or arrival.done():
            arrival = unlogged(self._submit(partial(self._wait_for, count, seconds)))
            if seconds == math.inf:
                self._waits[count] = arrival
        rank = 0 if self._parent is None else self._parent.rank
        return SharedWait(arrival, f"{self._title}: wait_subscribers", rank)

    async def _open(self) -> None:
        side, connections = self._side, self._connections
        await side.from_leader(connections.claim)
        if side.size > 1:
            await connections.check_access(side)
        if side.leads:
            self._spawn(self._claim.keep(self._accept_subscribers))
        else:
            self._spawn(self._follow_admissions())

    async def _drain(self) -> None:
        async with self._turn:
            pass

    def _connected(self) -> list[Replica]:
        return [replica for replica in self._replicas.values() if not replica.group.closed]

    async def _wait_for(self, count: int, seconds: float) -> list[str]:
        try:
            async with asyncio.timeout(seconds), self._arrived:
                await self._arrived.wait_for(lambda: len(self._connected()) >= count)
        except TimeoutError:
            raise aiocoll.CollectiveTimeout(
                f"{self._title}: {len(self._connected())} of {count} subscribers came within "
                f"{seconds:g} s. Check that they run, with this name, address and token"
            ) from None
        return [label for replica in self._connected() for label in replica.labels]

    async def _accept_subscribers(self) -> None:
        contacts: list[Group] = []
        while True:
            while len(contacts := [each for each in contacts if not each.closed]) >= _MOST_CONTACTS:
                await asyncio.sleep(_RETRY_SECONDS)
            try:
                if contact := await self._connections.meet(0):
                    contacts.append(contact)
                    self._spawn(self._greet(contact))
            except CollectiveError as error:
                _log.info("%s: a subscriber failed to connect: %s", self._title, error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _greet(self, contact: Group) -> None:
        ticket = None
        with suppress(CollectiveError):
            size = await unlogged(contact.recv_object(1, timeout=JOIN_SECONDS))
            if size is None:  # From `Connections.find_publisher`.
                unlogged(contact.send_object(self._claim.id, 1))
                await unlogged(contact.wait_lost())
            else:
                offered = Ticket(self._connections.new_name("replica"), self._side.size, size)
                unlogged(contact.send_object(offered, 1))
                ticket = offered
        if ticket is None:
            self._connections.release(contact)
            return
        self._side.tell(ticket, "admissions")
        await self._keep(ticket, contact)
        self._side.tell(ticket.group, "admissions")

    async def _follow_admissions(self) -> None:
        """Rank 0 sends a ticket when a replica comes, and its group's name when it has gone."""
        while True:
            if isinstance(message := await self._side.hear("admissions"), Ticket):
                self._admissions[message.group] = self._spawn(self._keep(message, None))
            elif admission := self._admissions.pop(message, None):
                admission.cancel()

    async def _keep(self, ticket: Ticket, contact: Group | None) -> None:
        """Connect to a replica, and keep it until either party has lost a rank or aborted."""
        group = None

        async def join() -> None:
            nonlocal group
            size = ticket.sources + ticket.targets
            group = await self._connections.join(ticket.group, self._side.rank, size)

        try:
            await unless_lost(contact, join())
            assert group is not None
            infos = await unlogged(group.allgather_object(None, timeout=JOIN_SECONDS))
            self._connections.release(contact)
            labels, targets = zip(*infos[ticket.sources :], strict=True)
            replica = self._replicas[ticket.group] = Replica(ticket, group, list(labels), targets)
            async with self._arrived:
                self._arrived.notify_all()
            await race(unlogged(group.wait_lost()), self._claim.watch(replica.find_publisher))
        except CollectiveError as error:
            if ticket.group not in self._replicas:
                _log.warning("%s: a subscriber failed to connect: %s", self._title, error)
        finally:
            self._replicas.pop(ticket.group, None)
            self._admissions.pop(ticket.group, None)
            self._connections.release(contact, group)
            async with self._arrived:
                self._arrived.notify_all()

    async def _refuse(self, error: Exception) -> list[str]:
        """Take a bad call's turn, so that the other ranks' calls fail too."""

        async def fail() -> list[str]:
            raise error

        async with self._turn:
            return (await self._side.each(fail))[0]

    async def _publish(self, snapshot: Snapshot, version: int, timeout: float) -> list[str]:
        async with self._turn:
            await self._agree(snapshot, version)
            check = asyncio.create_task(self._replicated.compare(self._title, self._side, snapshot))
            feeds: list[asyncio.Task[None]] = []

            def start_feed(name: str, start: int) -> None:
                feeds.append(asyncio.create_task(self._feed(name, snapshot, start)))

            async def finish_feeds() -> None:
                # Every replica has finished or been dropped, so these end at once unless one has
                # frozen just now.
                if feeds:
                    done, _ = await asyncio.wait(feeds, timeout=stall_seconds_for(timeout))
                    await cancel(feeds)
                    for task in done:
                        task.result()

            try:
                try:
                    labels = await self._deliver(version, timeout, start_feed, check)
                except Exception:
                    await asyncio.wait([check])  # The other ranks count on this one's part in it.
                    raise
                await asyncio.wait([check])
                if check.exception() is None:
                    self._version = version  # Some may have it, even if another's feed has failed.
                await self._side.each(finish_feeds)
                check.result()
            finally:
                await cancel([*feeds, check])
            return labels

    async def _agree(self, snapshot: Snapshot, version: int) -> None:
        """Check the call against the other ranks', and learn their layouts."""

        async def describe() -> tuple[int, Layout | None]:
            layout = snapshot.describe()
            unchanged = self._sources and self._sources[self._side.rank] == layout
            return version, None if unchanged else layout

        versions, layouts = zip(*await self._side.each(describe), strict=True)
        if len(set(versions)) > 1:
            calls = {rank: f"publish(version={each})" for rank, each in enumerate(versions)}
            raise aiocoll.MismatchError(
                f"{self._title}: its ranks gave different versions: {list(versions)}", calls
            )
        if self._version is not None and version < self._version:
            raise ValueError(
                f"{self._title}: version {version} goes backwards, since it has published version "
                f"{self._version}. To start again from a lower one, make a new publisher"
            )
        if any(layout is not None for layout in layouts):
            sources = tuple(
                self._sources[rank] if layout is None else layout
                for rank, layout in enumerate(layouts)
            )
            self._replicated = Replicated(check_sources(sources))
            self._sources, self._bucketings = sources, {}
        wanted = {replica.targets for replica in self._replicas.values()}
        self._bucketings = {
            targets: bucketing
            for targets, bucketing in self._bucketings.items()
            if targets in wanted
        }

    async def _deliver(
        self,
        version: int,
        timeout: float,
        start_feed: Callable[[str, int], None],
        check: asyncio.Task[None],
    ) -> list[str]:
        side = self._side

        def order_feed(replica: Replica, start: int) -> None:
            side.tell((replica.ticket.group, start), "feeds")
            start_feed(replica.ticket.group, start)

        def name_link() -> str | None:
            # Neighbours meet at the rendezvous, which may be down.
            return self._connections.new_name("chain") if self._claim.is_held else None

        async def lead() -> list[str]:
            try:
                replicas = self._connected()
                self._check_fit(replicas)
                delivery = Delivery(
                    self._title, version, self._sources, timeout, order_feed, name_link, check
                )
                return await delivery.run(replicas)
            finally:
                side.tell(None, "feeds")

        if not side.leads:
            while order := await side.hear("feeds"):
                start_feed(*order)
        return await side.from_leader(lead)

    def _check_fit(self, replicas: list[Replica]) -> None:
        """A state is at fault if it fits no replica, though an earlier state fitted one of them.

        Otherwise a replica that it does not fit is, and must not stop the others.
        """
        misfit = None
        for replica in replicas:
            try:
                self._bucketing(replica)
                return
            except aiocoll.MismatchError as error:
                if replica.has_fitted:
                    misfit = misfit or f"{', '.join(replica.labels)}: {error}"
        if misfit is not None:
            raise aiocoll.MismatchError(
                f"{self._title}: unlike the earlier ones, this state does not fit {misfit}"
            )

    def _bucketing(self, replica: Replica) -> Bucketing:
        if replica.targets not in self._bucketings:
            self._bucketings[replica.targets] = make_bucketing(self._sources, replica.targets)
        return self._bucketings[replica.targets]

    async def _feed(self, name: str, snapshot: Snapshot, start: int) -> None:
        # Feeds take their turns in the same order on every rank, or they could wait for each other.
        async with self._feeding:
            # Rank 0 may have been the first to finish connecting.
            async with self._arrived:
                await self._arrived.wait_for(
                    lambda: name in self._replicas or name not in self._admissions
                )
            if (replica := self._replicas.get(name)) is None:
                return
            try:
                buckets = self._bucketing(replica).buckets[start:]
                await feed(replica.group, replica.ticket.sources, snapshot, buckets, self._buffers)
            except Exception as error:
                replica.group.abort()
                if not isinstance(error, CollectiveError):  # Rank 0 reports a replica's loss.
                    raise
