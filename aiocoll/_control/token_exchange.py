"""Passes a new token between hosts, given a channel for public keys that others may read.

Both ends have CURVE key pairs of their own. The server sends the token only to the keys that it
was told to admit. Each end has its own context, as a ZAP handler rules on every socket of one.
"""

import secrets
import socket
from collections.abc import Callable
from contextlib import suppress

import zmq
from zmq.utils import z85

from aiocoll._control.transport import network
from aiocoll._control.transport.address import Address, parse_address
from aiocoll._control.transport.zmq_setup import Socket, opening
from aiocoll._core.threads import run_alone

_MAX_FRAME_BYTES = 1024
_POLL_MS = 10


class TokenServer:
    """Serves a new ``token`` on a free ``port`` of this host, until it is closed."""

    def __init__(self, host: str) -> None:
        self.token = secrets.token_hex(32)
        self.admitted: set[str] = set()  # The public keys of clients.
        with opening() as undo:
            self._context: zmq.Context[Socket] = undo.enter_context(zmq.Context())
            # First, because libzmq admits everyone while there is no handler.
            zap = undo.enter_context(_socket(self._context, zmq.REP))
            zap.bind("inproc://zeromq.zap.01")
            sock = undo.enter_context(_socket(self._context, zmq.REP))
            public, secret = zmq.curve_keypair()
            sock.set(zmq.CURVE_SERVER, 1)
            sock.set(zmq.CURVE_SECRETKEY, secret)
            sock.set(zmq.ZAP_DOMAIN, b"aiocoll")
            sock.set(zmq.BACKLOG, network.BACKLOG)
            # Other hosts may resolve a name differently.
            ip = "*" if network.needs_lookup(host) else host.replace("localhost", network.LOOPBACK)
            sock.set(zmq.IPV6, ip == "*" or ":" in ip)
            sock.bind(str(Address("tcp", ip)))
            self.key = public.decode()
            self.port = parse_address(sock.get_string(zmq.LAST_ENDPOINT)).port
            run_alone(lambda: self._serve(zap, sock), "aiocoll-token")

    def close(self) -> None:
        self._context.term()

    def _serve(self, zap: Socket, sock: Socket) -> None:
        with zap, sock, suppress(zmq.ContextTerminated):
            while True:
                ready, _, _ = zmq.select([zap, sock], [], [])
                if zap in ready:
                    version, request, *_, key = zap.recv_multipart()
                    status = b"200" if z85.encode(key).decode() in self.admitted else b"400"
                    zap.send_multipart([version, request, status, b"", b"", b""])
                if sock in ready:
                    with suppress(zmq.Again):  # libzmq drops a malformed request.
                        sock.recv_multipart(zmq.NOBLOCK)
                        sock.send_string(self.token)


class TokenClient:
    """A key pair with which to ask a `TokenServer` that has admitted the public ``key``."""

    def __init__(self) -> None:
        with opening():
            public, self._secret = zmq.curve_keypair()
        self.key = public.decode()

    def fetch(self, address: Address, server_key: str, waiting: Callable[[], None]) -> str:
        """Block until the token arrives, or until ``waiting``, which is called often, raises."""
        with opening(), zmq.Context() as context, _socket(context, zmq.REQ) as sock:
            sock.set(zmq.CURVE_SERVERKEY, server_key.encode())
            sock.set(zmq.CURVE_PUBLICKEY, self.key.encode())
            sock.set(zmq.CURVE_SECRETKEY, self._secret)
            try:
                socket.gethostbyname(address.host)
            except OSError:
                sock.set(zmq.IPV6, 1)
            sock.connect(str(address))
            sock.send(b"")
            while not sock.poll(_POLL_MS):
                waiting()
            return sock.recv_string()


def _socket(context: zmq.Context[Socket], kind: int) -> Socket:
    sock = context.socket(kind)
    sock.set(zmq.LINGER, 0)
    sock.set(zmq.MAXMSGSIZE, _MAX_FRAME_BYTES)
    return sock
