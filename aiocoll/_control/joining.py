"""A rank's side of the rendezvous."""

import asyncio
import contextlib
import functools
import time
from dataclasses import dataclass, field, replace

from aiocoll._control.channel import ControlChannel
from aiocoll._control.deadline import ANSWER_SECONDS, until, with_grace
from aiocoll._control.rendezvous import server
from aiocoll._control.rendezvous.calls import RendezvousCall
from aiocoll._control.rendezvous.client import RendezvousClient
from aiocoll._control.rendezvous.endpoints import Endpoint, check_reachable
from aiocoll._control.rendezvous.locator import Locator
from aiocoll._control.transport import network
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.keys import derive, from_secret, new_secret
from aiocoll._control.transport.messages import (
    Admission,
    Apply,
    Claim,
    Column,
    Message,
    Refused,
    Released,
    Roster,
    Waiting,
    Withdraw,
    encode,
)
from aiocoll._control.transport.silence import is_measurable
from aiocoll._control.transport.sockets import Listener, Options
from aiocoll._core.errors import RendezvousError, name_ranks
from aiocoll._core.limits import MAX_RENDEZVOUS_MESSAGE_BYTES

# How long rank 0 gives whatever has its address to answer as a rendezvous.
_OCCUPANT_PATIENCE = 2.0
# One refusal may come from a rendezvous that is closing, or making way for another.
_REFUSAL_PATIENCE, _MIN_REFUSALS = 0.5, 3
_CANCEL_TIMEOUT = 0.1
_MIN_RETRY, _MAX_RETRY = 0.002, 0.25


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
    began: float = field(default_factory=time.monotonic)  # When the user called.

    @property
    def deadline(self) -> float:
        return self.began + self.join_timeout


async def join_channel(spec: JoinSpec, offer: bytes) -> ControlChannel:
    """Meet the other ranks, on the reactor. However it fails, it leaves nothing open."""
    options = Options(spec.heartbeat_timeout, await derive(spec.token), metered=is_measurable())
    if spec.world_size == 1:
        own = options.keys or from_secret(new_secret())  # It listens if it grows.
        roster = Roster(
            server.new_id(),
            Column.pack([network.LOOPBACK.encode()]),
            (0,),
            Column.pack([network.host_identity()]),
            Column.pack([offer]),
            Column.pack([own.secret]),
        )
        rendezvous = None
        if spec.address is not None and (spec.address.path or spec.address.port):
            locator = Locator(spec.address, options.keys is not None)
            rendezvous = RendezvousClient(spec.name, locator, options.keys, hosting=True)
        return ControlChannel(spec.name, 0, roster, replace(options, keys=own), None, rendezvous)
    where = "" if spec.address is None else f" at {spec.address}"
    try:
        return await _Joiner(spec, offer, options).join()
    except (OSError, RendezvousError) as error:
        message = f"rank {spec.rank} could not join group {spec.name!r}{where}: {error}"
        raise RendezvousError(message) from None


async def join_running_channel(
    spec: JoinSpec, offer: bytes
) -> tuple[ControlChannel, list[int | None]]:
    """Wait to be admitted, whatever rank and size ``spec`` has.

    Also return each rank's place in the group that grew.
    """
    options = Options(spec.heartbeat_timeout, await derive(spec.token), metered=is_measurable())
    applicant = _Applicant(replace(spec, hosts=False), offer, options)
    try:
        channel = await applicant.join()
    except (OSError, RendezvousError) as error:
        message = f"could not join the running group {spec.name!r} at {spec.address}: {error}"
        raise RendezvousError(message) from None
    return channel, [*applicant.parents, *[None] * (channel.size - len(applicant.parents))]


