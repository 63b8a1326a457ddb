"""`Link`: the streams of microbatches between a stage and its neighbour.

A microbatch is a header and then its tensors, which travel apart so that they stay on their device.
A last header ends the stream, even after a failure, so the next call with its tag finds it empty.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from aiocoll import CollectiveError, Future, Group, WithdrawnError
from aiocoll.lowlevel import interrupt_safe_lock

Tensors = Sequence[torch.Tensor | None]

_END, _ABORTED = "end", "aborted"


@dataclass(frozen=True)
class Transfers:
    """Starts the transfers of one call. ``wake`` is called whenever one of them ends."""

    group: Group
    tag: str
    wake: Callable[[], None]

    def start(self, method: Callable[..., Future[Any]], *args: object) -> Future[Any]:
        future = method(*args, tag=self.tag, timeout=math.inf)
        future.add_done_callback(self.note_end)
        return future

    def note_end(self, future: Future[Any]) -> None:
        future.exception()  # The call reports what matters, so this one stays out of the log.
        self.wake()


class Link:
    """The two streams between this stage and ``peer``. Each header tells its sender's ``mode``.

    Callbacks receive up to ``depth`` microbatches ahead of the stage.
    """

    def __init__(self, transfers: Transfers, peer: int, depth: int, mode: str) -> None:
        self._transfers, self._peer, self._depth, self._mode = transfers, peer, depth, mode
        self._sends: deque[list[Future[None]]] = deque()
        self._arrivals: deque[list[tuple[Future[Any], bool] | None]] = deque()
        self._lock = interrupt_safe_lock()
        self._listening = self._ended = False
        self._last: str | None = None  # The peer's last header.
        self.peer_mode: str | None = None
        self.error: Exception | None = None

    def close(self) -> bool:
        """Send nothing more, and drop what has arrived. True once no transfer is left."""
        with suppress(CollectiveError, ValueError):  # The group is closed.
            self.end(complete=False)
        self.listen()
        while self._next_is_here():
            self._arrivals.popleft()
            self.listen()
        return self._last is not None and not self._arrivals and not self.backlog()

    # Sending.

    def backlog(self) -> int:
        """How many microbatches the peer has yet to take."""
        while self._sends and all(send.done() for send in self._sends[0]):
            self._sends.popleft()  # A lost peer is reported by the receive of its status.
        return len(self._sends)

    def put(self, tensors: Tensors) -> None:
        self._send_header([None if t is None else t.requires_grad for t in tensors])
        refusal, send = None, self._transfers.group.send
        for data in [t.detach() for t in tensors if t is not None]:
            try:
                self._sends[-1].append(self._transfers.start(send, data, self._peer))
            except (TypeError, ValueError) as error:  # The peer still expects the others.
                refusal = error
        if refusal is not None:
            raise refusal

    def end(self, *, complete: bool) -> None:
        if not self._ended:
            self._ended = True
            self._send_header(_END if complete else _ABORTED)

    def _send_header(self, content: object) -> None:
        send = self._transfers.group.send_object
        self._sends.append([self._transfers.start(send, (self._mode, content), self._peer)])

    # Receiving.

    def exhausted(self) -> bool:
        """Whether the peer sent all that it meant to, and all of that has been taken."""
        return self._last == _END and not self._arrivals

    def take(self) -> Tensors | None:
        """The next microbatch, or None if it has not arrived."""
        if not self._next_is_here():
            return None
        parts = self._arrivals[0]
        for part in parts:
            if part and (error := part[0].exception()):
                if isinstance(error, WithdrawnError):
                    return None  # The peer could not send it, and its status will say why.
                raise error
        self._arrivals.popleft()
        self.listen()
        return [part and part[0].result().requires_grad_(part[1]) for part in parts]

    def listen(self) -> None:
        with self._lock:
            if self._listening or self._last or len(self._arrivals) >= self._depth:
                return
            self._listening = True
        group, tag = self._transfers.group, self._transfers.tag
        try:
            header = group.recv_object(self._peer, tag=tag, timeout=math.inf)
        except (CollectiveError, ValueError) as error:
            self._abort(error)
        else:
            header.add_done_callback(self._read_header)

    def _next_is_here(self) -> bool:
        return bool(self._arrivals) and all(p[0].done() for p in self._arrivals[0] if p)

    def _read_header(self, header: Future[Any]) -> None:
        try:
            self.peer_mode, content = header.result()
            if isinstance(content, str):
                self._last = content
            else:
                self._arrivals.append(
                    [None if tracked is None else (self._receive(), tracked) for tracked in content]
                )
        except (CollectiveError, ValueError) as error:
            self._abort(error)
        self._listening = False
        self.listen()
        self._transfers.wake()

    def _receive(self) -> Future[Any]:
        return self._transfers.start(self._transfers.group.recv, self._peer)

    def _abort(self, error: Exception) -> None:
        self.error, self._last = error, _ABORTED
        self._transfers.wake()
