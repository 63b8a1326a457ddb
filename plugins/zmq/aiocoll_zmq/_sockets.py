"""The sockets of one rank in one group, and the secrets that keep strangers out of them.

Without a ZAP handler, which would need the GIL for every handshake, a CURVE server admits whoever
has its public key. That key travels only through the group's exchange, so it is a secret too. Lest
everything rest on that, a caller is known by a random name, which it sends encrypted.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

import msgspec
import zmq

from aiocoll.backend import Context, closed_in_forks

Socket = zmq.Socket[bytes]

FRAME_BYTES = 2**18
"""libzmq allocates what a frame announces, even before the handshake, so this is its limit too."""
_CURVE_OVERHEAD = 33
_QUEUED_FRAMES = 8  # From each peer. Beyond these, TCP holds the sender back.
_HANDSHAKE_SECONDS = 60
_LINGER_MS = 2000
_NEVER_MS = 2**29
_BACKLOG = 4096
_OWN_DESCRIPTORS = 24
_EVENT = struct.Struct("=HI")


class _PeerInfo(msgspec.Struct, array_like=True):
    """What a rank tells the others of itself."""

    ip: str
    port: int
    public_key: bytes
    name: bytes

    @property
    def endpoint(self) -> str:
        host = f"[{self.ip}]" if ":" in self.ip else self.ip
        return f"tcp://{host}:{self.port}"


class Sockets:
    """``inbound`` takes the connections of ranks that send to this one. ``outbound`` makes them.

    Both know a peer by its entry in ``names``. ``monitor`` is readable when `ended` has news.
    """

    def __init__(self, context: Context) -> None:
        public_key, secret_key = zmq.curve_keypair()
        name = b"n" + os.urandom(16)  # Names that begin with a zero are libzmq's own.
        with _listen(context.address) as listener, contextlib.ExitStack() as undo:
            ip, port = listener.getsockname()[:2]
            own = _PeerInfo(ip, port, public_key, name)
            parts = context.exchange(msgspec.msgpack.encode(own))
            self._peers = [msgspec.msgpack.decode(each, type=_PeerInfo) for each in parts]
            self.names = [peer.name for peer in self._peers]
            self.ranks = {name: rank for rank, name in enumerate(self.names)}
            self._dialled: dict[str, int] = {}
            undo.enter_context(closed_in_forks((peer.ip, peer.port) for peer in self._peers))

            # libzmq aborts if it finds none for a new context's threads.
            check_descriptors(listener, _OWN_DESCRIPTORS)
            # A context of its own, since only ending one shows that libzmq has let go of the data.
            owner: zmq.Context[Socket] = zmq.Context(io_threads=2)
            undo.callback(owner.term)
            self.inbound = undo.enter_context(_router(owner, secret_key))
            self.outbound = undo.enter_context(_router(owner, secret_key))
            self.monitor = undo.enter_context(owner.socket(zmq.PAIR))

            # One thread encrypts while the other decrypts.
            self.inbound.set(zmq.AFFINITY, 0b01)
            self.outbound.set(zmq.AFFINITY, 0b10)

            self.outbound.set(zmq.CURVE_PUBLICKEY, public_key)
            self.outbound.set(zmq.ROUTING_ID, name)
            self.outbound.set(zmq.ROUTER_MANDATORY, 1)
            self.outbound.set(zmq.HANDSHAKE_IVL, 0)  # The core judges whether a rank is frozen.
            # Switching reconnection off would make libzmq discard messages that are still unread.
            self.outbound.set(zmq.RECONNECT_IVL, _NEVER_MS)
            # libzmq's I/O thread would block on a monitor that is full, or closed first.
            self.monitor.set(zmq.RCVHWM, 0)
            self.outbound.monitor(
                "inproc://monitor", zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
            )
            undo.callback(self.outbound.monitor, None, 0)
            self.monitor.connect("inproc://monitor")

            self.inbound.set(zmq.CURVE_SERVER, 1)
            self.inbound.set(zmq.RCVHWM, _QUEUED_FRAMES)
            self.inbound.set(zmq.HANDSHAKE_IVL, _HANDSHAKE_SECONDS * 1000)
            self.inbound.set(zmq.LINGER, _LINGER_MS)  # Senders wait for its last receipts.
            self.inbound.set(zmq.IPV6, ":" in ip)
            self.inbound.set(zmq.USE_FD, listener.fileno())
            self.inbound.bind(own.endpoint)
            listener.detach()
            self._undo = undo.pop_all()

    def dial(self, rank: int) -> None:
        peer = self._peers[rank]
        self.outbound.set(zmq.CURVE_SERVERKEY, peer.public_key)
        self.outbound.set(zmq.CONNECT_ROUTING_ID, peer.name)
        self.outbound.set(zmq.IPV6, ":" in peer.ip)
        self.outbound.connect(peer.endpoint)
        self._dialled[peer.endpoint] = rank

    def ended(self) -> Iterator[tuple[int, str]]:
        """The ranks to which a connection has failed, and how. Nothing more is sent to them."""
        while self.monitor.poll(0):
            report, address = self.monitor.recv_multipart()
            if (rank := self._dialled.pop(endpoint := address.decode(), None)) is not None:
                lost = _EVENT.unpack(report)[0] == zmq.EVENT_DISCONNECTED
                how = "was closed" if lost else "could not be made"
                yield rank, f"the connection to {endpoint} {how}"
                self.outbound.disconnect(endpoint)

    def close(self) -> None:
        """Return once libzmq's threads have ended."""
        self._undo.close()


def _listen(ip: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    listener = socket.create_server((ip, 0), family=family, backlog=_BACKLOG)
    listener.setblocking(False)
    with contextlib.suppress(AttributeError, OSError):
        # On Linux, a connection that says nothing then costs this process no descriptor.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _HANDSHAKE_SECONDS)
    return listener


def check_descriptors(sock: socket.socket, count: int) -> None:
    """Raise unless that many are free. Any open socket will do."""
    with contextlib.ExitStack() as copies:
        for _ in range(count):
            copies.callback(os.close, os.dup(sock.fileno()))


def _router(owner: zmq.Context[Socket], secret_key: bytes) -> Socket:
    sock = owner.socket(zmq.ROUTER)
    sock.set(zmq.LINGER, 0)
    sock.set(zmq.SNDHWM, 0)  # What waits to be sent is not a copy, and takes no room.
    sock.set(zmq.MAXMSGSIZE, FRAME_BYTES + _CURVE_OVERHEAD)
    sock.set(zmq.CURVE_SECRETKEY, secret_key)
    return sock
