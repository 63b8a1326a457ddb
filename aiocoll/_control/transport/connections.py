"""The control connections of a group, which its subgroups share.

A link joins two ranks of one group, and a connection carries the links of all these groups from one
process to another. A link ends when either side says so, or with its connection.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from aiocoll._control.deadline import for_callers
from aiocoll._control.transport import messages as msg
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.sockets import Dialer, Listener, Options
from aiocoll._core import reactor

# In heartbeat timeouts: the time between heartbeats, by which a silence may precede a freeze.
_INTERVAL = 0.2
_SHORTEST_STEP = 0.005

Caller = tuple[bytes, int]
"""A link that another process opened: the name of its connection, and its number in that."""


class Callee(Protocol):
    """One group's end of the links that other ranks open."""

    def from_caller(self, caller: Caller, frame: bytes) -> None: ...

    def caller_down(self, caller: Caller) -> None: ...

    def reply(self, question: msg.Query | msg.Question) -> msg.Message: ...

    def expects(self, origin: msg.Origin) -> bool:
        """Whether this rank may yet make that subgroup of this group."""

    def connecting(self) -> int:
        """The group's size while its links are not all up. Otherwise zero."""


class Link:
    """A link that this rank opened. ``on_down`` is told whether silence ended it."""

    def __init__(
        self,
        number: int,
        group: msg.Identity,
        patience: float,
        connect: Callable[[], "_Connection"],
        on_frame: Callable[[bytes], None],
        on_down: Callable[[bool], None],
    ) -> None:
        self.patience, self.on_frame = patience, on_frame
        self._number, self._group, self._connect, self._on_down = number, group, connect, on_down
        self._first: msg.Identity | None
        self._open()
        # An older connection may have ended unnoticed, as in a freeze. Only a new one can tell why.
        self.unanswered: list[bytes] | None = [] if len(self._connection.links) > 1 else None

    def send(self, frame: bytes) -> None:
        if self.unanswered is not None:
            self.unanswered.append(frame)
        first, self._first = self._first, None
        self._connection.dialer.send(msg.encode(msg.Carried(self._number, frame, first)))

    def close(self) -> None:
        if self._connection.remove(self._number) and self._connection.links:
            self.send(b"")

    def silence(self) -> float:
        return self._connection.dialer.silence.by_the_clock()

    def end(self, silent: bool, may_retry: bool) -> None:
        again, self.unanswered = self.unanswered, None
        if again is None or silent or not may_retry:
            return self._on_down(silent)
        try:
            self._open()
        except OSError:
            return self._on_down(False)
        for frame in again:
            self.send(frame)

    def _open(self) -> None:
        self._connection = self._connect()
        self._connection.links[self._number] = self
        self._first = self._group


class _Connection:
    """A connection that this rank dialled. It lasts as long as it has a link."""

    def __init__(
        self, address: Address, options: Options, patience: float, forget: Callable[[], object]
    ) -> None:
        self.links: dict[int, Link] = {}
        self.silent = self._was_up = False
        self._patience = patience
        self._forget: Callable[[], object] | None = forget
        self.dialer = Dialer(address, options, patience, self._on_frame, self._on_down, self._on_up)

    def remove(self, number: int) -> Link | None:
        link = self.links.pop(number, None)
        if not self.links:
            self._close()
        return link

    def _close(self) -> None:
        self.dialer.close()
        if (forget := self._forget) is not None:
            self._forget = None
            forget()

    def _on_frame(self, frame: bytes) -> None:
        if not isinstance(message := msg.decode(frame), msg.Carried):
            return self._on_down()  # The port has gone to another program.
        if (link := self.links.get(message.link)) is None:
            return
        if message.frame:
            link.unanswered = None
            link.on_frame(message.frame)
        else:
            self.remove(message.link)
            link.end(silent=False, may_retry=False)

    def _on_up(self) -> None:
        self._was_up = True

    def _on_down(self) -> None:
        self._close()
        while self.links:
            link = self.links.pop(next(iter(self.links)))
            link.end(self.silent, may_retry=self._was_up or link.patience > self._patience)


