"""The stream of microbatches from one stage to its neighbour.

Each is a header and then its tensors, which travel apart so that they stay on their device. A last
header ends the stream, even after a failure, so the next call with the same tag finds it empty.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from aiocoll import CollectiveError, Future, Group, WithdrawnError

Tensors = Sequence[torch.Tensor | None]

_END, _ABORTED = "end", "aborted"


@dataclass(frozen=True)
class TransferContext:
    """What the transfers of one call share. ``wake`` is called whenever one of them ends."""

    group: Group
    tag: str
    mode: str
    wake: Callable[..., None]


class Outbox:
    """The sending end of a stream."""

    def __init__(self, context: TransferContext, peer: int) -> None:
        self._context, self._peer = context, peer
        self._sends: deque[list[Future[None]]] = deque()
        self._ended = False

    def backlog(self) -> int:
        """How many microbatches the peer has yet to take."""
        while self._sends and all(send.done() for send in self._sends[0]):
            for send in self._sends.popleft():
                send.exception()  # A lost peer is reported by the receive of its status.
        return len(self._sends)

    def put(self, tensors: Tensors) -> None:
        self._send_header([None if t is None else t.requires_grad for t in tensors])
        refusal = None
        for tensor in tensors:
            if tensor is not None:
                try:
                    self._send(self._context.group.send, tensor.detach())
                except (TypeError, ValueError) as error:  # The peer still expects the others.
                    refusal = error
        if refusal is not None:
            raise refusal

    def end(self, *, complete: bool) -> None:
        if not self._ended:
            self._ended = True
            self._send_header(_END if complete else _ABORTED)

    def _send_header(self, content: object) -> None:
        self._sends.append([])
        self._send(self._context.group.send_object, (self._context.mode, content))

    def _send(self, method: Callable[..., Future[None]], value: object) -> None:
        send = method(value, self._peer, tag=self._context.tag, timeout=math.inf)
        self._sends[-1].append(send)
        send.add_done_callback(self._context.wake)


class Inbox:
    """The receiving end. Its callbacks take up to ``depth`` microbatches ahead of the stage."""

    def __init__(self, context: TransferContext, peer: int, depth: int) -> None:
        self._context, self._peer, self._depth = context, peer, depth
        self._arrivals: deque[list[tuple[Future[Any], bool] | None]] = deque()
        self._lock = threading.Lock()
        self._listening = False
        self._last: str | None = None
        self.peer_mode: str | None = None
        self.error: Exception | None = None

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

    def drain(self) -> bool:
        """Drop what has arrived. True once nothing more will."""
        while self._next_is_here():
            for part in filter(None, self._arrivals.popleft()):
                part[0].exception()
            self.listen()
        return self._last is not None and not self._arrivals

    def listen(self) -> None:
        with self._lock:
            if self._listening or self._last or len(self._arrivals) >= self._depth:
                return
            self._listening = True
        context = self._context
        try:
            header = context.group.recv_object(self._peer, tag=context.tag, timeout=math.inf)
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
        self._context.wake()

    def _receive(self) -> Future[Any]:
        receive = self._context.group.recv(self._peer, tag=self._context.tag, timeout=math.inf)
        receive.add_done_callback(self._context.wake)
        return receive

    def _abort(self, error: Exception) -> None:
        self.error, self._last = error, _ABORTED
        self._context.wake()
