"""Carries a membership state machine's messages over sockets."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from aiocoll._control.deadline import for_callers
from aiocoll._control.membership.state import Membership
from aiocoll._control.transport import messages as msg
from aiocoll._control.transport.keys import for_callee
from aiocoll._control.transport.sockets import Dialer, Listener, Options
from aiocoll._core import reactor

_log = logging.getLogger("aiocoll")

# Added to the time that it takes to give up on a frozen hub.
_REDIAL_PATIENCE = 0.25
# In heartbeat timeouts: the time between heartbeats, by which a silence may precede a freeze.
_INTERVAL = 0.2
_SHORTEST_STEP = 0.005
# Each keeps a port and a few descriptors. One shrink may retire two groups.
_MAX_RETIRED = 4


class Links:
    """One rank's sockets. ``emit`` is for ``state``, and ``on_input`` follows each input to it."""

    def __init__(
        self,
        rank: int,
        roster: msg.Roster,
        options: Options,
        listener: Listener | None,
        emit: Callable[..., None],
        on_input: Callable[[], None],
        report: Callable[[], msg.Report],
        asked: Callable[[bytes], bool],
    ) -> None:
        self._roster = roster
        self._options = options
        self._listener = listener
        self._on_input = on_input
        self._report = report
        self._asked = asked
        self._retired = False
        self._dialers: dict[int, Dialer] = {}
        self._ranks: dict[bytes, int] = {}
        self._peers: dict[int, bytes] = {}
        self.state = Membership(roster.id, rank, len(roster.ports), self, emit)
        self._awake_at, self._paused_lately_until = time.monotonic(), 0.0
        self._found_silent_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        if listener is not None:
            if options.heartbeat_timeout != math.inf:
                self._tick(0.0)
            listener.start(self._from_caller, self._caller_down)

    def dial(self, rank: int, briefly: bool) -> None:
        address, options = self._roster.address(rank), self._options_for(rank)
        timeout = options.heartbeat_timeout
        # Two clocks time the same interval, so leave a margin.
        silent_at = time.monotonic() + 0.9 * timeout
        on_frame = partial(self._from_callee, rank)
        on_down = partial(self._callee_down, rank, silent_at)
        # A rank that has stood still must not take a peer that is slow to answer for the cause.
        brief = briefly and not self._stood_still()
        patience = min(timeout, _REDIAL_PATIENCE) if brief else timeout
        try:
            self._dialers[rank] = Dialer(address, options, patience, on_frame, on_down)
        except OSError as error:
            _log.error("cannot open a connection to rank %d: %s", rank, error)
            reactor.loop().call_soon(self._callee_down, rank, math.inf, False)

    def hang_up(self, rank: int) -> None:
        if dialer := self._dialers.pop(rank, None):
            dialer.close()

    def tell(self, rank: int, message: msg.Message) -> None:
        if dialer := self._dialers.get(rank):
            dialer.send(msg.encode(message))

    def answer(self, ranks: Iterable[int], message: msg.Message) -> None:
        frame = msg.encode(message)
        for rank in ranks:
            if self._listener is not None and (peer := self._peers.get(rank)):
                self._listener.send(peer, frame)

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
        dialer = self._dialers.get(self.state.hub)
        return dialer.silence.by_the_clock() if dialer and self.state.connected else 0.0

    def drain(self) -> None:
        """Handle now whatever has arrived."""
        for channel in self._channels():
            channel.drain()

    def retire(self) -> None:
        """Act as if closed, but tell the ranks that were given up so, should they wake and call."""
        self._retired = True
        for rank in list(self._dialers):
            self.hang_up(rank)
        self.answer(self._peers.keys() - self.state.gone.keys(), msg.Stranger())
        self._ranks.clear()
        self._peers.clear()

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for rank in list(self._dialers):
            self.hang_up(rank)
        if self._listener is not None:
            await self._listener.close()

    def _options_for(self, rank: int) -> Options:
        keys = for_callee(self._options.keys, self._roster.secrets.of(rank))
        return replace(self._options, keys=keys)

    def _channels(self) -> list[Listener | Dialer]:
        return [each for each in (self._listener, *self._dialers.values()) if each is not None]

    def _tick(self, step: float) -> None:
        """Only the ``step`` that was asked for counts, however late this call comes."""
        self._check_clock()
        timeout = self._options.heartbeat_timeout
        limit, longest = (1 + _INTERVAL) * timeout, 0.0
        if not self.state.connected:
            limit = for_callers(limit, len(self._roster.ports))
        for channel in self._channels():
            if channel.silence.advance(step, limit):
                self._found_silent_at = time.monotonic()
            longest = max(longest, max(channel.silence.seconds.values(), default=0.0))
        step = max(min(_INTERVAL * timeout, limit - longest), _SHORTEST_STEP)
        self._timer = reactor.loop().call_later(step, self._tick, step)

    def _stood_still(self) -> bool:
        """Whether the likely reason for a link's end is that this process did not run."""
        since = time.monotonic() - self._found_silent_at
        return self.state.was_paused and since > self._options.heartbeat_timeout

    def _check_clock(self) -> None:
        now, timeout = time.monotonic(), self._options.heartbeat_timeout
        if now - self._awake_at > 0.9 * timeout:
            self._paused_lately_until = now + timeout
        self._awake_at = now
        self.state.was_paused = now < self._paused_lately_until

    def _from_callee(self, rank: int, frame: bytes) -> None:
        self._check_clock()
        self.state.from_callee(rank, msg.decode(frame) or msg.Stranger())
        self._on_input()

    def _callee_down(self, rank: int, silent_at: float, tried: bool = True) -> None:
        self._check_clock()
        silent = time.monotonic() >= silent_at and not self._stood_still()
        self.state.callee_down(rank, silent, tried)
        self._on_input()

    def _from_caller(self, peer: bytes, frame: bytes) -> None:
        self._check_clock()
        if (message := msg.decode(frame)) is None:
            return
        if reply := self._screen(peer, message):
            assert self._listener is not None
            self._listener.send(peer, msg.encode(reply))
        elif (rank := self._ranks.get(peer)) is not None:
            self.state.from_caller(rank, message)
            self._on_input()

    def _screen(self, peer: bytes, message: msg.Message) -> msg.Message | None:
        """Learn which rank a caller is. Return the reply to one that ``state`` is not to hear."""
        own = self._roster.id, self.state.rank
        if self._retired:
            if isinstance(message, msg.Hello) and message.group_id == self._roster.id:
                return msg.Evicted() if message.caller in self.state.gone else msg.Stranger()
            return msg.Stranger()
        if isinstance(message, msg.Query):
            return self._report() if (message.group_id, message.callee) == own else msg.Stranger()
        if isinstance(message, msg.Question):
            mine = (message.group_id, message.callee) == own
            return msg.Answer(mine and self._asked(message.data))
        if isinstance(message, msg.Hello) and peer not in self._ranks:
            rank = message.caller
            if (message.group_id, message.callee) != own or rank >= len(self._roster.ports):
                return msg.Stranger()
            if rank in self._peers:
                del self._ranks[self._peers[rank]]
            self._ranks[peer], self._peers[rank] = rank, peer
        return None

    def _caller_down(self, peer: bytes) -> None:
        if (rank := self._ranks.pop(peer, None)) is not None:
            del self._peers[rank]
            self._check_clock()
            self.state.caller_down(rank)
            self._on_input()


class Lineage:
    """The links of a group and of those that replace it.

    The last few to have lost ranks listen until all close.
    """

    def __init__(self) -> None:
        self.open = 0
        self._retired: deque[Links] = deque()

    async def leave(self, links: Links, lost_a_member: bool) -> None:
        self.open -= 1
        unwanted = [links]
        if self.open and lost_a_member:
            links.retire()
            self._retired.append(unwanted.pop())
        while len(self._retired) > (_MAX_RETIRED if self.open else 0):
            unwanted.append(self._retired.popleft())
        await asyncio.gather(*(each.close() for each in unwanted))
