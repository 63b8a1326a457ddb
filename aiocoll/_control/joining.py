"""A rank's side of the rendezvous."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from aiocoll._control import labels
from aiocoll._control.channel import ControlChannel
from aiocoll._control.deadline import ANSWER_SECONDS, for_callers, to_the_end, until
from aiocoll._control.rendezvous.client import RendezvousClient
from aiocoll._control.rendezvous.client_connection import ClientConnection
from aiocoll._control.rendezvous.locations import Location, check_reachable
from aiocoll._control.rendezvous.locator import Locator
from aiocoll._control.rendezvous.server import HEARTBEAT_TIMEOUT
from aiocoll._control.rendezvous.state import RANK_TAKEN
from aiocoll._control.transport import messages as msg
from aiocoll._control.transport import network
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.connections import Connections
from aiocoll._control.transport.keys import derive, from_secret, new_secret
from aiocoll._control.transport.silence import is_measurable
from aiocoll._control.transport.sockets import Listener, Options
from aiocoll._core.errors import RankTakenError, RendezvousError, name_ranks
from aiocoll._core.limits import MAX_RENDEZVOUS_MESSAGE_BYTES

# How long rank 0 gives whatever has its address to answer as a rendezvous.
_OCCUPANT_PATIENCE = 2.0
# One refusal may come from a rendezvous that is closing, or making way for another.
_REFUSAL_PATIENCE, _MIN_REFUSALS = 0.5, 3
_CANCEL_TIMEOUT = 0.1
# How long a newcomer leaves it to a group's ranks to host the rendezvous again.
_HOSTING_DELAY = 1.0
# A group that is full may be closing, or about to hear that a rank has died.
_FULL_PATIENCE = 2.0


@dataclass(frozen=True)
class JoinSpec:
    """Who joins what, and where. Either timeout may be ``math.inf``."""

    name: str
    rank: int
    world_size: int
    address: Address | None
    token: str | None = field(repr=False)
    join_timeout: float
    heartbeat_timeout: float
    job: str = ""  # Ranks of different jobs never form a group, though they share a rendezvous.
    hosts: bool | None = None  # Whether this rank starts the rendezvous. By default rank 0 does.
    outlasts_refusals: bool = False  # For an address at which another job may listen for a while.
    label: str | None = None
    auto: bool = False  # Whether the rendezvous chooses the rank. Then ``rank`` means nothing.
    began: float = field(default_factory=time.monotonic)  # When the user called.

    @property
    def deadline(self) -> float:
        return self.began + self.join_timeout


async def join_channel(spec: JoinSpec, offer: bytes) -> ControlChannel:
    """Meet the other ranks, on the reactor. However it fails, it leaves nothing open."""
    options = Options(spec.heartbeat_timeout, await derive(spec.token), metered=is_measurable())
    if spec.world_size > 1 or spec.auto:
        who = "this process" if spec.auto else f"rank {spec.rank}"
        where = "" if spec.address is None else f" at {spec.address}"
        try:
            return await _Joiner(spec, offer, options).join()
        except (OSError, RendezvousError) as error:
            message = f"{who} could not join group {spec.name!r}{where}: {error}"
            kind = RankTakenError if isinstance(error, RankTakenError) else RendezvousError
            raise kind(message) from None
    own = options.keys or from_secret(new_secret())  # It listens if it grows.
    host, label = network.host_identity(), labels.encode(spec.label)
    member = msg.Member(network.LOOPBACK.encode(), 0, host, offer, own.secret, label)
    rendezvous = None
    if spec.address is not None and (spec.address.path or spec.address.port):
        rendezvous = RendezvousClient(spec.name, Locator(spec.address, options.keys), hosting=True)
    roster = msg.Roster.pack(msg.new_id(), [member])
    connections = Connections(replace(options, keys=own), None)
    return ControlChannel(spec.name, 0, roster, connections, rendezvous)


async def join_running_channel(spec: JoinSpec, offer: bytes) -> ControlChannel:
    """Wait to be admitted, whatever rank and size ``spec`` has."""
    options = Options(spec.heartbeat_timeout, await derive(spec.token), metered=is_measurable())
    try:
        return await _Joiner(replace(spec, hosts=False), offer, options, newcomer=True).join()
    except (OSError, RendezvousError) as error:
        message = f"could not join the running group {spec.name!r} at {spec.address}: {error}"
        raise RendezvousError(message) from None


class _Joiner:
    """Claims one rank at the rendezvous, hosts it if need be, and connects to the group.

    A ``newcomer`` has no rank until a running group gives it one.
    """

    def __init__(
        self, spec: JoinSpec, offer: bytes, options: Options, newcomer: bool = False
    ) -> None:
        if spec.address is None:
            raise RendezvousError("a group of several ranks needs an address. Pass address=")
        if spec.address.scheme == "tcp" and spec.address.port == 0:
            raise RendezvousError("the other ranks could not find port 0. Choose a port")
        self._spec, self._offer, self._options, self._newcomer = spec, offer, options, newcomer
        self._rank = spec.rank
        self._parents: list[int | None] | None = None
        self._hosts = (spec.auto or spec.rank == 0) if spec.hosts is None else spec.hosts
        self._locator = Locator(spec.address, options.keys)
        self._client = RendezvousClient(spec.name, self._locator, hosting=spec.auto)
        self._attempts = self._client.attempts(self._hosts, on_move=self._end)
        self._claimed_on: ClientConnection | None = None
        self._listener: Listener | None = None  # Open while a claim that names it is out.
        self._refusals: list[tuple[float, str]] = []  # In a row: when, and why.
        self._missing: list[int] = []
        self._was_answered = False  # Whether the last claim ended with a word from the rendezvous.
        self._full: tuple[float, int] | None = None  # Since when, and with how many ranks.

    async def join(self) -> ControlChannel:
        spec = self._spec
        try:
            roster = await self._get_roster()
            await self._attempts.aclose()
            check_reachable(roster)
            connections = Connections(self._options, self._listener)
            channel = ControlChannel(spec.name, self._rank, roster, connections, self._client)
            channel.admitted_to = self._parents
        except (Exception, asyncio.CancelledError):
            await to_the_end(self._abandon())
            raise
        return await channel.once_connected(spec.deadline)

    async def _get_roster(self) -> msg.Roster:
        limit = self._spec.join_timeout
        least = min(limit, ANSWER_SECONDS)  # Earlier steps may have been slow.
        with suppress(TimeoutError):
            async with until(max(self._spec.deadline, time.monotonic() + least)):
                return await self._keep_claiming()
        if roster := await self._withdraw(timed_out=True):
            return roster
        if self._full:
            raise self._no_place()
        if self._refusals:
            raise RendezvousError(self._refusals[-1][1])
        why = await self._obstacle()
        raise RendezvousError(f"timed out after {limit:g} s: {why}, or raise join_timeout")

    async def _keep_claiming(self) -> msg.Roster:
        location, heard = None, 0.0  # When a rendezvous was last known to be there.
        patience = for_callers(_OCCUPANT_PATIENCE, self._spec.world_size)
        if self._spec.auto:  # Its host may be one of many processes that are just starting.
            patience = max(patience, HEARTBEAT_TIMEOUT)
        while True:
            connection = await anext(self._attempts)
            if location is not connection.location:
                location, heard = connection.location, time.monotonic()
                self._missing, self._refusals = [], []
            if self._spec.auto:  # Rank 0 keeps it open, and may need to know first of a cut.
                connection.heartbeat_timeout = min(
                    connection.heartbeat_timeout, self._spec.heartbeat_timeout
                )
            displaced = (
                self._hosts and self._client.server is None and not connection.location.elsewhere
            )
            if await (connection.connect(patience) if displaced else connection.connect()):
                self._refusals.clear()
                if roster := await self._claim(connection):
                    return roster
                connection.hang_up()
                # If the group formed and only our roster was lost, this tells its other ranks.
                await self._stop_listening()
                await self._check_full()
            await self._check_refusal(connection.refusal)
            if connection.answered or connection.refusal:
                heard = time.monotonic()
            elif displaced and time.monotonic() - heard >= patience:
                raise RendezvousError(
                    "the address is in use by another program, which does not answer as a "
                    "rendezvous. Stop that program, or choose another port or path"
                )
            elif self._newcomer and time.monotonic() - heard >= _HOSTING_DELAY:
                self._host_for_the_group(connection.location)

    def _host_for_the_group(self, location: Location) -> None:
        """If the address is of a dead rank's host, only its replacement may be able to listen."""
        if location.address.scheme == "tcp" and not network.is_loopback(location.address.host):
            self._client.host(location)

    async def _claim(self, connection: ClientConnection) -> msg.Roster | None:
        """Claim the rank and wait. ``None`` means that the rendezvous is not there any more."""
        # Ranks that take the rendezvous's secret for their own keep the roster short.
        spec, self._options = self._spec, replace(self._options, keys=connection.keys)
        ip = connection.location.local_ip
        self._listener = Listener(network.listen_tcp(ip), self._options)
        port, secret = (
            self._listener.address.port,
            connection.keys.secret if connection.keys else b"",
        )
        label, labelled = labels.encode(spec.label), spec.label is not None
        member = msg.Member(ip.encode(), port, network.host_identity(), self._offer, secret, label)
        rank = None if spec.auto else spec.rank
        claim: msg.Message = msg.Claim(spec.name, rank, spec.world_size, member, spec.job, labelled)
        if self._newcomer:
            claim = msg.Apply(spec.name, member, time.monotonic() - spec.began, labelled)
        if (size := len(msg.encode(claim))) > MAX_RENDEZVOUS_MESSAGE_BYTES:
            raise RendezvousError(
                f"its claim takes {size} bytes, and a message to the rendezvous may take "
                f"at most {MAX_RENDEZVOUS_MESSAGE_BYTES}"
            )
        connection.send(claim)
        self._claimed_on = connection
        return await self._answer(connection)

    async def _answer(self, connection: ClientConnection) -> msg.Roster | None:
        while isinstance(message := await connection.receive(), msg.Waiting):
            self._missing, self._full = message.missing, None
        self._claimed_on, self._was_answered = None, message is not None
        match message:
            case msg.Refused(reason) if reason == RANK_TAKEN.format(self._spec.rank):
                raise RankTakenError(reason)
            case msg.Refused(reason):
                raise RendezvousError(reason)
            case msg.Released(missing):
                self._missing = missing
            case msg.Full(size):
                self._full = self._full[0] if self._full else time.monotonic(), size
            case msg.Admission() if self._newcomer or self._spec.auto:
                self._rank, self._parents = message.rank, message.parents
                return message.roster
            case msg.Roster() if not self._newcomer and len(message.ports) == self._spec.world_size:
                if self._spec.auto:
                    self._take_place(message, connection)
                return message
        return None

    def _take_place(self, roster: msg.Roster, connection: ClientConnection) -> None:
        assert self._listener is not None
        own = self._listener.address.port, network.host_identity()
        self._rank = list(zip(roster.ports, roster.hosts.unpack(), strict=True)).index(own)
        if self._rank == 0:
            # For so long, the rendezvous knows that the group runs.
            self._client.keep_open(connection)

    async def _check_full(self) -> None:
        if self._full:
            # A host outlasts the others that found no place, or they could form a second group.
            patience = _FULL_PATIENCE * (1 if self._client.server is None else 2)
            if time.monotonic() - self._full[0] >= patience:
                raise self._no_place()
            await asyncio.sleep(_FULL_PATIENCE / 10)

    def _no_place(self) -> RendezvousError:
        assert self._full is not None
        return RankTakenError(
            f'there are more processes with rank="auto" than places: world_size is '
            f"{self._spec.world_size}, and the group already runs with {self._full[1]} live ranks. "
            "Start fewer processes, raise world_size on all, or use join_running() and grow()"
        )

    async def _check_refusal(self, why: str | None) -> None:
        """Raise if connections keep failing because the two sides differ in token or user."""
        if why is None:
            self._refusals.clear()
            return
        self._refusals.append((time.monotonic(), why))
        lasting = time.monotonic() - self._refusals[0][0] >= _REFUSAL_PATIENCE
        if len(self._refusals) >= _MIN_REFUSALS and lasting and not self._spec.outlasts_refusals:
            raise RendezvousError(why)
        await asyncio.sleep(_REFUSAL_PATIENCE / 5)

    def _end(self, connection: ClientConnection, timed_out: bool = False) -> None:
        """Hang up. A claim first gets a moment to be released, so that it can be made again."""
        if connection is self._claimed_on:
            connection.send(msg.Withdraw(timed_out))
            patience = ANSWER_SECONDS if timed_out else _CANCEL_TIMEOUT
            asyncio.get_running_loop().call_later(patience, connection.hang_up)
        else:
            connection.hang_up()

    async def _withdraw(self, timed_out: bool) -> msg.Roster | None:
        """End any claim. The roster may already be on its way."""
        if connection := self._claimed_on:
            self._end(connection, timed_out)
            with suppress(RendezvousError):
                return await self._answer(connection)
        return None

    async def _obstacle(self) -> str:
        if self._missing and self._spec.auto:
            return (
                f"{len(self._missing)} of {self._spec.world_size} processes did not arrive. Check "
                "that all were started, with this name, address and token, or that the ranks of a "
                "group that still runs call replace()"
            )
        if self._missing:
            return (
                f"{name_ranks(self._missing)} of {self._spec.world_size} did not arrive. Check "
                "that every rank was started, with this name, address and token"
            )
        if self._newcomer and self._listener is not None and self._was_answered:
            return "no group admitted it. Check the name, and that the group's ranks call grow()"
        problem = await self._locator.diagnose()
        silence = f"no rendezvous answers there ({problem})"
        if self._newcomer:
            return f"{silence}. Check that the group runs, with this address"
        if self._locator.location is None:
            return f"{problem}. Check the address"
        if self._locator.location.elsewhere:
            return (
                f"{silence}, and rank 0 cannot start one because the address is not its host's. "
                "Use one that is, or start `aiocoll rendezvous` there"
            )
        return (
            f"{silence}. Check that rank 0 was started with this address, and that it is not in "
            "use by another program"
        )

    async def _stop_listening(self) -> None:
        if self._listener is not None:
            await self._listener.close()
            self._listener = None

    async def _abandon(self) -> None:
        await self._withdraw(timed_out=False)
        await self._attempts.aclose()
        await self._stop_listening()
        await self._client.close()
