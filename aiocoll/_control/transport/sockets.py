"""`Dialer` and `Listener`: the two ends of a ZeroMQ connection, driven from the reactor."""

import asyncio
import contextlib
import itertools
import math
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from aiocoll._control.transport import network
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.keys import Keys, is_token
from aiocoll._control.transport.silence import SilenceMeter
from aiocoll._control.transport.zmq_setup import (
    FRAME_BYTES,
    Socket,
    attach,
    context,
    new_socket,
    opening,
    release,
)
from aiocoll._core import reactor

_BATCH = 256  # Messages read from one socket before the others get a turn.
_LINGER_MS = 500
# Between heartbeats, which also keep a NAT's entry alive and draw a reset from a restarted host.
_LONGEST_INTERVAL_SECONDS = 2.0
_NEVER_MS = 2**30
# For a caller that never falls silent, yet never ends its handshake.
_METERED_HANDSHAKE_SECONDS = 600.0
_PROBE_DELAYS = (0.001, 0.002, 0.005, 0.02, 0.1, 0.5, 2.0)
_EVENT = struct.Struct("=HI")
# Plain integers: arithmetic on pyzmq's enums costs more than the calls that they go into.
_POLLIN, _NOBLOCK, _MORE = int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_OPENED = int(zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED)


@dataclass(frozen=True)
class Options:
    """What the two ends of a connection are set up with."""

    heartbeat_timeout: float
    keys: Keys | None = None
    metered: bool = False  # The owner times heartbeats with ``silence``, and libzmq does not.


_monitor_ids = itertools.count()


def _milliseconds(seconds: float) -> int:
    return max(1, math.ceil(min(seconds * 1000, _NEVER_MS)))


class _Reader:
    """Calls ``read`` once for each message that waits on a socket."""

    def __init__(self, sock: Socket, read: Callable[[], None]) -> None:
        self._socket = sock
        self._read = read
        self._fd = sock.fileno()
        self._loop = reactor.loop()
        self._active = False
        self._due = False

    def start(self) -> None:
        self._active = True
        self._loop.add_reader(self._fd, self._poll)
        self.recheck()

    def stop(self) -> None:
        self._active = False
        self._loop.remove_reader(self._fd)

    def recheck(self) -> None:
        """Follow any other use of the socket, which may have swallowed a wake-up."""
        if not self._due:
            self._due = True
            self._loop.call_soon(self._poll)

    def drain(self) -> None:
        while self._waiting():
            self._read()

    def is_idle(self) -> bool:
        self.recheck()
        return not self._waiting()

    def _waiting(self) -> bool:
        return self._active and bool(int(self._socket.get(zmq.EVENTS)) & _POLLIN)

    def _poll(self) -> None:
        self._due = False
        try:
            for _ in range(_BATCH):
                if not self._waiting():
                    return
                self._read()
        except Exception:
            self.recheck()
            raise
        self.recheck()


class _MonitoredSocket:
    """A socket and the monitor that reports on its connections."""

    def __init__(self, kind: int, events: int, options: Options) -> None:
        with opening() as undo:
            self._socket = sock = undo.enter_context(new_socket(kind, options.keys))
            self._monitor = undo.enter_context(context().socket(zmq.PAIR))
            # libzmq's I/O thread would block on a full monitor.
            self._monitor.set(zmq.RCVHWM, 0)
            endpoint = f"inproc://monitor-{next(_monitor_ids)}"
            sock.monitor(endpoint, events | _OPENED if options.metered else events)
            self._monitor.connect(endpoint)
        timeout = options.heartbeat_timeout
        handshake = max(timeout, _METERED_HANDSHAKE_SECONDS) if options.metered else timeout
        sock.set(zmq.HANDSHAKE_IVL, _milliseconds(handshake))
        if timeout != math.inf:
            sock.set(zmq.HEARTBEAT_IVL, _milliseconds(min(timeout / 5, _LONGEST_INTERVAL_SECONDS)))
            sock.set(zmq.HEARTBEAT_TIMEOUT, 0 if options.metered else _milliseconds(timeout))
        self._messages = _Reader(sock, self._read_message)
        self._events = _Reader(self._monitor, self._read_event)
        self.silence = SilenceMeter(self._events.is_idle)
        self._closed = False

    def drain(self) -> None:
        """Deliver now every message that has arrived."""
        self._messages.drain()

    def _read_message(self) -> None:
        raise NotImplementedError

    def _on_event(self, event: int, value: int) -> None:
        raise NotImplementedError

    def _read_event(self) -> None:
        event, value = _EVENT.unpack(self._monitor.recv(_NOBLOCK))
        self._monitor.recv(_NOBLOCK)
        if event & _OPENED:
            self.silence.seconds[value] = 0.0
            return
        if event == zmq.EVENT_DISCONNECTED:
            self.silence.seconds.pop(value, None)
        self._on_event(event, value)

    def _send_frames(self, message: bytes) -> None:
        if len(message) <= FRAME_BYTES:
            self._socket.send(message, _NOBLOCK)
            return
        view = memoryview(message)
        for start in range(0, len(view), FRAME_BYTES):
            end = start + FRAME_BYTES
            self._socket.send(view[start:end], _MORE if end < len(view) else _NOBLOCK)

    def _with_rest(self, first: bytes) -> bytes:
        """Return the whole message, given its first frame."""
        frames = [first]
        while self._socket.get(zmq.RCVMORE):
            frames.append(self._socket.recv(_NOBLOCK))
        return b"".join(frames)

    def _release(self) -> None:
        self._closed = True
        self._messages.stop()
        self._events.stop()
        # In this order, or libzmq's I/O thread blocks on a monitor that nobody reads.
        self._socket.monitor(None, 0)
        self._monitor.close(0)
        release(self._socket)


