"""A formed group's client of the rendezvous at which it met."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator

from aiocoll._control.deadline import ANSWER_SECONDS, until, with_grace
from aiocoll._control.rendezvous import server
from aiocoll._control.rendezvous.calls import Call, RendezvousCall
from aiocoll._control.rendezvous.endpoints import Endpoint
from aiocoll._control.rendezvous.locator import Locator
from aiocoll._control.transport.keys import Keys
from aiocoll._control.transport.messages import Joiners, Recruits, Register, Roster, Watch
from aiocoll._core import reactor
from aiocoll._core.errors import RendezvousError

_log = logging.getLogger("aiocoll")

_MIN_RETRY, _MAX_RETRY = 0.01, 0.25
# Nobody waits for a group to be listed, so an idle one need not try often.
_MAX_LISTING_RETRY = 4.0
_HANDOVER_DELAY = 0.1


class RendezvousClient:
    """Keeps the group listed, finds its newcomers, and hosts the rendezvous when nobody does.

    It hosts on demand, and with ``hosting`` also unasked. It takes over the share in ``hosted``.
    """

    def __init__(
        self,
        name: str,
        locator: Locator,
        keys: Keys | None,
        hosted: server.RendezvousServer | None = None,
        hosting: bool = False,
    ) -> None:
        self._name = name
        self._locator = locator
        self._keys = keys
        self._server = hosted
        self._hosting = hosting
        self._calls: set[Call] = set()
        self._refusal: str | None = None  # Why the last call was turned down, if it was.
        # One watch serves all who wait for joiners. Its future says that none has come so far.
        self._watch: tuple[asyncio.Task[int], asyncio.Future[None]] | None = None
        self._watchers = 0
        self._listing: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    def successor(self) -> "RendezvousClient":
        """For the group that replaces this one, and must keep the rendezvous going."""
        hosted = self._server if self._closing is None else None
        if hosted is not None:
            hosted.shares += 1
        return RendezvousClient(self._name, self._locator, self._keys, hosted, hosting=True)

    def branch(self, color: object) -> "RendezvousClient":
        return RendezvousClient(f"{self._name}/{color}", self._locator, self._keys)

    def advertise(self, roster: Roster, gone: dict[int, bool]) -> None:
        """From now on, keep the group listed for ``aiocoll status``."""
        if self._listing is None and self._closing is None:
            entry = Register(self._name, roster.id, roster.ips, roster.ports, roster.secrets, gone)
            self._listing = reactor.loop().create_task(self._stay_listed(entry))

    async def local_ip(self, deadline: float) -> str:
        """Where to listen so that those who come to the rendezvous can call."""
        async with self._explained():
            async with (
                until(with_grace(deadline)),
                contextlib.aclosing(self._attempts(True, awaited=True)) as attempts,
            ):
                async for call in attempts:
                    if call is not None and self._locator.endpoint is not None:
                        return self._locator.endpoint.local_ip
            raise RendezvousError("the group was closed")

    async def count_joiners(self, deadline: float) -> int:
        if self._watch is None or self._watch[0].done():
            empty = reactor.loop().create_future()
            self._watch = reactor.loop().create_task(self._await_joiners(empty)), empty
        watch, _ = self._watch
        self._watchers += 1
        try:
            await asyncio.wait(
                self._watch, timeout=ANSWER_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            with contextlib.suppress(TimeoutError):
                async with until(deadline):
                    await asyncio.wait([watch])
            return watch.result() if watch.done() else 0
        finally:
            self._watchers -= 1
            if not self._watchers:
                self._watch[0].cancel()
                self._watch = None

    async def recruit(self, count: int, deadline: float) -> tuple[Call, Recruits]:
        """Reserve newcomers, until the caller admits them or hangs the call up."""
        waiting = None
        async with self._explained():
            with contextlib.suppress(TimeoutError):
                async with (
                    until(with_grace(deadline)),
                    contextlib.aclosing(self._attempts(True, awaited=True)) as attempts,
                ):
                    async for call in attempts:
                        waiting = None
                        answer = call and await call.ask(Watch(self._name, count))
                        while call and isinstance(answer, Joiners):
                            waiting = answer.count
                            answer = await call.receive()
                        if call and isinstance(answer, Recruits) and len(answer.joiners) == count:
                            self._calls.remove(call)
                            return call, answer
            if waiting is None:
                raise TimeoutError
            raise RendezvousError(
                f"only {waiting} of {count} newcomers came in time. Start them with "
                "join_running() and this name, address and token, or raise join_timeout"
            )

    def close(self) -> asyncio.Task[None]:
        if self._closing is None:
            self._closing = reactor.loop().create_task(self._close())
        return self._closing

    async def _close(self) -> None:
        for call in self._calls:
            call.hang_up()
        if self._listing is not None:
            self._listing.cancel()
            await asyncio.wait([self._listing])
        if self._server is not None:
            await self._server.release()

    async def _await_joiners(self, empty: asyncio.Future[None]) -> int:
        async with (
            self._explained(),
            contextlib.aclosing(self._attempts(True, awaited=True)) as attempts,
        ):
            async for call in attempts:
                answer = call and await call.ask(Watch(self._name, 0))
                while call and isinstance(answer, Joiners):
                    if answer.count:
                        return answer.count
                    if not empty.done():
                        empty.set_result(None)
                    answer = await call.receive()
        return 0

    async def _stay_listed(self, entry: Register) -> None:
        if entry.gone:
            await asyncio.sleep(_HANDOVER_DELAY)  # Most likely every rank is closing.
        try:
            async with contextlib.aclosing(
                self._attempts(self._hosting, awaited=False)
            ) as attempts:
                async for call in attempts:
                    if call and await call.ask(entry):
                        await call.receive()
        except (OSError, RendezvousError) as error:
            _log.debug("group %r is not listed at %s: %s", self._name, self._locator.address, error)

    async def _attempts(self, hosting: bool, awaited: bool) -> AsyncGenerator[Call | None]:
        """Call again and again until this is closed. An attempt that fails gives ``None``.

        Unless somebody awaits the outcome, attempts are rare, and a call that is up costs nothing.
        """
        pause, longest = _MIN_RETRY, _MAX_RETRY if awaited else _MAX_LISTING_RETRY
        while self._closing is None:
            if (endpoint := await self._locator.current()) is None:
                continue
            await self._leave_unless_at(endpoint)
            if self._closing is not None:
                return
            if hosting and self._server is None:
                self._server = server.host(endpoint, self._keys)
            if (address := endpoint.find()) is None:
                yield None
            else:
                call = RendezvousCall(address, server.HEARTBEAT_TIMEOUT, self._keys)
                self._calls.add(call)
                began = time.monotonic()
                watching = self._locator.watching(endpoint, call.hang_up)
                try:
                    with watching if awaited else contextlib.nullcontext():
                        connected = await call.connect()
                        if awaited:
                            self._refusal = await call.refusal()
                        yield call if connected else None
                finally:
                    if call in self._calls:
                        self._calls.remove(call)
                        call.hang_up()
                if time.monotonic() - began > longest:
                    pause = _MIN_RETRY
            await asyncio.sleep(pause)
            pause = min(2 * pause, longest)

    async def _leave_unless_at(self, endpoint: Endpoint) -> None:
        """Stop hosting at an IP address that the rendezvous's name no longer has."""
        if self._server is not None and self._server.endpoint.address != endpoint.address:
            hosted, self._server = self._server, None
            await hosted.release()

    @contextlib.asynccontextmanager
    async def _explained(self) -> AsyncIterator[None]:
        try:
            yield
        except (OSError, RendezvousError) as error:
            if not (why := str(error) or self._refusal):
                why = (
                    f"no rendezvous answers there ({await self._locator.diagnose()}), and this "
                    "rank cannot start one. Stop the program that has the address, or start "
                    "`aiocoll rendezvous` on the host that has it"
                )
            address = self._locator.address
            message = f"group {self._name!r} cannot admit newcomers at {address}: {why}"
            raise RendezvousError(message) from None
