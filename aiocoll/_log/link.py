"""`LogLink`: the part of a log's work that goes through the control channel.

That is word of a break and, between hosts, connecting to the sequencer, which is the channel's hub,
and handing over when it closes.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from time import monotonic

import msgspec

from aiocoll._control import ControlChannel
from aiocoll._control.transport import keys
from aiocoll._control.transport.log_socket import LogSocket
from aiocoll._core import reactor
from aiocoll._core.errors import BackendError, name_ranks
from aiocoll._core.outcomes import Lost
from aiocoll._log import cuts
from aiocoll._log.endpoint import Log
from aiocoll._log.paths import Paths

_log = logging.getLogger("aiocoll")

_TAG = "open log"
# How often a rank whose calls are pending asks the sequencer who is missing.
_ASK_SECONDS = 2.0
# In heartbeat timeouts. Past one, so that the control channel is first to name a frozen rank.
_PATIENCE = 1.5
# An engine often fails because a peer has died. The control channel gets this long to name it.
_BLAME_SECONDS = 0.5
# An engine that has failed stays so. Only the naming of the cause is worth waiting for.
_LONGEST_SEARCH_SECONDS = 15.0
_RELEASE_SECONDS = 1.0
_UNHEARD = b"\xff"
# Engines give the system's reason only as text. A connection that the peer closed did not fail.
_ABOUT_CONNECTION = re.compile("connection|broken pipe|no route|unreachable|endpoint", re.I)
_CLOSED_BY_PEER = re.compile("closed by|hung up", re.I)


class _Listening(msgspec.Struct, array_like=True, tag=0):
    """From a sequencer: how to call it."""

    port: int
    secret: bytes


class _Frames(msgspec.Struct, array_like=True, tag=1):
    """From a rank that leaves the log: what the receiver has not acknowledged."""

    frames: tuple[bytes, ...]


class _Break(msgspec.Struct, array_like=True, tag=2):
    """To the hub, which passes the first one on to all: the group is broken because of these."""

    ranks: tuple[int, ...]


_messages = msgspec.msgpack.Decoder(_Listening | _Frames | _Break | cuts.Message)
_encode = msgspec.msgpack.encode


class LogLink:
    """For the reactor, but for `close`. ``on_break`` is told of a break that any rank announces."""

    def __init__(self, log: Log, control: ControlChannel, heartbeat_timeout: float) -> None:
        self.log = log
        self.on_break: Callable[[Sequence[int]], None] = self.close
        self.engine_closed: concurrent.futures.Future[None] = concurrent.futures.Future()
        """After `close`, on the reactor: no engine uses an array any more, unless one is stuck."""
        self.paths = Paths(control, heartbeat_timeout)
        self.cuts = cuts.Cuts(control, self.paths, self.announce)
        self._native = log.native
        self._control = control
        self._loop = reactor.loop()
        self._heartbeat_timeout = heartbeat_timeout
        self._socket: LogSocket | None = None
        self._break: _Break | None = None
        self._break_known = asyncio.Event()
        self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        # For each peer that is watched: a count that shows life, and how long it has stood still.
        self._watched: dict[int | None, tuple[int, float]] = {}
        self._blaming: asyncio.Task[None] | None = None
        log.on_engine_error = self._suspect_engine

    async def connect(self, deadline: float) -> None:
        """Link every rank to rank 0, or raise on all of them."""
        control = self._control
        if self.log.shared or control.size == 1:
            return
        mine = _encode(self._listen()) if control.rank == 0 else b""
        listening = _messages.decode((await control.exchange(_TAG, mine))[0])
        if control.rank:
            self._dial(listening)
        end, pause = deadline, 0.0005
        departure = asyncio.ensure_future(control.departure())
        try:
            while not (heard := self._native.ping()) and monotonic() < end and not departure.done():
                await asyncio.sleep(pause := min(1.5 * pause, 0.1))
        finally:
            departure.cancel()
        answers = await control.exchange(_TAG, self.paths.offer() if heard else _UNHEARD)
        if _UNHEARD in answers:
            cut_off = [rank for rank, answer in enumerate(answers) if answer == _UNHEARD]
            raise BackendError(
                f"group {control.name!r}: {name_ranks(cut_off)} could not connect to rank 0 at "
                f"{control.address_of(0, listening.port)}. Open every port between the hosts"
            )
        self.paths.offers = answers
        self._watch()

    def close(self, lost: Sequence[int] = ()) -> None:
        """Close the log, and have the other ranks told. For any thread."""
        self.log.close(lost)
        if not self._closed:
            self._loop.call_soon_threadsafe(self._leave, tuple(lost))
            self._closed = True  # Last, so that a close which Ctrl-C cuts short can be repeated.

    async def flush(self) -> None:
        """After `close`: wait a little for the engine to close. The last frames are queued then."""
        await asyncio.sleep(0)
        if self._break is not None:  # A hub that is closing too would not pass it on.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._break_known.wait(), _BLAME_SECONDS)
        await asyncio.wait([asyncio.wrap_future(self.engine_closed)])

    def release(self) -> None:
        """Give the socket back."""
        if self._timer is not None:
            self._timer.cancel()
        self.cuts.stop(())
        self._replace_socket(None)
        self.log.threads = None

    # The control channel's events.

    def peer_closed(self, rank: int) -> None:
        if not self.log.shared:
            self._native.depart(rank)
            self._watched[rank] = 0, 0.0

    def hub_changed(self, hub: int) -> None:
        self._native.follow(hub)
        self._replace_socket(None)
        if self._break is not None and not self._break_known.is_set():
            self._control.send_to_hub(_encode(self._break))
        if self._closed:
            self._send_last_frames()
        elif hub == self._control.rank and not self.log.shared:
            with self._breaking_on_failure():
                others = range(hub + 1, self._control.size)
                self._control.send_from_hub(others, _encode(self._listen()))

    def from_rank(self, rank: int, data: bytes) -> None:
        message = _messages.decode(data)
        if isinstance(message, _Frames):
            self._deliver(rank, message)
        elif isinstance(message, cuts.Message):
            self.cuts.from_rank(rank, message)
        elif not self._break_known.is_set():
            self._break_known.set()
            self._control.send_from_hub(range(self._control.size), data)

    def from_hub(self, data: bytes) -> None:
        message = _messages.decode(data)
        if isinstance(message, _Frames):
            self._deliver(self._control.hub, message)
        elif isinstance(message, _Break):
            self._break_known.set()
            self.on_break(message.ranks)
        elif isinstance(message, cuts.Message):
            self.cuts.from_hub(message)
        elif not self._closed:
            with self._breaking_on_failure():
                self._dial(message)

    def asked(self, data: bytes) -> bool:
        return self.cuts.witness(_messages.decode(data))

    def _listen(self) -> _Listening:
        secret = keys.new_secret()
        with self._control.listen_tcp() as bound:
            socket = LogSocket(bound, secret, self._control.rank)
        self._replace_socket(socket)
        return _Listening(socket.address.port, secret)

    def _dial(self, listening: _Listening) -> None:
        address = self._control.address_of(self._control.hub, listening.port)
        self._replace_socket(LogSocket(address, listening.secret, self._control.rank))

    def _replace_socket(self, socket: LogSocket | None) -> None:
        self._native.attach(*socket.arguments) if socket else self._native.detach()
        if self._socket is not None:
            self._socket.close()
        self._socket = socket
        self._watched.pop(None, None)

    @contextlib.contextmanager
    def _breaking_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _log.error("group %r: cannot open a socket for its log: %s", self._control.name, error)
            self.on_break([self._control.rank])

    def _deliver(self, rank: int, message: _Frames) -> None:
        for frame in message.frames:
            self._native.deliver(rank, frame)

    def _leave(self, lost: tuple[int, ...]) -> None:
        self._closed = True
        self.cuts.stop(lost)
        if self._blaming is not None:
            self._blaming.cancel()
            self._blaming = None  # Or it would keep the error, and with that perhaps arrays.
        self._send_last_frames()
        if lost:
            self.announce(lost)
        self._closing = self._loop.create_task(self._await_engines())

    async def _await_engines(self) -> None:
        if closed := [asyncio.wrap_future(launcher.closed) for launcher in self.log.launchers()]:
            await asyncio.wait(closed, timeout=_RELEASE_SECONDS)
        if not self.engine_closed.done():  # Two threads may have closed the log at once.
            self.engine_closed.set_result(None)

    def _send_last_frames(self) -> None:
        control = self._control
        if self.log.shared:
            return
        if control.hub != control.rank:
            if frames := self._native.unacknowledged(control.hub):
                control.send_to_hub(_encode(_Frames(frames)))
            return
        for rank in range(control.size):
            if frames := self._native.unacknowledged(rank):
                control.send_from_hub([rank], _encode(_Frames(frames)))

    def announce(self, ranks: Sequence[int]) -> None:
        """The hub's word decides, since it may know of a death that is the true cause."""
        if self._break is None and not self._break_known.is_set():
            self._break = _Break(tuple(ranks))
            self._control.send_to_hub(_encode(self._break))

    def _suspect_engine(self, error: Exception) -> None:
        if not self._closed:
            self._loop.call_soon_threadsafe(self._start_blaming, error)

    def _start_blaming(self, error: Exception) -> None:
        if self._blaming is None and not self._closed:
            self._blaming = self._loop.create_task(self._blame_engine(error))

    async def _blame_engine(self, error: Exception) -> None:
        """The nearer an error is to a cause, the sooner it is told: the first word decides."""
        pause = min(_BLAME_SECONDS, self._heartbeat_timeout)
        await asyncio.sleep(pause)
        text = f"{type(error).__name__}: {error}"
        if self.paths.watched and _ABOUT_CONNECTION.search(text):
            host = None if _CLOSED_BY_PEER.search(text) else self.paths.host_behind(error)
            await asyncio.sleep(pause / 2)
            if host is not None and not self._closed and not self._control.gone:
                _log.warning("group %r, rank %d: %s", self._control.name, self._control.rank, text)
                self.cuts.report(host)
            # Time for the hub to confirm a report, or for all to look, as the slice stands still.
            search = 0 if self._control.gone else _PATIENCE * self._heartbeat_timeout
            await asyncio.sleep(2 * pause + min(search, _LONGEST_SEARCH_SECONDS))
        if not self._closed and self._break is None:
            self.log.blamed_errors.append(error)
            self.announce([self._control.rank])

    def _watch(self) -> None:
        """Time is counted in these calls, so that none passes while this process is stopped."""
        period = min(_ASK_SECONDS, self.paths.step * (1 if self.paths.watched else 2))
        self._timer = self._loop.call_later(period, self._watch)
        self.cuts.tick(self.log.moving.copy())
        if not self._native.pending():
            return
        if self._socket is not None:
            self._watched.setdefault(None, (0, 0.0))
        control = self._control
        # None is the sequencer. A rank that closed during a handover may have left work undone.
        for peer, (before, still) in list(self._watched.items()):
            count = self._native.ping() if peer is None else self._native.progress_with(peer)
            # A match with a rank that has closed can arrive after the news of that.
            stands = count == before and (peer is None or count)
            self._watched[peer] = count, still + period if stands else 0.0
            if stands and still >= _PATIENCE * max(self._heartbeat_timeout, self.paths.allowance):
                self.announce(self._link_to(control.hub) if peer is None else [peer])

    def _link_to(self, rank: int) -> Sequence[int]:
        ends = self.paths.host_of[rank], self.paths.own_host
        return [rank, self._control.rank] if ends[0] == ends[1] else Lost.between(*ends).ranks
