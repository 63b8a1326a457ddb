"""Starts a differentiable collective.

Each is two calls on the group. The first gathers a header from every rank, which settles whether
the result has a gradient, and the key that pairs its backward pass. The second moves the data.
"""

import itertools
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aiocoll import CollectiveError, Future, Group, MismatchError
from aiocoll.lowlevel import derive
from aiocoll.torch._autograd.graph import GraphInputs, NodePair
from aiocoll.torch._failures import ignore_failure

Key = str | int

call_numbers = itertools.count()
_HEADER = _NUMBER, _CALL, _GRAD_MODE, _NEEDS_GRAD, _LEVEL = range(5)
_locks: weakref.WeakKeyDictionary[Group, threading.Lock] = weakref.WeakKeyDictionary()


@dataclass
class Plan:
    """One rank's part in a collective."""

    inputs: Sequence[Tensor]
    start: Callable[[], Future[Any]]
    # From the results' gradients and a key, starts the collective that gives the inputs'.
    backward: Callable[[Sequence[Tensor], str], Future[Any]]
    # Lists the results, given that of `start`.
    unpack: Callable[[Any], Sequence[Tensor]] = lambda t: [t]
    # Makes the user's result from those. Autograd records it.
    present: Callable[[Sequence[Tensor]], Any] = lambda results: results[0]


def snapshot(t: object, name: str = "t") -> Tensor:
    """A copy for the operation to own, so that the caller may go on using ``t``."""
    if not isinstance(t, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(t).__name__}")
    if t.layout != torch.strided or t.is_nested:
        raise TypeError(f"{name} is sparse or nested ({t.layout}). Pass a dense one: to_dense()")
    return t.detach().clone(memory_format=torch.contiguous_format)


def handle(like: Tensor) -> Tensor:
    """Stands for the result on a rank that has none: a zero to call backward() on."""
    return torch.zeros((), dtype=torch.float32, device=like.device)


def backward_key(number: int) -> str:
    return f"aiocoll.torch/backward/{number}"


@contextmanager
def recording() -> Iterator[None]:
    """Grad mode, whatever that of the thread that reads a result."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def collective(
    name: str, make_plan: Callable[[], Plan], group: Group, key: Key | None, timeout: float | None
) -> Future[Any]:
    """``name`` spells the call, with whatever the ranks must agree on that `Group` cannot see."""
    try:
        plan = make_plan()
    except (TypeError, ValueError):
        _refuse_collective(group, key)
        raise
    pair = NodePair(name)
    origin = GraphInputs(pair, plan.inputs) if torch.is_grad_enabled() else None
    header = np.zeros(len(_HEADER), np.int64)
    header[_NUMBER], header[_CALL] = next(call_numbers), zlib.crc32(name.encode())
    if origin is not None:
        header[_GRAD_MODE], header[_LEVEL] = True, origin.level
        header[_NEEDS_GRAD] = any(t.requires_grad for t in plan.inputs)

    with _lock(group):
        try:
            agreed = group.allgather(header, key=key, timeout=timeout)
        except (TypeError, ValueError):
            _refuse_call(group, key)
            raise
        try:
            moved = plan.start()
        except BaseException:
            ignore_failure(agreed)
            raise
    # A rank that made a plain call in this one's place makes no second.
    agreed.add_done_callback(lambda done: moved.withdraw() if done.exception() else None)

    def send_abort(headers: Any) -> None:
        if headers[:, _NEEDS_GRAD].any():
            _refuse_collective(group, backward_key(headers[0, _NUMBER]))

    if origin is not None:
        pair.when_dropped(agreed, send_abort)
    # The graph must not keep the plan, which holds the inputs.
    opposite = plan.backward

    def finish(outcomes: list[Any]) -> Any:
        headers, results = outcomes[0], plan.unpack(outcomes[1])
        _require_agreement(name, group, headers)
        if origin is None or not headers[:, _NEEDS_GRAD].any():
            pair.send_abort = None
            return plan.present(results)
        paired = backward_key(headers[0, _NUMBER])

        def backward(gradients: Sequence[Tensor]) -> Future[Any]:
            return derive([opposite(gradients, paired)], listed)

        with recording():
            return plan.present(origin.attach(results, int(headers[:, _LEVEL].max()), backward))

    return derive([agreed, moved], finish)


def listed(outcomes: list[Any]) -> list[Tensor]:
    return outcomes[0] if isinstance(outcomes[0], list) else outcomes


def _require_agreement(name: str, group: Group, headers: Any) -> None:
    where = f"group {group.name!r}: aiocoll.torch.{name}"
    if others := np.flatnonzero(headers[:, _CALL] != headers[group.rank, _CALL]).tolist():
        raise MismatchError(
            f"{where} on rank {group.rank} met another operation or op on ranks {others}. "
            "Make the same call on every rank",
            {group.rank: name},
        )
    needs_grad, grad_mode = headers[:, _NEEDS_GRAD], headers[:, _GRAD_MODE]
    if needs_grad.any() and not grad_mode.all():
        modes = ["grad mode" if on else "no_grad" for on in grad_mode]
        raise MismatchError(
            f"{where} needs a gradient for ranks {np.flatnonzero(needs_grad).tolist()}, "
            f"but ranks {np.flatnonzero(grad_mode == 0).tolist()} are under no_grad. "
            "Use the same grad mode, and in backward() the same create_graph, on every rank",
            {rank: f"{name} in {mode}" for rank, mode in enumerate(modes)},
        )


def _lock(group: Group) -> threading.Lock:
    """Keeps a collective's two calls together when threads share a key."""
    return _locks.setdefault(group, threading.Lock())


def _refuse_collective(group: Group, key: Key | None) -> None:
    """Fail the collective on the other ranks, and keep this rank's count of calls in step."""
    with _lock(group):
        _refuse_call(group, key)
        _refuse_call(group, key)


def _refuse_call(group: Group, key: Key | None) -> None:
    # A call with a bad argument counts, and is withdrawn before it can match.
    with suppress(TypeError, ValueError, CollectiveError):
        group.allgather(None, key=key)
