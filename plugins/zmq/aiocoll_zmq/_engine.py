"""`Engine`: the thread that owns a rank's sockets, and runs all its calls at once."""

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import zmq

from aiocoll.backend import Call, Context

from ._frames import Frames
from ._sockets import Sockets, check_descriptors
from ._streams import Receiving, Sending, Stream

_CALLER_PATIENCE_MS = 1000


class Engine:
    def __init__(self, context: Context) -> None:
        self._waiting: deque[Call] = deque()
        self._sending: dict[int, Stream] = {}
        self._receiving: dict[int, Stream] = {}
        self._callers: set[int] = set()  # The ranks that have connected to this one.
        self._lock = threading.Lock()
        self._ended: str | None = None  # Why no call can start.
        self._thread = threading.Thread(target=self._run, name="aiocoll-zmq", daemon=True)
        with contextlib.ExitStack() as undo:
            self._wake, self._woken = map(undo.enter_context, socket.socketpair())
            self._wake.setblocking(False)
            self._sockets = undo.enter_context(contextlib.closing(Sockets(context)))
            self._inbound = Frames(self._sockets.inbound)
            self._outbound = Frames(self._sockets.outbound)
            self._thread.start()
            self._undo = undo.pop_all()

    def start(self, call: Call) -> None:
        with self._lock:
            if self._ended is not None:
                raise ConnectionError(self._ended)
            self._waiting.append(call)
        self._notify()

    def close(self) -> None:
        self._ended = self._ended or "the backend was closed"
        self._notify()
        self._thread.join()
        self._undo.close()

    def _notify(self) -> None:
        with contextlib.suppress(OSError):  # It has been woken already, or has ended.
            self._wake.send(b"\0")

    def _run(self) -> None:
        reason = None
        try:
            self._serve()
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        with self._lock:
            self._ended = reason = reason or self._ended or ""
        self._sockets.close()
        for stream in (*self._sending.values(), *self._receiving.values()):
            stream.fail(reason)
        while self._waiting:
            self._waiting.popleft().finish(ConnectionError(reason))

    def _serve(self) -> None:
        handlers: dict[Any, Callable[[], None]] = {
            self._woken.fileno(): self._take_calls,
            self._sockets.outbound: partial(self._read, self._outbound, self._sending_to),
            self._sockets.inbound: partial(self._read, self._inbound, self._heard_from),
            self._sockets.monitor: self._fail_ended,
        }
        watched = [(source, int(zmq.POLLIN)) for source in handlers]
        while self._ended is None:
            expecting = len(self._receiving) > len(self._callers)
            ready = zmq.zmq_poll(watched, _CALLER_PATIENCE_MS if expecting else -1)
            if not ready:  # With no descriptor for a caller, libzmq would try for ever in silence.
                check_descriptors(self._woken, 1)
            for source, _ in ready:
                handlers[source]()

    def _take_calls(self) -> None:
        self._woken.recv(4096)
        while self._waiting:
            call = self._waiting[0]  # It stays there, to be failed, if its stream cannot be made.
            assert call.peer is not None
            stream = (self._sending_to if call.kind == "send" else self._receiving_from)(call.peer)
            stream.start(self._waiting.popleft())

    def _read(self, frames: Frames, stream_of: Callable[[int], Stream]) -> None:
        while message := frames.receive():
            name, header = message
            if (rank := self._sockets.ranks.get(name)) is None:
                frames.skip_data()
            else:
                stream_of(rank).read(header)

    def _fail_ended(self) -> None:
        for rank, how in self._sockets.ended():
            self._read(self._outbound, self._sending_to)  # Its last receipts still count.
            try:
                check_descriptors(self._woken, 1)
            except OSError as error:
                how += f": {error}"
            self._sending[rank].fail(how)

    def _sending_to(self, rank: int) -> Stream:
        if rank not in self._sending:
            self._sockets.dial(rank)
            self._sending[rank] = Sending(self._outbound, self._sockets.names[rank])
        return self._sending[rank]

    def _heard_from(self, rank: int) -> Stream:
        self._callers.add(rank)
        return self._receiving_from(rank)

    def _receiving_from(self, rank: int) -> Stream:
        if rank not in self._receiving:
            self._receiving[rank] = Receiving(self._inbound, self._sockets.names[rank])
        return self._receiving[rank]