class _Joiner:
    """Claims one rank at the rendezvous, hosts it if need be, and connects to the group."""

    def __init__(self, spec: JoinSpec, offer: bytes, options: Options) -> None:
        self._spec = spec
        self._rank = spec.rank
        if spec.address is None:
            raise RendezvousError("a group of several ranks needs an address. Pass address=")
        self._locator = Locator(spec.address, options.keys is not None)
        self._offer = offer
        self._options = options
        self._keys = options.keys
        self._refusals: list[tuple[float, str]] = []  # In a row: when, and why.
        self._elsewhere = False
        self._server: server.RendezvousServer | None = None
        self._call: RendezvousCall | None = None
        self._listener: Listener | None = None  # Open while a claim that names it is out.
        self._missing: list[int] = []
        self._heard = time.monotonic()  # When a rendezvous was last known to be there.

    async def join(self) -> ControlChannel:
        try:
            roster = await self._get_roster()
            self._hang_up()
            check_reachable(roster)
            spec = self._spec
            rendezvous = RendezvousClient(spec.name, self._locator, self._keys, self._server)
            channel = ControlChannel(
                spec.name, self._rank, roster, self._options, self._listener, rendezvous
            )
        except (Exception, asyncio.CancelledError):
            await _to_the_end(asyncio.ensure_future(self._abandon()))
            raise
        try:
            async with until(with_grace(spec.deadline)):
                await channel.connected()
        except (TimeoutError, asyncio.CancelledError) as error:
            late = channel.awaited()
            await _to_the_end(asyncio.ensure_future(channel.close(clean=False)))
            if isinstance(error, TimeoutError):
                raise await self._timed_out(late) from None
            raise
        return channel

    async def _get_roster(self) -> Roster:
        address = self._locator.address
        if address.scheme == "tcp" and address.port == 0:
            raise RendezvousError("the other ranks could not find port 0. Choose a port")
        least = min(self._spec.join_timeout, ANSWER_SECONDS)  # Earlier steps may have been slow.
        with contextlib.suppress(TimeoutError):
            async with until(max(self._spec.deadline, time.monotonic() + least)):
                return await self._follow_address()
        answer = await self._withdraw(timed_out=True)
        if isinstance(answer, Roster):
            return answer
        raise await self._timed_out(answer.missing if answer else self._missing)

    async def _follow_address(self) -> Roster:
        """Claim the rank, and start again whenever the address leads somewhere new."""
        while True:
            if (endpoint := await self._locator.current()) is None:
                continue
            self._heard, self._missing = time.monotonic(), []
            self._refusals.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as stay:
                    with self._locator.watching(endpoint, functools.partial(stay.reschedule, 0)):
                        return await self._keep_claiming(endpoint)
            if isinstance(answer := await self._withdraw(timed_out=False), Roster):
                return answer
            await self._abandon()

    async def _keep_claiming(self, endpoint: Endpoint) -> Roster:
        hosts = self._spec.rank == 0 if self._spec.hosts is None else self._spec.hosts
        while True:
            if hosts and self._server is None:
                self._server = server.host(endpoint, self._keys)
                self._elsewhere = endpoint.elsewhere
            displaced = hosts and self._server is None and not self._elsewhere
            if (address := endpoint.find()) is not None:
                patience = _OCCUPANT_PATIENCE if displaced else server.HEARTBEAT_TIMEOUT
                self._call = RendezvousCall(address, patience, self._keys)
                if roster := await self._claim(self._call, endpoint.local_ip):
                    return roster
                self._hang_up()
                # If the group formed and only our roster was lost, this tells its other ranks.
                await self._stop_listening()
            waited = time.monotonic() - self._heard
            if displaced and waited >= _OCCUPANT_PATIENCE:
                raise RendezvousError(
                    "the address is in use by another program, which does not answer as a "
                    "rendezvous. Stop that program, or choose another port or path"
                )
            # Waiting costs less and less, and never adds more than a small share to the wait.
            await asyncio.sleep(min(max(waited / 25, _MIN_RETRY), _MAX_RETRY))

    async def _claim(self, call: RendezvousCall, ip: str) -> Roster | None:
        """Claim the rank and wait. ``None`` means that no rendezvous is there, or not any more."""
        if not await call.connect():
            await self._check_refusal(call)
            return None
        self._refusals.clear()
        # Ranks that take the rendezvous's secret for their own keep the roster short.
        self._options = replace(self._options, keys=call.keys)
        listener = self._listener = Listener(network.listen_tcp(ip), self._options)
        secret = b"" if call.keys is None else call.keys.secret
        frame = encode(self._request(ip.encode(), listener.address.port, secret))
        if len(frame) > MAX_RENDEZVOUS_MESSAGE_BYTES:
            raise RendezvousError(
                f"its claim takes {len(frame)} bytes, and a message to the rendezvous may take "
                f"at most {MAX_RENDEZVOUS_MESSAGE_BYTES}"
            )
        call.send(frame)
        answered = False
        while isinstance(message := await call.receive(), Waiting):
            self._missing, answered = message.missing, True
        if answered:
            self._heard = time.monotonic()
        if isinstance(message, Refused):
            self._hang_up()
            raise RendezvousError(message.reason)
        return self._accept(message)

    def _request(self, ip: bytes, port: int, secret: bytes) -> Message:
        spec, host = self._spec, network.host_identity()
        return Claim(
            spec.name, spec.rank, spec.world_size, ip, port, host, self._offer, secret, spec.job
        )

    def _accept(self, message: Message | None) -> Roster | None:
        if isinstance(message, Roster) and len(message.ports) == self._spec.world_size:
            return message
        return None

    async def _check_refusal(self, call: RendezvousCall) -> None:
        """Raise if calls keep failing because the two sides differ in token or user."""
        why = await call.refusal()
        if why is None:
            self._refusals.clear()
            return
        self._heard = now = time.monotonic()
        self._refusals.append((now, why))
        lasting = now - self._refusals[0][0] >= _REFUSAL_PATIENCE
        if len(self._refusals) >= _MIN_REFUSALS and lasting and not self._spec.outlasts_refusals:
            raise RendezvousError(why)
        await asyncio.sleep(_REFUSAL_PATIENCE / 5)

    async def _withdraw(self, timed_out: bool) -> Released | Roster | None:
        """Wait briefly for the claim to be released, so that the rank can join again at once."""
        if self._call is None or self._listener is None:
            return None
        self._call.send(encode(Withdraw(timed_out)))
        message: Message | None = None
        with contextlib.suppress(TimeoutError, RendezvousError):
            async with asyncio.timeout(ANSWER_SECONDS if timed_out else _CANCEL_TIMEOUT):
                while isinstance(message := await self._call.receive(), Waiting):
                    self._missing = message.missing
        self._hang_up()
        return message if isinstance(message, Released) else self._accept(message)

    async def _timed_out(self, missing: list[int]) -> RendezvousError:
        if self._refusals:
            return RendezvousError(self._refusals[-1][1])
        if missing:
            why = (
                f"{name_ranks(missing)} of {self._spec.world_size} did not arrive. Check that "
                "every rank was started, with this name, address and token"
            )
        elif self._locator.endpoint is None:
            why = f"{await self._locator.diagnose()}. Check the address"
        elif self._elsewhere:
            why = (
                f"no rendezvous answers there ({await self._locator.diagnose()}), and rank 0 "
                "cannot start one because the address is not its host's. Use one that is, or "
                "start `aiocoll rendezvous` there"
            )
        else:
            why = (
                f"no rendezvous answers there ({await self._locator.diagnose()}). Check that "
                "rank 0 was started with this address, and that it is not in use by another program"
            )
        limit = self._spec.join_timeout
        return RendezvousError(f"timed out after {limit:g} s: {why}, or raise join_timeout")

    def _hang_up(self) -> None:
        if self._call is not None:
            self._call.hang_up()
            self._call = None

    async def _stop_listening(self) -> None:
        if self._listener is not None:
            await self._listener.close()
            self._listener = None

    async def _abandon(self) -> None:
        await self._withdraw(timed_out=False)
        self._hang_up()
        await self._stop_listening()
        if self._server is not None:
            hosted, self._server = self._server, None
            await hosted.release()