class Connections:
    """One rank's listener and connections, until the last group that uses them has left."""

    def __init__(self, options: Options, listener: Listener | None) -> None:
        self.options = self._first_options = options
        self.listener = listener
        self._groups: dict[str, Callee] = {}
        self._timeouts: dict[str, float] = {}  # The heartbeat timeout of each subgroup.
        self._numbers = itertools.count()
        self._dialled: dict[Address, _Connection] = {}
        self._callers: dict[bytes, dict[int, str]] = {}  # Each link's group.
        # What has come for subgroups that this rank is yet to make.
        self._early: dict[str, tuple[msg.Origin, dict[Caller, list[bytes]]]] = {}
        self._awake_at, self._paused_lately_until = time.monotonic(), 0.0
        self._found_silent_at = self._in_doubt_until = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    def add(self, group_id: str, callee: Callee) -> None:
        self._groups[group_id] = callee
        if group_id in self._early:
            reactor.loop().call_soon(self._catch_up, group_id)
        if self.listener is not None and not self.listener.started:
            self._tick(0.0)
            self.listener.start(self._on_frame, self._on_down)

    async def remove(self, group_id: str) -> None:
        del self._groups[group_id]
        self._timeouts.pop(group_id, None)
        if self._groups:
            self._use_longest_timeout()
            self._end_links(group_id)
            return self.review()
        if self._timer is not None:
            self._timer.cancel()
        if self.listener is not None:
            await self.listener.close()

    def allow_silence(self, group_id: str, seconds: float) -> None:
        """Until this subgroup is removed, give all groups here at least its heartbeat timeout."""
        self._timeouts[group_id] = seconds
        self._use_longest_timeout()

    def options_of(self, group_id: str) -> Options:
        """What a group would have if it were alone."""
        first = self._first_options
        return replace(
            first, heartbeat_timeout=self._timeouts.get(group_id, first.heartbeat_timeout)
        )

    def review(self) -> None:
        """End the links of subgroups that are not expected any more, and were not made."""
        for group_id, (origin, _) in list(self._early.items()):
            if group_id not in self._groups and not self._is_expected(origin):
                del self._early[group_id]
                self._end_links(group_id)

    def dial(
        self,
        address: Address,
        options: Options,
        patience: float,
        group: msg.Identity,
        on_frame: Callable[[bytes], None],
        on_down: Callable[[bool], None],
    ) -> Link:
        """``patience`` bounds the time to get through, if a connection has to be made."""

        def connect() -> _Connection:
            if address not in self._dialled:
                forget = partial(self._dialled.pop, address)
                self._dialled[address] = _Connection(address, options, patience, forget)
            return self._dialled[address]

        return Link(next(self._numbers), group, patience, connect, on_frame, on_down)

    def answer(self, caller: Caller, frame: bytes) -> None:
        assert self.listener is not None
        self.listener.send(caller[0], msg.encode(msg.Carried(caller[1], frame)))

    def drain(self) -> None:
        """Handle now whatever has arrived."""
        for sock in self._sockets():
            sock.drain()

    def was_paused(self) -> bool:
        """Whether this process has just stood still for a heartbeat timeout."""
        now, timeout = time.monotonic(), self.options.heartbeat_timeout
        if now - self._awake_at > 0.9 * timeout:
            self._paused_lately_until = now + timeout
        self._awake_at = now
        return now < self._paused_lately_until

    def stood_still(self) -> bool:
        """Whether the likely reason for a link's end is that this process did not run."""
        since = time.monotonic() - self._found_silent_at
        return self.was_paused() and since > self.options.heartbeat_timeout

    def hears_all(self) -> bool:
        """Whether no peer has lately come near to giving this rank up for its silence."""
        return self.options.metered and time.monotonic() >= self._in_doubt_until

    def _sockets(self) -> list[Listener | Dialer]:
        dialers = [each.dialer for each in self._dialled.values()]
        return [each for each in (self.listener, *dialers) if each is not None]

    def _use_longest_timeout(self) -> None:
        # Never below the first, which has set how often the listener sends heartbeats.
        longest = max([self._first_options.heartbeat_timeout, *self._timeouts.values()])
        if self.options.metered and longest != self.options.heartbeat_timeout:
            self.was_paused()  # The time since the last tick is judged by the old timeout.
            self.options = replace(self.options, heartbeat_timeout=longest)
            if self._timer is not None:
                self._timer.cancel()
                self._tick(0.0)

    def _tick(self, step: float) -> None:
        """Only the ``step`` that was asked for counts, however late this call comes."""
        self.was_paused()
        timeout, longest = self.options.heartbeat_timeout, 0.0
        if timeout == math.inf:
            return
        callers = max(group.connecting() for group in self._groups.values())
        limit = for_callers((1 + _INTERVAL) * timeout, callers)
        dialled = {each.dialer: each for each in self._dialled.values()}
        for sock in self._sockets():
            if sock.silence.advance(step, limit):
                self._found_silent_at = time.monotonic()
                if isinstance(sock, Dialer):
                    dialled[sock].silent = True
            longest = max(longest, max(sock.silence.seconds.values(), default=0.0))
        if longest > timeout / 2:
            self._in_doubt_until = time.monotonic() + 2 * timeout
        step = max(min(_INTERVAL * timeout, limit - longest), _SHORTEST_STEP)
        self._timer = reactor.loop().call_later(step, self._tick, step)

    def _is_expected(self, origin: msg.Origin) -> bool:
        parent = self._groups.get(origin.parent)
        return parent is not None and parent.expects(origin)

    def _on_frame(self, peer: bytes, frame: bytes) -> None:
        assert self.listener is not None
        message = msg.decode(frame)
        if isinstance(message, msg.Carried):
            self._route((peer, message.link), message)
        elif isinstance(message, msg.Query | msg.Question):
            group = self._groups.get(message.group_id)
            self.listener.send(peer, msg.encode(group.reply(message) if group else msg.Stranger()))
        elif message is not None:
            self.listener.send(peer, msg.encode(msg.Stranger()))

    def _route(self, caller: Caller, message: msg.Carried) -> None:
        links = self._callers.setdefault(caller[0], {})
        if message.group is not None:
            group_id, origin = message.group
            if group_id not in self._groups:
                if origin is None or not self._is_expected(origin):
                    return self.answer(caller, b"")
                self._early.setdefault(group_id, (origin, {}))
            links[message.link] = group_id
        if message.link in links:
            group_id = links[message.link] if message.frame else links.pop(message.link)
            self._deliver(group_id, caller, message.frame)

    def _deliver(self, group_id: str, caller: Caller, frame: bytes) -> None:
        if group_id in self._early:
            self._early[group_id][1].setdefault(caller, []).append(frame)
        elif (group := self._groups.get(group_id)) is not None:
            group.from_caller(caller, frame) if frame else group.caller_down(caller)

    def _catch_up(self, group_id: str) -> None:
        if group_id in self._early:
            for caller, frames in self._early.pop(group_id)[1].items():
                for frame in frames:
                    self._deliver(group_id, caller, frame)

    def _on_down(self, peer: bytes) -> None:
        for number, group_id in self._callers.pop(peer, {}).items():
            self._deliver(group_id, (peer, number), b"")

    def _end_links(self, group_id: str) -> None:
        for peer, links in self._callers.items():
            for number in [number for number, its in links.items() if its == group_id]:
                del links[number]
                self.answer((peer, number), b"")
