"""Makes ZeroMQ sockets, with their keys and limits, and connects or binds them."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator

import zmq
from zmq.utils import z85

from aiocoll._control.transport.address import Address
from aiocoll._control.transport.keys import Keys
from aiocoll._core import forking
from aiocoll._core.once import once

_CURVE_OVERHEAD = 33  # Bytes that encryption adds to a message.
# libzmq allocates what a frame announces, and has one limit for before and after the handshake.
# So the limit is low, and a longer message goes as several frames.
FRAME_BYTES = 2**16
_MAX_SOCKETS = 65535

Socket = zmq.Socket[bytes]


class _Context(zmq.Context[Socket]):
    """A ZeroMQ context that lives as long as the process."""

    def __del__(self) -> None:
        """Terminating it would hold up the exit."""


def context() -> _Context:
    return _context(os.getpid())


@once
def _context(pid: int) -> _Context:
    """A forked child gets its own."""
    made = _Context()
    made.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    return made


@functools.lru_cache(maxsize=32)
def _public(secret: bytes) -> bytes:
    return zmq.curve_public(z85.encode(secret))


@contextlib.contextmanager
def opening() -> Iterator[contextlib.ExitStack]:
    """Undo a half-finished set-up, and report it as the ``OSError`` that it is."""
    with contextlib.ExitStack() as undo:
        try:
            yield undo
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None
        undo.pop_all()


def new_socket(kind: int, keys: Keys | None) -> Socket:
    """Return a ROUTER, which serves, or a DEALER, which calls. It goes to `attach` next."""
    if keys is not None and not zmq.has("curve"):
        raise OSError("this libzmq lacks CURVE, which aiocoll needs. Install pyzmq's wheel")
    sock = context().socket(kind)
    sock.set(zmq.LINGER, 0)
    sock.set(zmq.SNDHWM, 0)
    sock.set(zmq.RCVHWM, 0)
    sock.set(zmq.MAXMSGSIZE, FRAME_BYTES + (_CURVE_OVERHEAD if keys else 0))
    # With no domain, libzmq reads any garbage as ZMTP 1.0, which has no handshake.
    sock.set(zmq.ZAP_DOMAIN, b"aiocoll")
    if keys is not None and kind == zmq.ROUTER:
        sock.set(zmq.CURVE_SERVER, 1)
        sock.set(zmq.CURVE_SECRETKEY, keys.server)
    elif keys is not None:
        sock.set(zmq.CURVE_SERVERKEY, _public(keys.server))
        sock.set(zmq.CURVE_PUBLICKEY, _public(keys.client))
        sock.set(zmq.CURVE_SECRETKEY, keys.client)
        sock.set(zmq.ROUTING_ID, keys.new_name())
    return sock


def attach(sock: Socket, place: socket.socket | Address) -> Address:
    """Call an address, or take a listening socket over. `release` ends either."""
    address = place if isinstance(place, Address) else Address.of(place)
    sock.set(zmq.IPV6, ":" in address.host)
    if isinstance(place, Address):
        forking.dialled[sock] = [address.socket_name]
        sock.connect(str(address))
    else:
        forking.listening[sock] = [address.socket_name]
        sock.set(zmq.ROUTER_MANDATORY, 1)
        sock.set(zmq.USE_FD, place.fileno())
        sock.bind(str(address))
        place.detach()
    return address


def release(sock: Socket) -> None:
    sock.close()
    forking.forget(sock)
