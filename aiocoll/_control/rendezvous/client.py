"""One rank's client of the rendezvous, from its join for as long as its group lasts."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

from aiocoll._control.deadline import ANSWER_SECONDS, until, with_grace
from aiocoll._control.rendezvous import server
from aiocoll._control.rendezvous.client_connection import ClientConnection
from aiocoll._control.rendezvous.listing import Listing
from aiocoll._control.rendezvous.locations import Location
from aiocoll._control.rendezvous.locator import Locator
from aiocoll._control.transport.messages import (
    Joiners,
    Recruits,
    Refused,
    Register,
    Roster,
    Watch,
)
from aiocoll._core.errors import RendezvousError

_log = logging.getLogger("aiocoll")

# Between attempts: the least pause, its share of the time without an answer, and the most.
_AWAITED_PAUSE = 0.002, 0.04, 0.25
# Nobody waits for a group to be listed, so an idle one need not try often.
_LISTING_PAUSE = 0.01, 1.0, 4.0


class RendezvousClient:
    """Keeps the group listed, finds its newcomers, and hosts the rendezvous when nobody does.

    It hosts on demand, and with ``hosting`` also unasked. A subgroup is given the ``listing`` that
    all subgroups share.
    """

    def __init__(
        self, name: str, locator: Locator, hosting: bool = False, listing: Listing | None = None
    ) -> None:
        self.locator = locator
        self.server: server.RendezvousServer | None = None  # In which it has a share.
        self._name = name
        self._connections: set[ClientConnection] = set()
        self._kept: ClientConnection | None = None
        self.kept_open: asyncio.Task[None] | None = None  # It ends with that connection.
        self._refusal: str | None = None  # Why the last connection was turned down, if it was.
        # One watch serves all who wait for joiners. Its future says that none has come so far.
        self._watch: tuple[asyncio.Task[int], asyncio.Future[None]] | None = None
        self._watchers = 0
        self._has_warned = False
        self._listing = listing or Listing(partial(self.attempts, hosting, None))
        self._subgroups = listing
        self._listed: str | None = None
        self._closing: asyncio.Task[None] | None = None

    def successor(self) -> "RendezvousClient":
        """For the group that replaces this one, and must keep the rendezvous going."""
        client = RendezvousClient(self._name, self.locator, hosting=True)
        if self.server is not None and self._closing is None:
            client.server = self.server
            client.server.shares += 1
        return client

    def branch(self, name: str) -> "RendezvousClient":
        if self._subgroups is None:  # With a client of its own, since they may outlive this group.
            lasting = RendezvousClient(self._name, self.locator)
            self._subgroups = lasting._listing
        return RendezvousClient(name, self.locator, listing=self._subgroups)

    def advertise(self, roster: Roster, gone: dict[int, bool]) -> None:
        """From now on, keep the group listed for ``aiocoll status``."""
        if self._listed is None and self._closing is None:
            self._listed = roster.id
            self._listing.add(Register(self._name, roster.without_offers(), gone))

    def refresh(self) -> None:
        """If this rank keeps the group listed, tell the rendezvous that it has lost a rank."""
        if self._listed is not None and self._closing is None:
            self._listing.resend(self._listed)

    def keep_open(self, connection: ClientConnection) -> None:
        """Let one of `attempts` last until this is closed."""
        self._kept, self.kept_open = connection, asyncio.create_task(connection.ended())

    async def local_ip(self, deadline: float) -> str:
        """Where to listen so that those who come to the rendezvous can call."""
        async with self._for_newcomers() as attempts, until(with_grace(deadline)):
            async for connection in attempts:
                if await connection.connect():
                    return connection.location.local_ip
            raise RendezvousError("the group was closed")

    async def count_joiners(self, deadline: float) -> int:
        if self._watch is None or self._watch[0].done():
            empty = asyncio.get_running_loop().create_future()
            self._watch = asyncio.create_task(self._await_joiners(empty)), empty
        watch, empty = self._watch
        self._watchers += 1
        try:
            await asyncio.wait(self._watch, timeout=ANSWER_SECONDS, return_when="FIRST_COMPLETED")
            await asyncio.wait([watch], timeout=deadline - time.monotonic())
            return watch.result() if watch.done() else 0
        finally:
            self._watchers -= 1
            if not self._watchers:
                self._watch[0].cancel()
                self._watch = None

    async def recruit(
        self, wanted: Watch, deadline: float
    ) -> tuple[ClientConnection | None, Recruits]:
        """Reserve newcomers, until the caller admits them or ends the connection."""
        if wanted.at_once:
            return await self._recruit_at_once(wanted)
        waiting, count = None, wanted.count
        async with self._for_newcomers() as attempts:
            with suppress(TimeoutError):
                async with until(with_grace(deadline)):
                    async for connection in attempts:
                        waiting = None
                        answer = await connection.ask(wanted)
                        while isinstance(answer, Joiners):
                            waiting = answer.count
                            answer = await connection.receive()
                        if isinstance(answer, Refused):
                            raise RendezvousError(answer.reason)
                        if isinstance(answer, Recruits) and len(answer.joiners) == count:
                            self._connections.remove(connection)
                            return connection, answer
            if waiting is None:
                raise TimeoutError
            raise RendezvousError(
                f"only {waiting} of {count} newcomers came in time. Start them with "
                "join_running() and this name, address and token, or raise join_timeout"
            )

    def host(self, location: Location) -> None:
        """Start the rendezvous, unless another process has the address."""
        if self.server is None:
            self.server = server.host(location, self.locator.keys)

    def warn_of_silence(self, why: object) -> None:
        """For a call that admits nobody, and would otherwise not say why. Only the first time."""
        if not self._has_warned and self._closing is None:
            self._has_warned = True
            _log.warning(
                "group %r: grow(None) admits nobody while it cannot ask the rendezvous at %s: %s",
                self._name,
                self.locator.address,
                str(why or "") or "it does not answer",
            )

    async def attempts(
        self, hosting: bool, on_move: Callable[[ClientConnection], None] | None
    ) -> AsyncGenerator[ClientConnection]:
        """Give a new connection after each that has ended, until this is closed.

        ``on_move`` must end one whose address now leads elsewhere. With ``None``, nobody awaits
        the outcome: attempts are rare, and a connection that is up costs nothing.
        """
        least, share, most = _AWAITED_PAUSE if on_move else _LISTING_PAUSE
        heard, last = 0.0, None
        while self._closing is None:
            if (location := await self.locator.current()) is None:
                continue
            if location is not last:
                heard, last = time.monotonic(), location
            if self.server is not None and self.server.location.address != location.address:
                await self._stop_hosting()
            if self._closing is not None:
                return
            if hosting:
                self.host(location)
            self._connections.add(connection := ClientConnection(location, self.locator.keys))
            watcher = None
            if on_move and self.locator.is_named:
                watcher = asyncio.create_task(
                    self.locator.watch(location, partial(on_move, connection))
                )
            try:
                yield connection
            finally:
                if watcher is not None:
                    watcher.cancel()
                if connection in self._connections and connection is not self._kept:
                    self._connections.remove(connection)
                    connection.hang_up()
            self._refusal = connection.refusal
            if connection.answered:
                heard = time.monotonic()
            await asyncio.sleep(min(max(share * (time.monotonic() - heard), least), most))

    def close(self) -> asyncio.Task[None]:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
        return self._closing

    async def _close(self) -> None:
        for connection in self._connections:
            connection.hang_up()
        if self._listed is not None:
            await self._listing.remove(self._listed)
        await self._stop_hosting()

    async def _stop_hosting(self) -> None:
        hosted, self.server = self.server, None
        if hosted is not None:
            await hosted.release()

    async def _recruit_at_once(self, wanted: Watch) -> tuple[ClientConnection | None, Recruits]:
        try:
            async with (
                aclosing(self.attempts(True, ClientConnection.hang_up)) as attempts,
                asyncio.timeout(ANSWER_SECONDS),
            ):
                if connection := await anext(attempts, None):
                    if isinstance(answer := await connection.ask(wanted), Recruits):
                        self._connections.remove(connection)
                        return connection, answer
                    self.warn_of_silence(connection.refusal)
        except (OSError, RendezvousError) as error:  # TimeoutError is one.
            self.warn_of_silence(error)
        return None, Recruits([])

    async def _await_joiners(self, empty: asyncio.Future[None]) -> int:
        async with self._for_newcomers() as attempts:
            async for connection in attempts:
                answer = await connection.ask(Watch(self._name, 0))
                while isinstance(answer, Joiners):
                    if answer.count:
                        return answer.count
                    if not empty.done():
                        empty.set_result(None)
                    answer = await connection.receive()
        return 0

    @asynccontextmanager
    async def _for_newcomers(self) -> AsyncIterator[AsyncIterator[ClientConnection]]:
        """Give `attempts`, and explain a failure or a time-out."""
        try:
            async with aclosing(self.attempts(True, ClientConnection.hang_up)) as attempts:
                yield attempts
        except (OSError, RendezvousError) as error:
            if not (why := str(error) or self._refusal):
                why = (
                    f"no rendezvous answers there ({await self.locator.diagnose()}), and this "
                    "rank cannot start one. Stop the program that has the address, or start "
                    "`aiocoll rendezvous` on the host that has it"
                )
            raise RendezvousError(
                f"group {self._name!r} cannot admit newcomers at {self.locator.address}: {why}"
            ) from None