class Dialer(_MonitoredSocket):
    """One attempt at one connection.

    ``on_down`` is called once, after every message that arrived, when the attempt fails or the
    connection ends; the dialer is closed by then. ``patience`` bounds the time to get through.
    """

    def __init__(
        self,
        address: Address,
        options: Options,
        patience: float,
        on_frame: Callable[[bytes], None],
        on_down: Callable[[], None],
        on_up: Callable[[], None] | None = None,
    ) -> None:
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        if on_up is not None:
            events |= zmq.EVENT_HANDSHAKE_SUCCEEDED
        super().__init__(zmq.DEALER, events, options)
        # Switching reconnection off would make libzmq discard messages that are still unread.
        self._socket.set(zmq.RECONNECT_IVL, _NEVER_MS // 2)
        self._socket.set(zmq.CONNECT_TIMEOUT, _milliseconds(patience))
        if patience != options.heartbeat_timeout:
            self._socket.set(zmq.HANDSHAKE_IVL, _milliseconds(patience))
        with opening() as undo:
            undo.callback(self._release)
            attach(self._socket, address)
        self._on_frame, self._on_down, self._on_up = on_frame, on_down, on_up
        self.reached = False  # After on_down: whether anything had accepted the connection.
        self._messages.start()
        self._events.start()

    def send(self, frame: bytes) -> None:
        if not self._closed:
            # Sending fails only once the connection is beyond use, which on_down reports.
            with contextlib.suppress(zmq.Again):
                self._send_frames(frame)
            self._messages.recheck()

    def close(self) -> None:
        if not self._closed:
            self._release()

    def _read_message(self) -> None:
        if frame := self._with_rest(self._socket.recv(_NOBLOCK)):
            self._on_frame(frame)

    def _on_event(self, event: int, value: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED and self._on_up is not None:
            self._on_up()
            return
        self.reached = event == zmq.EVENT_DISCONNECTED
        self.drain()
        if not self._closed:
            self.close()
            self._on_down()


class Listener(_MonitoredSocket):
    """Accepts connections on a listening socket, which it takes over.

    Peers are known by opaque names, one for each connection. Nothing is read before ``start``.
    """

    def __init__(self, bound: socket.socket, options: Options) -> None:
        with bound, opening() as undo:
            if bound.family != socket.AF_UNIX:
                network.check_private(bound.getsockname()[0], is_token(options.keys))
            super().__init__(zmq.ROUTER, zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED, options)
            undo.callback(self._release)
            self._socket.set(zmq.LINGER, _LINGER_MS)
            self.address = attach(self._socket, bound)
        self._keys = options.keys
        self.started = False
        self._fds: dict[bytes, int] = {}
        self._peers_by_fd: dict[int, set[bytes]] = {}
        self._freed: asyncio.Future[None] | None = None

    def start(
        self, on_frame: Callable[[bytes, bytes], None], on_down: Callable[[bytes], None]
    ) -> None:
        """Deliver messages. ``on_down`` follows the last one of each peer that sent any."""
        self._on_frame, self._on_down, self.started = on_frame, on_down, True
        self._messages.start()
        self._events.start()

    def send(self, peer: bytes, frame: bytes) -> bool:
        """Queue a frame, and say whether the peer is still connected."""
        if self._freed is not None:
            return False
        self._messages.recheck()
        try:
            self._socket.send(peer, _MORE)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        self._send_frames(frame)
        return True

    def reached_at(self, peer: bytes) -> str:
        """Return the IP address by which a peer called this host, if it is still connected."""
        with contextlib.suppress(KeyError, OSError):
            sock = socket.socket(fileno=self._fds[peer])
            try:
                here = Address.of(sock)
            finally:
                sock.detach()
            if here.host and here.port == self.address.port:
                return network.plain(here.host)
        return ""

    def close(self) -> asyncio.Future[None]:
        """Stop at once. The future says when the port is free; cancelling it changes nothing."""
        if self._freed is None:
            self._freed = reactor.loop().create_future()
            self._messages.stop()
            self._events.start()
            self._socket.unbind(self._socket.get_string(zmq.LAST_ENDPOINT))
        return asyncio.shield(self._freed)

    def _read_message(self) -> None:
        peer = self._socket.recv(_NOBLOCK)
        if peer in self._fds:
            frame = self._socket.recv(_NOBLOCK)
        elif self._keys is not None and not self._keys.made(peer):
            self._with_rest(b"")
            return
        else:
            first = self._socket.recv(_NOBLOCK, copy=False)
            frame = first.bytes
            self._fds[peer] = fd = int(first.get(zmq.SRCFD))
            self._peers_by_fd.setdefault(fd, set()).add(peer)
        if frame := self._with_rest(frame):
            self._on_frame(peer, frame)

    def _on_event(self, event: int, value: int) -> None:
        if self._freed is None:
            self.drain()
            for peer in list(self._peers_by_fd.get(value, ())):
                self._probe(peer, 0)
        elif event == zmq.EVENT_CLOSED:
            self._release()
            self._freed.set_result(None)

    def _probe(self, peer: bytes, attempt: int) -> None:
        # The monitor names only a descriptor, which a new peer may already have been given.
        # The one that left is the one that cannot be sent to, a moment after the event.
        if self._freed is not None or peer not in self._fds:
            return
        if self.send(peer, b""):
            if attempt < len(_PROBE_DELAYS):
                reactor.loop().call_later(_PROBE_DELAYS[attempt], self._probe, peer, attempt + 1)
            return
        self.drain()
        if self._freed is None:
            self._peers_by_fd[self._fds.pop(peer)].discard(peer)
            self._on_down(peer)
