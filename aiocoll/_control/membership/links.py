"""Carries a membership state machine's messages over links."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from aiocoll._control.membership.state import Membership
from aiocoll._control.subgroups import Subgroups
from aiocoll._control.transport import messages as msg
from aiocoll._control.transport.connections import Caller, Connections, Link
from aiocoll._control.transport.keys import for_callee
from aiocoll._control.transport.sockets import Dialer, Options
from aiocoll._core import reactor

_log = logging.getLogger("aiocoll")

# Added to the time that it takes to give up on a frozen hub.
_REDIAL_PATIENCE = 0.25
# Each keeps a port and a few descriptors. One shrink may leave two groups dormant.
_MAX_DORMANT = 4


class Links:
    """One rank's links. ``emit`` is for ``state``, and ``on_input`` follows each input to it."""

    def __init__(
        self,
        rank: int,
        roster: msg.Roster,
        origin: msg.Origin | None,
        connections: Connections,
        emit: Callable[..., None],
        on_input: Callable[[], None],
        report: Callable[[], msg.Report],
        asked: Callable[[bytes], bool],
    ) -> None:
        self._roster = roster
        self._identity = roster.id, origin
        self._connections = connections
        self._on_input = on_input
        self._report = report
        self._asked = asked
        self._dormant = False
        self._dialled: dict[int, Link] = {}
        self._ranks: dict[Caller, int] = {}
        self._callers: dict[int, Caller] = {}
        self.subgroups = Subgroups(roster.id, connections.review)
        self.state = Membership(rank, len(roster.ports), self, emit)
        connections.add(roster.id, self)

    def dial(self, rank: int, briefly: bool) -> None:
        address, options = self._roster.address(rank), self._options_for(rank)
        timeout = options.heartbeat_timeout
        # Two clocks time the same interval, so leave a margin.
        silent_at = time.monotonic() + 0.9 * timeout
        on_down = self._redial_failed if briefly else self._callee_down
        ends = partial(self._from_callee, rank), partial(on_down, rank, silent_at)
        # A rank that has stood still must not take a peer that is slow to answer for the cause.
        brief = briefly and not self._connections.stood_still()
        patience = min(timeout, _REDIAL_PATIENCE) if brief else timeout
        try:
            link = self._connections.dial(address, options, patience, self._identity, *ends)
        except OSError as error:
            _log.error("cannot open a connection to rank %d: %s", rank, error)
            reactor.loop().call_soon(self._callee_down, rank, math.inf, False, False)
        else:
            self._dialled[rank] = link

    def hang_up(self, rank: int) -> None:
        if link := self._dialled.pop(rank, None):
            link.close()

    def tell(self, rank: int, message: msg.Message) -> None:
        if link := self._dialled.get(rank):
            link.send(msg.encode(message))

    def answer(self, ranks: Iterable[int], message: msg.Message) -> None:
        frame = msg.encode(message)
        for rank in ranks:
            if caller := self._callers.get(rank):
                self._connections.answer(caller, frame)

    async def ask(self, rank: int, data: bytes, patience: float) -> bool:
        """Put a question to any rank. No answer counts as no."""
        frames: asyncio.Queue[bytes] = asyncio.Queue()
        address, options = self._roster.address(rank), self._options_for(rank)
        ends = frames.put_nowait, partial(frames.put_nowait, b"")
        with (
            contextlib.suppress(OSError),  # TimeoutError is one.
            contextlib.closing(Dialer(address, options, patience, *ends)) as dialer,
        ):
            dialer.send(msg.encode(msg.Question(self._roster.id, rank, data)))
            return msg.decode(await asyncio.wait_for(frames.get(), patience)) == msg.Answer(True)
        return False

    def hub_silence(self) -> float:
        link = self._dialled.get(self.state.hub)
        return link.silence() if link and self.state.connected else 0.0

    def go_dormant(self) -> None:
        """Act as if closed, but tell the ranks that were given up so, should they wake and call."""
        self._dormant = True
        for rank in list(self._dialled):
            self.hang_up(rank)
        self.answer(self._callers.keys() - self.state.gone.keys(), msg.Stranger())
        self._ranks.clear()
        self._callers.clear()
        self._connections.review()

    async def close(self) -> None:
        for rank in list(self._dialled):
            self.hang_up(rank)
        await self._connections.remove(self._roster.id)

    # What the connections ask.

    def from_caller(self, caller: Caller, frame: bytes) -> None:
        self._check_clock()
        if (message := msg.decode(frame)) is None:
            return
        if reply := self._screen(caller, message):
            self._connections.answer(caller, msg.encode(reply))
        elif (rank := self._ranks.get(caller)) is not None:
            self.state.from_caller(rank, message)
            self._on_input()

    def caller_down(self, caller: Caller) -> None:
        if (rank := self._ranks.pop(caller, None)) is not None:
            del self._callers[rank]
            self._check_clock()
            self.state.caller_down(rank)
            self._on_input()

    def reply(self, question: msg.Query | msg.Question) -> msg.Message:
        if self._dormant or question.callee != self.state.rank:
            return msg.Stranger()
        if isinstance(question, msg.Query):
            return self._report()
        return msg.Answer(self._asked(question.data))

    def expects(self, origin: msg.Origin) -> bool:
        return not self._dormant and self.subgroups.expects(origin)

    def connecting(self) -> int:
        return 0 if self.state.connected else len(self._roster.ports)

    def _options_for(self, rank: int) -> Options:
        options = self._connections.options
        return replace(options, keys=for_callee(options.keys, self._roster.secrets.of(rank)))

    def _check_clock(self) -> None:
        self.state.was_paused = self._connections.was_paused()

    def _from_callee(self, rank: int, frame: bytes) -> None:
        self._check_clock()
        self.state.from_callee(rank, msg.decode(frame) or msg.Stranger())
        self._on_input()

    def _redial_failed(self, rank: int, silent_at: float, silent: bool) -> None:
        """The rank's link has just ended. With no cut or pause to explain that, it has died."""
        connections, state = self._connections, self.state
        if (state.shares_host(rank) or connections.hears_all()) and not connections.was_paused():
            state.died.add(rank)
        else:
            state.died.discard(rank)
        self._callee_down(rank, silent_at, silent)

    def _callee_down(self, rank: int, silent_at: float, silent: bool, tried: bool = True) -> None:
        self._check_clock()
        silent = (silent or time.monotonic() >= silent_at) and not self._connections.stood_still()
        self.state.callee_down(rank, silent, tried)
        self._on_input()

    def _screen(self, caller: Caller, message: msg.Message) -> msg.Message | None:
        """Learn which rank a caller is. Return the reply to one that ``state`` is not to hear."""
        if self._dormant:
            given_up = isinstance(message, msg.Hello) and message.caller in self.state.gone
            return msg.Evicted() if given_up else msg.Stranger()
        if isinstance(message, msg.Hello) and caller not in self._ranks:
            rank = message.caller
            if message.callee != self.state.rank or rank >= len(self._roster.ports):
                return msg.Stranger()
            if rank in self._callers:
                del self._ranks[self._callers[rank]]
            self._ranks[caller], self._callers[rank] = rank, caller
        return None


class Lineage:
    """The links of a group and of those that replace it.

    The last few to have lost ranks listen until all close.
    """

    def __init__(self) -> None:
        self.open = 0
        self._dormant: deque[Links] = deque()

    async def leave(self, links: Links, lost_a_member: bool) -> None:
        self.open -= 1
        unwanted = [links]
        if self.open and lost_a_member:
            links.go_dormant()
            self._dormant.append(unwanted.pop())
        while len(self._dormant) > (_MAX_DORMANT if self.open else 0):
            unwanted.append(self._dormant.popleft())
        await asyncio.gather(*(each.close() for each in unwanted))
