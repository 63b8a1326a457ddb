"""Puts an operation in the autograd graph.

It becomes two nodes. In a backward pass the one at the results starts the opposite operation, and
the one at the inputs waits for it. Autograd runs the ready node with the highest sequence number,
and a waiting node's number is its operation's level: how many operations deep it lies, on the rank
where it lies deepest. So a rank waits only when it has started all that it can, and all ranks wait
for the deepest operations first, however their graphs were built. That rules out a deadlock.
"""

import operator
import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from aiocoll import CollectiveError, Future, WithdrawnError
from aiocoll.lowlevel import once

Backward = Callable[[Sequence[Tensor]], Future[Any]]
"""From the results' gradients, starts what gives the input's gradient, or a list of the inputs'."""
Present = Callable[[list[Tensor]], Any]
"""Makes the user's result from an operation's. Autograd records it."""

first: Present = operator.itemgetter(0)

_LEVEL = "aiocoll.level"


class NodePair:
    """What an operation's two nodes share. It lives as long as they or the unread future do."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.backward: Backward
        self.running: dict[int, Future[Any]] = {}
        # Tells the other ranks that this one will never run the backward pass.
        self.send_abort: Callable[[], None] | None = None

    def when_dropped(self, agreed: Future[Any], send_abort: Callable[[Any], object]) -> None:
        """If no backward pass comes through here, call ``send_abort(agreed.result())``."""

        def send(_: object) -> None:
            with suppress(CollectiveError, ValueError):  # A failed group tells them itself.
                send_abort(agreed.result())

        due = _abort_queue(os.getpid())
        self.send_abort = lambda: due.put(lambda: agreed.add_done_callback(send))

    def __del__(self) -> None:
        if self.send_abort is not None:
            self.send_abort()


@once
def _abort_queue(pid: int) -> queue.SimpleQueue[Callable[[], None]]:
    """A thread's queue, since the collector may drop a `NodePair` during a call to its group."""
    due: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            due.get()()

    threading.Thread(target=serve, name="aiocoll-autograd", daemon=True).start()
    return due


class GraphInputs:
    """The inputs' place in the graph, taken at the call so that later changes to them are moot."""

    def __init__(self, pair: NodePair, inputs: Sequence[Tensor]) -> None:
        self._pair = pair
        # A rank whose own inputs need no gradient still has a part in the others'.
        device = inputs[0].device if inputs else "cpu"
        self._anchor = torch.empty(0, device=device, requires_grad=True)
        self._token: Tensor = _Wait.apply(pair, self._anchor, *inputs)  # type: ignore[no-untyped-call]
        self.level = 1 + max((_level(t.grad_fn) for t in inputs if t.grad_fn), default=0)
        self._advance_sequence_nr(self.level)

    def attach(
        self, results: list[Tensor], level: int, backward: Backward, present: Present = first
    ) -> Any:
        """Give the results their history, whatever the grad mode of the thread that reads them."""
        self._pair.backward = backward
        self._token.grad_fn._set_sequence_nr(level)  # type: ignore[union-attr]
        with torch.inference_mode(False), torch.enable_grad():
            self._advance_sequence_nr(level)
            attached = _Start.apply(self._pair, results, self._token)  # type: ignore[no-untyped-call]
            for t in attached:
                if t.grad_fn is not None:
                    t.grad_fn.metadata[_LEVEL] = level
            return present(list(attached))

    def _advance_sequence_nr(self, level: int) -> None:
        # Each thread numbers its nodes from 0, and those to come must go before the waiting ones.
        while torch.autograd._get_sequence_nr() <= level:  # type: ignore[attr-defined]
            self._anchor.view(0)


def _level(top: Any) -> int:
    """The highest level under a node. Nodes remember theirs, so each is visited once."""
    stack = [top]
    while stack:
        node = stack.pop()
        if _LEVEL not in node.metadata:
            below = [each for each, _ in node.next_functions if each is not None]
            if unknown := [each for each in below if _LEVEL not in each.metadata]:
                stack += [node, *unknown]
            else:
                node.metadata[_LEVEL] = max((each.metadata[_LEVEL] for each in below), default=0)
    return int(top.metadata[_LEVEL])


class _Start(torch.autograd.Function):
    """The node at the results. Its backward pass starts the opposite operation."""

    @staticmethod
    def forward(ctx: Any, pair: NodePair, results: Sequence[Tensor], token: Tensor) -> Any:
        ctx.pair = pair
        # Autograd would forbid changing a view in place.
        return tuple(t.detach() for t in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        pair: NodePair = ctx.pair
        try:
            pair.running[torch._C._current_graph_task_id()] = pair.backward(gradients)
        except Exception as error:
            error.add_note(f"in the backward pass of aiocoll.torch.{pair.name}")
            raise
        pair.send_abort = None
        return None, None, None


class _Wait(torch.autograd.Function):
    """The node at the inputs. Its backward pass waits for their gradients."""

    @staticmethod
    def forward(ctx: Any, pair: NodePair, anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.pair = pair
        return torch.empty_like(anchor)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        pair: NodePair = ctx.pair
        try:
            gradients = pair.running.pop(torch._C._current_graph_task_id()).wait()
        except CollectiveError as error:
            if isinstance(error, WithdrawnError) and not isinstance(error, TimeoutError):
                raise WithdrawnError(
                    f"the backward pass of aiocoll.torch.{pair.name} was given up by "
                    f"{', '.join(f'rank {r}' for r in error.ranks)}, where the result was dropped. "
                    "Every rank must call backward() on its result, or on a loss that includes it",
                    error.ranks,
                ) from error
            error.add_note(f"in the backward pass of aiocoll.torch.{pair.name}")
            raise
        return None, None, *(gradients if isinstance(gradients, list) else [gradients])
