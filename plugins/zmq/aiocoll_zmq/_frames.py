"""Sends and receives frames without waiting, by calling the libzmq that pyzmq has loaded.

pyzmq's own methods give up the GIL, and beside a busy thread it takes 5 ms to get it back, for
every frame. They also copy each frame, or else start a thread that never ends.
"""

import ctypes
import errno
from collections.abc import Callable

import zmq

Socket = zmq.Socket[bytes]

_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_SHORT_BYTES = 255  # The longest routing id.
_library = ctypes.PyDLL(zmq.backend.cython._zmq.__file__, use_errno=True)  # type: ignore[attr-defined]


def _bind(name: str) -> Callable[[Socket, int | bytes, int, int], int]:
    function = _library[name]
    function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def call(sock: Socket, memory: int | bytes, size: int, flags: int) -> int:
        while (result := int(function(sock.underlying, memory, size, flags))) < 0:
            if (code := ctypes.get_errno()) != errno.EINTR:
                raise zmq.Again() if code == errno.EAGAIN else zmq.ZMQError(code)
        return result

    return call


_send, _send_const, _recv = map(_bind, ("zmq_send", "zmq_send_const", "zmq_recv"))


def send(sock: Socket, name: bytes, header: bytes, address: int = 0, size: int = 0) -> None:
    """Queue a header, and any data. libzmq reads the data later, from where it is."""
    _send(sock, name, len(name), _MORE)
    _send(sock, header, len(header), _MORE)
    _send_const(sock, address or b"", size, _LAST)


def receive_into(sock: Socket, address: int, room: int) -> int:
    """Return the size of the next frame, of which what does not fit is dropped."""
    return _recv(sock, address, room, _LAST)


def receive_short(sock: Socket) -> bytes:
    """Return the start of the next frame, or raise ``zmq.Again``."""
    room = ctypes.create_string_buffer(_SHORT_BYTES)
    size = receive_into(sock, ctypes.addressof(room), _SHORT_BYTES)
    return room.raw[:size]


def skip_rest(sock: Socket) -> None:
    while sock.get(zmq.RCVMORE):
        receive_short(sock)
