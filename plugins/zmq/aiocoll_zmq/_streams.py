"""The messages from one rank to another, as each end sees them.

The sender makes the connection, and greets with a header alone. The receiver answers with a
receipt whenever it starts or finishes a receive. A message is sent only once its receive has
started, so nothing piles up, and its send finishes only once it has arrived. So if a connection
ends with anything lost, the sender has a call to fail.
"""

import struct
from collections import deque

from aiocoll.backend import Call

from ._frames import Frames
from ._sockets import FRAME_BYTES

# In a header: the number of the message, and where in it the data belongs.
# In a receipt: how many receives have started, and how many have finished.
_PAIR = struct.Struct("<QQ")
_GREETING = b""


class Stream:
    """The unfinished calls of one kind with one peer."""

    def __init__(self, frames: Frames, name: bytes) -> None:
        self._frames = frames
        self._name = name
        self._calls: deque[Call] = deque()
        self._finished = 0
        self._failure: str | None = None

    def start(self, call: Call) -> None:
        self._calls.append(call)
        if self._failure is None:
            self._advance()
        else:
            self.fail(self._failure)

    def fail(self, reason: str) -> None:
        """Fail the calls, and all later ones. libzmq must have no more use for their memory."""
        self._failure = self._failure or reason
        while self._calls:
            self._calls.popleft().finish(ConnectionError(self._failure))

    def read(self, header: bytes) -> None:
        """Take in what the peer has sent. Its data, if any, is the socket's next frame."""
        raise NotImplementedError

    def _advance(self) -> None:
        raise NotImplementedError


class Sending(Stream):
    def __init__(self, frames: Frames, name: bytes) -> None:
        super().__init__(frames, name)
        self._sent = self._wanted = 0
        frames.send(name, _GREETING)

    def read(self, header: bytes) -> None:
        if self._failure is not None:
            return
        self._wanted, arrived = _PAIR.unpack(header)
        while self._finished < arrived:
            self._finished += 1
            self._calls.popleft().finish()
        self._advance()

    def _advance(self) -> None:
        while self._sent < min(self._wanted, self._finished + len(self._calls)):
            (buffer,) = self._calls[self._sent - self._finished].inputs
            address, size = buffer.address, buffer.nbytes
            for at in range(0, size, FRAME_BYTES):
                header, length = _PAIR.pack(self._sent, at), min(FRAME_BYTES, size - at)
                self._frames.send(self._name, header, address + at, length)
            self._sent += 1


class Receiving(Stream):
    def __init__(self, frames: Frames, name: bytes) -> None:
        super().__init__(frames, name)
        self._greeted = False
        self._address = self._size = self._filled = 0  # Of the oldest call.

    def read(self, header: bytes) -> None:
        if header == _GREETING:
            self._greeted = True
            return self._advance()
        if not self._calls or header != _PAIR.pack(self._finished, self._filled):
            self._frames.skip_data()
            return self.fail("a frame was lost, or came out of order")
        if not self._filled:
            (buffer,) = self._calls[0].outputs
            self._address, self._size = buffer.address, buffer.nbytes
        length = min(FRAME_BYTES, self._size - self._filled)
        if self._frames.take_data(self._address + self._filled, length) != length:
            return self.fail("a message and its receive differ in size")
        self._filled += length
        if self._filled == self._size:
            call = self._calls.popleft()
            self._finished += 1
            self._filled = 0
            self._advance()
            call.finish()

    def _advance(self) -> None:
        if self._greeted:
            receipt = _PAIR.pack(self._finished + len(self._calls), self._finished)
            self._frames.send(self._name, receipt)
