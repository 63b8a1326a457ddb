"""What one stage computes in one call, and in which order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from aiocoll import WithdrawnError
from aiocoll.lowlevel import ThreadScope, unscoped
from aiocoll.torch._pipeline.links import Link, Tensors, Transfers

_NO_MORE: Any = object()
_GUARDED = "aiocoll.guarded"

_backward = threading.local()  # Its `runner`, during a backward pass.


@dataclass(frozen=True)
class CallSpec:
    """The arguments of one call, with the pipeline's settings."""

    stage: Callable[..., Any]
    loss: Callable[[Any, Any], torch.Tensor] | None
    schedule: str | None  # None: forward only
    depth: int
    inputs: Iterable[Any] | None
    targets: Iterable[Any] | None
    scope: ThreadScope  # For the stage's own operations.
    guard: Callable[[], AbstractContextManager[None]]  # Around each pass, in the scope.


class _Writable(torch.autograd.Function):
    """An identity with no copy, whose result may be changed in place, as a leaf may not."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient


class StageRunner:
    """One stage's passes in one call. It never waits for a peer.

    It is made on the caller's thread, and used on the stage's.
    """

    def __init__(self, spec: CallSpec, transfers: Transfers) -> None:
        rank, size = transfers.group.rank, transfers.group.world_size
        mode = f"train() with schedule {spec.schedule!r}" if spec.schedule else "forward()"
        self._spec, self._mode, self._rank = spec, mode, rank
        # torch keeps these for each thread, so they are carried from the caller's to the stage's.
        enabled = filter(torch.is_autocast_enabled, ["cpu", "cuda"])
        self._autocast = {kind: torch.get_autocast_dtype(kind) for kind in enabled}
        self._gpu = None
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._gpu = torch.cuda.current_device()
            torch.cuda.default_stream().wait_stream(torch.cuda.current_stream())
        # Activations come from the previous stage and go to the next. Gradients go the other way.
        self._previous = Link(transfers, rank - 1, spec.depth, mode) if rank > 0 else None
        self._next = Link(transfers, rank + 1, spec.depth, mode) if rank < size - 1 else None
        self.links = [link for link in (self._previous, self._next) if link]
        self._most_held = size - rank if spec.schedule == "1f1b" else None
        self._held: deque[tuple[Tensors, Tensors]] = deque()  # inputs and outputs, until backward
        self._inputs: Iterator[Any] = iter(())
        self._targets: Iterator[Any] = iter(())
        self._forwards = 0
        self._forwards_ended = False
        self.results: list[Any] = []  # on the last stage: outputs, or losses
        self.doing = "at the start"
        self._started = self.finished = False
        self.abandoned = False
        """Whether the caller has its outcome, and may be using the gradients."""

    def _start(self) -> None:
        self._started = True
        if self._previous is None:
            self._inputs = _microbatches(self._spec.inputs, "inputs", "first")
        if self._next is None and self._spec.schedule:
            if self._spec.loss is None:
                raise TypeError("to train, give the last stage's Pipeline a loss=")
            self._targets = _microbatches(self._spec.targets, "targets", "last")

    def step(self) -> bool:
        """Do the next pass of the schedule. False if it has to wait for a transfer."""
        if not self._started:
            self._start()
        theirs = self._previous and self._previous.peer_mode
        if theirs and theirs != self._mode:
            raise ValueError(
                f"it called {self._mode}, but stage {self._rank - 1} called {theirs}. "
                "Make the same calls on every stage, or give them keys"
            )
        if not self._forwards_ended and len(self._held) != self._most_held:
            self.doing = f"in the forward pass of microbatch {self._forwards}"
            return self._forward()
        if self._held:
            self.doing = f"in the backward pass of microbatch {self._forwards - len(self._held)}"
            return self._backward()
        if self._gpu is not None:  # The results are to be complete for every stream.
            torch.cuda.default_stream(self._gpu).synchronize()
        if self._previous:
            self._previous.end(complete=True)
        self._spec.scope.close()
        self.finished = True
        return True

    def forget(self) -> None:
        self._held.clear()
        self.results = []

    def _forward(self) -> bool:
        if self._next and self._next.backlog() >= self._spec.depth:
            return False
        if self._previous is None:
            microbatch = next(self._inputs, _NO_MORE)
        elif self._previous.exhausted():
            microbatch = _NO_MORE
        elif (microbatch := self._previous.take()) is None:
            return False
        if microbatch is _NO_MORE:
            return self._end_forwards()
        received: Tensors = microbatch if self._previous else ()

        training = self._spec.schedule is not None
        with torch.set_grad_enabled(training), ExitStack() as settings:
            if self._gpu is not None:
                settings.enter_context(torch.cuda.device(self._gpu))
            for kind, dtype in self._autocast.items():
                settings.enter_context(torch.autocast(kind, dtype))
            arguments = map(_writable, received) if self._previous else _several(microbatch)
            with self._spec.scope.entered(), self._spec.guard():
                output = self._spec.stage(*arguments)
                if training and not self._next:
                    output = self._loss_of(output)
            if self._next:
                outputs = _sendable(output)
                self._next.put(outputs)
            elif training:
                outputs = [output]
            else:
                self.results.append(output)
        if training:
            self._held.append((received, outputs))
        self._forwards += 1
        return True

    def _loss_of(self, output: object) -> torch.Tensor:
        with unscoped():
            target = next(self._targets, _NO_MORE)
        if target is _NO_MORE:
            raise ValueError(f"there are more microbatches than the {self._forwards} targets")
        assert self._spec.loss is not None
        loss = self._spec.loss(output, target)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TypeError("the loss must be a tensor of one element: take its sum or mean")
        self.results.append(loss.detach())
        return loss

    def _end_forwards(self) -> bool:
        if next(self._targets, _NO_MORE) is not _NO_MORE:
            raise ValueError(f"there are more targets than the {self._forwards} microbatches")
        if self._next:
            self._next.end(complete=True)
        self._forwards_ended = True
        return True

    def _backward(self) -> bool:
        received, outputs = self._held[0]
        used: list[tuple[Any, Any]]
        if self._next is None:
            used = [(loss, None) for loss in outputs]
        elif (gradients := self._next.take()) is None:
            return False
        else:
            used = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
        # Even with nothing to do, since another rank of the stage may have, and waits for this one.
        with self._spec.scope.entered(), self._spec.guard():
            if used:
                self._differentiate(*zip(*used, strict=True))
        self._held.popleft()
        # Not held to a depth, which could deadlock: each takes the place of a microbatch in _held.
        if self._previous:
            self._previous.backlog()  # Frees those that have gone.
            self._previous.put([None if t is None else t.grad for t in received])
        return True

    def _differentiate(self, roots: Sequence[Any], seeds: Sequence[Any]) -> None:
        _guard_gradients(roots)
        _backward.runner = self
        try:
            # A GPU's nodes would otherwise run on a thread that all passes share, in no scope.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.backward(roots, seeds)
        finally:
            _backward.runner = None


def _guard_gradients(roots: Sequence[torch.Tensor]) -> None:
    """Keep a backward pass that outlasts its call from adding to any gradient."""
    stack: list[Any] = [root.grad_fn for root in roots if root.grad_fn]
    seen = set(stack)
    while stack:
        node = stack.pop()
        if not (edges := node.next_functions) and _GUARDED not in node.metadata:
            node.metadata[_GUARDED] = True
            node.register_prehook(_refuse_if_abandoned)
        for each, _ in edges:
            if each is not None and each not in seen:
                seen.add(each)
                stack.append(each)


def _refuse_if_abandoned(_: object) -> None:
    if (runner := getattr(_backward, "runner", None)) and runner.abandoned:
        raise WithdrawnError("the pipeline's call has ended")


def _microbatches(given: Iterable[Any] | None, name: str, where: str) -> Iterator[Any]:
    if given is None or isinstance(given, torch.Tensor):
        raise TypeError(
            f"the {where} stage needs {name} with an item for each microbatch, such as "
            f"batch.chunk(4), not {'None' if given is None else 'a tensor'}"
        )
    return iter(given)


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _writable(tensor: torch.Tensor | None) -> Any:
    if tensor is None or not tensor.requires_grad:
        return tensor
    return _Writable.apply(tensor)  # type: ignore[no-untyped-call]


def _sendable(output: object) -> Tensors:
    outputs = _several(output)
    for each in outputs:
        if each is not None and not isinstance(each, torch.Tensor):
            raise TypeError(
                "a stage before the last returns a tensor, or a tuple of tensors and None, "
                f"not {type(each).__name__}"
            )
    return outputs