class _Applicant(_Joiner):
    """A joiner that has no rank until a running group gives it one."""

    parents: list[int]

    def _request(self, ip: bytes, port: int, secret: bytes) -> Message:
        host, waited = network.host_identity(), time.monotonic() - self._spec.began
        return Apply(self._spec.name, ip, port, host, self._offer, waited, secret)

    def _accept(self, message: Message | None) -> Roster | None:
        if not isinstance(message, Admission):
            return None
        self._rank, self.parents = message.rank, message.parents
        return message.roster

    async def _timed_out(self, missing: list[int]) -> RendezvousError:
        if self._refusals:
            return await super()._timed_out(missing)
        if missing:
            why = f"it was admitted, but {name_ranks(missing)} did not answer. Look there"
        elif self._listener is not None:
            why = "no group admitted it. Check the name, and that the group's ranks call grow()"
        else:
            why = (
                f"no rendezvous answers there ({await self._locator.diagnose()}). Check that the "
                "group runs, with this address"
            )
        limit = self._spec.join_timeout
        return RendezvousError(f"timed out after {limit:g} s: {why}, or raise join_timeout")


async def _to_the_end(cleanup: asyncio.Future[None]) -> None:
    """Wait out a clean-up that takes bounded time, even when cancelled again."""
    while not cleanup.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.shield(cleanup)
