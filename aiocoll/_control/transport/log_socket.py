"""The ZeroMQ sockets of a log that spans hosts. Once one is set up, only native code uses it."""

import ctypes
import functools
import socket
import struct

import zmq

from aiocoll._control.transport import keys
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.zmq_setup import attach, new_socket, opening, release

# The members of ZmqLink::Library, in order.
LIBZMQ = ("send", "msg_init", "msg_recv", "msg_data", "msg_more", "msg_close")
_PART_BYTES = 96 * 2**10  # As in ZmqLink. A frame with the largest payload fits in one part.


@functools.cache
def _functions() -> bytes:
    """The addresses of those in the libzmq that pyzmq has loaded."""
    library = ctypes.CDLL(zmq.backend.cython._zmq.__file__)  # type: ignore[attr-defined]
    found = (ctypes.cast(library[f"zmq_{name}"], ctypes.c_void_p).value for name in LIBZMQ)
    return struct.pack(f"{len(LIBZMQ)}P", *found)


class LogSocket:
    """The sequencer's socket, given one that listens, or else a rank's, given where to call.

    Only a holder of ``secret`` can connect, or read what is sent.
    """

    def __init__(self, place: socket.socket | Address, secret: bytes, rank: int) -> None:
        derived = keys.from_secret(secret)
        serving = isinstance(place, socket.socket)
        prefix = b"n" + derived.naming[:16]  # Names that begin with a zero are libzmq's own.
        with opening() as undo:
            self._socket = sock = new_socket(zmq.ROUTER if serving else zmq.DEALER, derived)
            undo.callback(release, sock)
            sock.set(zmq.MAXMSGSIZE, _PART_BYTES + 64)  # Encryption adds 33 bytes.
            if serving:
                sock.set(zmq.ROUTER_HANDOVER, 1)
            else:
                sock.set(zmq.ROUTING_ID, prefix + struct.pack("=h", rank))
            self.address = attach(sock, place)
        self.arguments = _functions(), sock.underlying, sock.fileno(), prefix if serving else b""
        """For ``Endpoint.attach``."""

    def close(self) -> None:
        release(self._socket)
