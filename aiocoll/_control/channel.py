"""A formed group's control channel, as the rest of aiocoll sees it."""

import asyncio
import contextlib
import logging
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

from aiocoll._control import labels, subgroups
from aiocoll._control.deadline import to_the_end, until, with_grace
from aiocoll._control.listener import ControlListener
from aiocoll._control.membership.exchange import AMONG_SURVIVORS
from aiocoll._control.membership.links import Lineage, Links
from aiocoll._control.membership.pacing import Pacing
from aiocoll._control.membership.reconfiguration import Reconfiguration
from aiocoll._control.membership.retirement import Question, Retirement
from aiocoll._control.membership.vote import Count, Proposal
from aiocoll._control.membership.waiters import Waiters
from aiocoll._control.rendezvous.client import RendezvousClient
from aiocoll._control.transport import messages as msg
from aiocoll._control.transport import network
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.connections import Connections
from aiocoll._control.transport.sockets import Listener
from aiocoll._core import reactor
from aiocoll._core.errors import (
    CollectiveError,
    GroupClosedError,
    PeerLostError,
    RendezvousError,
    name_ranks,
)

_log = logging.getLogger("aiocoll")

_GOODBYE_TIMEOUT = 1.0
_RETIRE_TIMEOUT = 2.0


class ControlChannel:
    """One rank's connection to the others, for membership and small messages. For the reactor."""

    def __init__(
        self,
        name: str,
        rank: int,
        roster: msg.Roster,
        connections: Connections,
        rendezvous: RendezvousClient | None = None,
        lineage: Lineage | None = None,
        origin: msg.Origin | None = None,
    ) -> None:
        self.name = name
        self.rank = rank
        self.size = len(roster.ports)
        self.id = roster.id
        self.hosts: Sequence[bytes] = tuple(roster.hosts.unpack())
        self.offers: Sequence[bytes] = tuple(roster.offers.unpack())
        self.ips: Sequence[str] = tuple(ip.decode() for ip in roster.ips.values)  # Each once.
        self.local_address = roster.ips.of(rank).decode()
        self.hub = 0
        self.admitted_to: list[int | None] | None = None
        """On a newcomer: each rank's number in the group that admitted it."""
        self.has_successor = False  # Whether a shrink or a grow has come as far as a new channel.
        self.quorum = 0  # How many old ranks it took to form this group, if it replaced one.
        self._connections = connections
        self._options, listener = connections.options_of(roster.id), connections.listener
        self._rendezvous = rendezvous
        # Where this rank listens, which may be a wildcard. A group of one need not listen.
        self._bound = None if listener is None else listener.address.host
        self._loop = reactor.loop()
        self._listener: ControlListener | None = None
        self._events: deque[tuple[Any, ...]] = deque()
        self._unheard: deque[tuple[Any, ...]] = deque()
        self._connected = asyncio.Event()
        self._left = asyncio.Event()
        self.departed: asyncio.Future[None] = self._loop.create_future()
        """Done once `departure` would not wait. It is shared, so nobody may cancel it."""
        self._tidy_due = False
        self._closing: asyncio.Task[None] | None = None
        self._links = Links(
            rank, roster, origin, connections, self._emit, self._on_input, self._report, self._asked
        )
        self._state, hosts = self._links.state, self.hosts
        self._state.shares_host = lambda other: hosts[other] == hosts[rank]
        self._pacing = Pacing(self._state, self.size)
        self._waiters = Waiters(name, self._state)
        self._retirement = Retirement(self._links)
        self._reconfiguration = Reconfiguration(
            name, roster, self._state, rendezvous, self._waiters.late_for
        )
        self._roster = roster
        self._lineage = lineage or Lineage()
        self._lineage.open += 1
        self._newcomers: Collection[int] = ()  # They are no members until the group is put to use.
        if rendezvous is not None and listener is not None and rank == 0:
            rendezvous.advertise(roster, self._state.gone)
        self._tidy()

    @cached_property
    def labels(self) -> Sequence[str]:
        """For any thread."""
        return tuple(map(labels.decode, self._roster.labels.unpack()))

    def listen(self, listener: ControlListener) -> None:
        """Start delivering events, beginning with those that have already happened."""
        if self._listener is None:
            self.hub = 0  # The listener is about to hear of every change, and must stay in step.
        self._listener = listener
        self._newcomers = ()
        self._events.extendleft(reversed(self._unheard))
        self._unheard.clear()
        self._tidy_soon()

    async def connected(self) -> None:
        """Wait until this rank's links are up, after which a death is never taken for a close."""
        await self._connected.wait()

    async def once_connected(self, deadline: float) -> "ControlChannel":
        """Wait for `connected`. If that fails, close."""
        try:
            async with self.within(with_grace(deadline), "connecting"):
                await self.connected()
        except (asyncio.CancelledError, RendezvousError):
            await to_the_end(self.close(clean=False))
            raise
        return self

    def awaited(self) -> list[int]:
        """The ranks that ``connected`` waits for."""
        return self._state.awaited()

    async def departure(self) -> list[int]:
        """Wait until a rank has closed or been lost, and list those that have."""
        if not self.departed.done():
            await asyncio.shield(self.departed)
        return sorted(self._state.gone) or [self.rank]

    def contribute(self, tag: str, data: bytes) -> None:
        """Take part in an `exchange` without waiting for its result."""
        self._check_open()
        self._state.contribute(tag, data)

    async def exchange(self, tag: str, data: bytes) -> list[bytes]:
        """Gather ``data`` from every rank. The k-th use of a tag meets its k-th use elsewhere."""
        self._check_open()
        return await self._waiters.exchange(tag, data)

    @contextlib.asynccontextmanager
    async def within(self, deadline: float, step: str) -> AsyncIterator[None]:
        """End a ``step`` of forming a group at the deadline, and name the ranks that it lacks."""
        try:
            async with until(deadline) as limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            late = self.awaited() or await self._waiters.late_for("")
            raise RendezvousError(
                f"group {self.name!r} timed out on rank {self.rank} while {step}: "
                f"{name_ranks(late or [self.rank])} did not finish in time. Look there for the "
                "cause, or raise join_timeout"
            ) from None

    def listen_tcp(self) -> socket.socket:
        """Return a socket that the other ranks can call, at `address_of` this rank and its port."""
        return network.listen_tcp(self._bound or self.local_address)

    def address_of(self, rank: int, port: int) -> Address:
        return Address("tcp", self._roster.ips.of(rank).decode(), port)

    def listens_at(self, rank: int) -> Address:
        """Where a rank accepts the channel's connections, for as long as it has not gone."""
        return self._roster.address(rank)

    @property
    def gone(self) -> Collection[int]:
        return self._state.gone

    @property
    def is_open(self) -> bool:
        return self._closing is None and not self._state.leaving

    def hub_silence(self) -> float:
        """Seconds since the hub was last heard, or zero where the system does not tell."""
        return self._links.hub_silence()

    def give_way(self, ranks: Collection[int], neighbours: Collection[int]) -> None:
        """On the hub: if it loses one of ``ranks``, it drops out instead, with ``neighbours``."""
        self._state.gives_way = ranks, neighbours

    async def ask(self, rank: int, data: bytes, patience: float) -> bool:
        """Put a question to a rank's listener, and not by way of the hub."""
        return await self._links.ask(rank, data, patience)

    def send_to_hub(self, data: bytes) -> None:
        if self.hub == self._state.hub:
            self._state.to_hub(msg.Data(data))

    def send_from_hub(self, ranks: Iterable[int], data: bytes) -> None:
        self._state.send_from_hub(ranks, data)

    async def split(
        self, color: int | str | None, order: int | None, deadline: float
    ) -> "tuple[ControlChannel, list[int]] | None":
        """Form a group of the ranks with this colour; also return each one's rank in this group."""
        self._check_open()
        choice = subgroups.encode_choice(color, self.rank if order is None else order)
        with self._links.subgroups.next_of(subgroups.SPLIT) as identify:
            async with self.within(with_grace(deadline), "splitting"):
                choices = await self.exchange(subgroups.SPLIT, choice)
            if color is None:
                return None
            members = subgroups.members_with(self.rank, choices)
            name, timeout = f"{self.name}/{color}", self._options.heartbeat_timeout
            channel = self._among(members, name, identify(members), timeout)
        return await channel.once_connected(deadline), members

    def subgroup(
        self, members: Sequence[int], name: str, heartbeat_timeout: float
    ) -> "ControlChannel":
        """Begin a group of these ranks, in this order. Only they call, all with this name."""
        with self._links.subgroups.next_of(subgroups.digest(name, list(members))) as identify:
            return self._among(members, name, identify(members), heartbeat_timeout)

    def _among(
        self, members: Sequence[int], name: str, identity: msg.Identity, heartbeat_timeout: float
    ) -> "ControlChannel":
        self._check_open()
        group_id, origin = identity
        rank, roster = members.index(self.rank), self._roster.select(group_id, members)
        rendezvous = self._rendezvous and self._rendezvous.branch(name)
        self._connections.allow_silence(group_id, heartbeat_timeout)
        return ControlChannel(name, rank, roster, self._connections, rendezvous, None, origin)

    async def exclude(self, ranks: Collection[int], count: Count, min_size: int | None) -> None:
        """Have all give these ranks up, ahead of a shrink or grow with these arguments."""
        self._check_open()
        if ranks and min_size is None and self._reconfiguration.leaves_half(ranks):
            await self._retirement.request(ranks, _RETIRE_TIMEOUT)
            self._check_open()
        self._reconfiguration.exclude(ranks, count, min_size)

    async def shrink(
        self, min_size: int | None, deadline: float, cut_off: Iterable[int] = ()
    ) -> "tuple[ControlChannel, list[int]]":
        """Form a group of the survivors, by default a majority. This group stays open.

        ``cut_off`` has the lowest rank of each host that this rank cannot reach.
        """
        channel, parents = await self._regroup(0, min_size, self._bound, deadline, tuple(cut_off))
        return channel, [rank for rank in parents if rank is not None]

    async def grow(
        self, count: Count, deadline: float, min_size: int | None = None, broken: bool = False
    ) -> "tuple[ControlChannel, list[int | None]]":
        """Form a group of the survivors and newcomers. This group stays open.

        With "waiting", it is this very group if nobody waits, and it is whole and not ``broken``.
        """
        rendezvous, hurried = self._need_rendezvous(), count == "waiting"
        try:
            ip = self._bound or await rendezvous.local_ip(0 if hurried else deadline)
        except RendezvousError as error:
            self._check_open()
            if not hurried:
                raise
            rendezvous.warn_of_silence(error)
            return self, [self.rank]  # Only a group of one does not listen yet.
        grown = await self._regroup(count, min_size, ip, deadline, broken=broken)
        self._reconfiguration.owes_unchanged = False  # No cancellation can come in between now.
        return grown

    def number_as(self, parents: Sequence[int], size: int) -> None:
        """Make a shrink's errors speak of the group of ``size`` ranks that this one came from."""
        self._reconfiguration.known_as, self._reconfiguration.known_size = parents, size

    def keep_only(self, ranks: Iterable[int]) -> None:
        """Give up on every other rank, so that none takes a later goodbye for a plain close."""
        self._state.evict(set(range(self.size)).difference(ranks))

    async def wait_joiners(self, timeout: float) -> int:
        """Wait until a process waits to be admitted, and count those that do."""
        count = await self._need_rendezvous().count_joiners(time.monotonic() + timeout)
        self._check_open()
        return count

    @property
    def hold_on_name(self) -> asyncio.Task[None] | None:
        """On rank 0 of ``rank="auto"``: it ends with the connection on which that was claimed."""
        return None if self._rendezvous is None else self._rendezvous.kept_open

    async def close(self, clean: bool = True) -> None:
        """Say goodbye and free every socket. Cancelling the wait does not stop that."""
        if self._closing is None:
            self._closing = self._loop.create_task(self._close(clean))
        await asyncio.shield(self._closing)

    async def _close(self, clean: bool) -> None:
        # What has arrived may complete something that the others are owed.
        self._connections.drain()
        self._deliver()
        # In an exchange, a shrink or a grow, the others need to know at once.
        idle = self._waiters.is_idle and self._reconfiguration.is_idle
        if clean and idle and self.hub == self.rank and self._state.connected:
            await self._pacing.linger(self._options.heartbeat_timeout)
        self._state.leave(clean, retires=clean and not self.has_successor)
        self._fail_exchanges()
        self._tidy()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GOODBYE_TIMEOUT):
                await self._left.wait()
                await self._retirement.announce(self.hosts, _GOODBYE_TIMEOUT)
        self._listener = None
        lost = {rank for rank, closed in self._state.gone.items() if not closed}
        await self._lineage.leave(self._links, not lost.issubset(self._newcomers))
        if self._rendezvous is not None:
            await self._rendezvous.close()

    async def _regroup(
        self,
        count: Count,
        min_size: int | None,
        bound: str | None,
        deadline: float,
        cut_off: tuple[int, ...] = (),
        broken: bool = False,
    ) -> "tuple[ControlChannel, list[int | None]]":
        self._check_open()
        # A rank that only its own host has called so far may now be called from others.
        ip = bound if bound and network.is_loopback(self.local_address) else self.local_address
        async with self._new_listener(bound) as listener:
            port = listener.address.port if listener else 0
            host, least = self.hosts.index(self.hosts[self.rank]), min_size or 0
            call = Proposal(msg.new_id(), ip.encode(), port, count, least, host, cut_off, broken)
            if (agreed := await self._reconfiguration.agree(call, deadline)) is None:
                self.has_successor = False  # All are still here, so any earlier one has failed.
                return self, list(range(self.size))
            self._check_open()
            rank, roster = agreed.parents.index(self.rank), agreed.roster
            rendezvous = self._rendezvous and self._rendezvous.successor()
            own = Connections(self._options, listener)
            channel = ControlChannel(self.name, rank, roster, own, rendezvous, self._lineage)
            channel._newcomers = {r for r, parent in enumerate(agreed.parents) if parent is None}
            channel.quorum, self.has_successor = agreed.quorum, True
        return await channel.once_connected(deadline), agreed.parents

    @contextlib.asynccontextmanager
    async def _new_listener(self, ip: str | None) -> AsyncIterator[Listener | None]:
        """It is closed again, unless a new channel has taken it over."""
        listener = None if ip is None else Listener(network.listen_tcp(ip), self._options)
        try:
            yield listener
        finally:
            if listener is not None and not listener.started:
                await listener.close()

    def _need_rendezvous(self) -> RendezvousClient:
        self._check_open()
        if self._rendezvous is None:
            raise RendezvousError(
                f"group {self.name!r} has no rendezvous at which others could wait to join it. "
                "Give join() an address="
            )
        if self._bound is None:
            self._rendezvous.advertise(self._roster, {})  # Until now, it has needed no socket.
        return self._rendezvous

    def _report(self) -> msg.Report:
        return self._reconfiguration.report(self._listener.report() if self._listener else [])

    def _asked(self, data: bytes) -> bool:
        if isinstance(question := msg.decode(data), Question):
            return self._retirement.answer(question, self.has_successor)
        return self._listener is not None and self._listener.asked(data)

    def _emit(self, *event: object) -> None:
        self._events.append(event)
        self._tidy_soon()

    def _on_input(self) -> None:
        self._deliver()
        self._tidy_soon()

    def _tidy_soon(self) -> None:
        if not self._tidy_due:
            self._tidy_due = True
            self._loop.call_soon(self._tidy)

    def _tidy(self) -> None:
        """Do what can wait for the end of a batch of inputs."""
        self._tidy_due = False
        self._deliver()
        self._pacing.review()
        if self._state.left:
            self._left.set()
        if self._state.connected:
            self._connected.set()

    def _deliver(self) -> None:
        while self._events:
            match event := self._events.popleft():
                case "outcome", msg.Result((tag, _)) as result if tag == AMONG_SURVIVORS:
                    self._reconfiguration.advance(result.parts)
                case "outcome", outcome:
                    self._waiters.finish(outcome)
                case "lacking", ranks:
                    self._waiters.answer_polls(ranks)
                case "abandoned", timed_out:
                    self._reconfiguration.abandoned(timed_out)
                case _:
                    self._pass_on(*event)

    def _pass_on(self, name: str, *arguments: Any) -> None:
        """Act on an event that is for the listener too."""
        if name in ("peer_closed", "peers_lost", "evicted") and not self.departed.done():
            self.departed.set_result(None)
            if self._rendezvous is not None:
                self._rendezvous.refresh()
        if name in ("peer_closed", "peers_lost"):
            self._reconfiguration.review()
        elif name == "hub_changed":
            (self.hub,) = arguments
            if self._rendezvous is not None and self.hub == self.rank:
                self._rendezvous.advertise(self._roster, self._state.gone)
        elif name == "evicted":
            self._fail_exchanges()
            if self._rendezvous is not None:
                self._rendezvous.close()  # The others may want the address.
        if self._listener is None:
            self._unheard.append((name, *arguments))
            return
        try:
            getattr(self._listener, name)(*arguments)
        except Exception:
            _log.exception("group %r, rank %d: handling %s failed", self.name, self.rank, name)

    def _fail_exchanges(self) -> None:
        self._reconfiguration.finish(self._why_closed())
        self._waiters.fail(self._why_closed)

    def _check_open(self) -> None:
        if not self.is_open:
            raise self._why_closed()

    def _why_closed(self) -> CollectiveError:
        if self._closing is not None:
            return GroupClosedError(f"group {self.name!r} is closed on rank {self.rank}")
        rank = self._reconfiguration.known_as[self.rank]
        return PeerLostError(
            f"group {self.name!r}: the other ranks gave up on rank {rank}, which was excluded, was "
            "frozen or cut off for longer than heartbeat_timeout, or cancelled a shrink too late. "
            "Join again",
            [rank],
        )
