"""Sends and receives frames without waiting, by calling the libzmq that pyzmq has loaded.

pyzmq's own methods give up the GIL, and beside a busy thread it takes 5 ms to get it back, for
every frame. They also copy each frame, or else start a thread that never ends.
"""

import ctypes
import errno
from typing import Any

import zmq

_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_SHORT_BYTES = 255  # The longest routing id.
_extension = zmq.backend.cython._zmq.__file__  # type: ignore[attr-defined]
_library = ctypes.PyDLL(_extension, use_errno=True)
_send, _send_const, _recv = _library.zmq_send, _library.zmq_send_const, _library.zmq_recv
for _function in _send, _send_const, _recv:
    _function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Frames:
    """The messages of a ROUTER socket: a peer's name, a header, and maybe a frame of data."""

    def __init__(self, sock: zmq.Socket[bytes]) -> None:
        self.socket = sock
        self._handle = sock.underlying
        self._room = ctypes.create_string_buffer(_SHORT_BYTES)

    def send(self, name: bytes, header: bytes, address: int = 0, size: int = 0) -> None:
        """Queue a message. libzmq reads the data later, from where it is."""
        self._call(_send, name, len(name), _MORE)
        self._call(_send, header, len(header), _MORE if size else _LAST)
        if size:
            self._call(_send_const, address, size, _LAST)

    def receive(self) -> tuple[bytes, bytes] | None:
        """The next name and header, if any. Data after them must be taken or skipped."""
        if (size := self._call(_recv, self._room, _SHORT_BYTES, _LAST)) < 0:
            return None
        name = self._room.raw[:size]
        size = self._call(_recv, self._room, _SHORT_BYTES, _LAST)
        return name, self._room.raw[:size]

    def take_data(self, address: int, room: int) -> int:
        """Return the size of the frame, of which what does not fit is dropped."""
        return self._call(_recv, address, room, _LAST)

    def skip_data(self) -> None:
        while self.socket.get(zmq.RCVMORE):
            self._call(_recv, self._room, 0, _LAST)

    def _call(self, function: Any, memory: object, size: int, flags: int) -> int:
        """The size of the frame, or -1 if there is none to receive."""
        result: int
        while (result := function(self._handle, memory, size, flags)) < 0:
            if (code := ctypes.get_errno()) == errno.EAGAIN and function is _recv:
                break
            if code != errno.EINTR:
                raise zmq.ZMQError(code)
        return result
