"""Starts a differentiable collective.

Each is two calls on the group. The first gathers a header from every rank, which settles whether
the result has a gradient, and the key that pairs its backward pass. The second moves the data.
"""

import itertools
import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Self, TypedDict

import numpy as np
import torch
from torch import Tensor

from aiocoll import CollectiveError, Future, Group, MismatchError, get_group
from aiocoll.lowlevel import derive, interrupt_safe_lock, unlogged
from aiocoll.torch._autograd.graph import GraphInputs, NodePair, Present, first

Key = str | int

BACKWARD_PREFIX = "aiocoll.torch/backward/"
call_numbers = itertools.count()
_HEADER = _NUMBER, _CALL, _GRAD_MODE, _NEEDS_GRAD, _LEVEL = range(5)
_locks: weakref.WeakKeyDictionary[Group, AbstractContextManager[bool]] = weakref.WeakKeyDictionary()


class Options(TypedDict, total=False):
    """The keywords that every collective takes. ``group`` is by default ``get_group()``."""

    group: Group | None
    key: Key | None
    timeout: float | None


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
    return f"{BACKWARD_PREFIX}{number}"


class Collective:
    """One rank's part in a collective. A bad argument in its block fails it on every rank.

    ``name`` spells the call, with whatever the ranks must agree on that `Group` cannot see.
    """

    def __init__(self, name: str, options: Options) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            function = name.partition("(")[0]
            raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
        self.group = options.get("group") or get_group()
        self._name, self._key, self._timeout = name, options.get("key"), options.get("timeout")
        self._started = False
        # Keeps a collective's two calls together when threads share a key.
        self._lock = _locks.setdefault(self.group, interrupt_safe_lock())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not self._started and isinstance(error, TypeError | ValueError):
            self._refuse(self._key)

    def start(
        self,
        inputs: Sequence[Tensor],
        move: Callable[..., Future[Any]],
        backward: Callable[[Sequence[Tensor], Options], Future[Any]],
        unpack: Callable[[Any], list[Tensor]] = lambda t: [t],
        present: Present = first,
    ) -> Future[Any]:
        """``move(key=, timeout=)`` makes the group's call, and ``unpack`` lists its results.

        From their gradients, ``backward`` starts the collective that gives those of ``inputs``.
        The graph keeps it, so it must not hold the inputs.
        """
        self._started = True
        group, key, timeout, pair = self.group, self._key, self._timeout, NodePair(self._name)
        origin = GraphInputs(pair, inputs) if torch.is_grad_enabled() else None
        header = np.zeros(len(_HEADER), np.int64)
        header[_NUMBER], header[_CALL] = next(call_numbers), zlib.crc32(pair.name.encode())
        if origin is not None:
            header[_GRAD_MODE], header[_LEVEL] = True, origin.level
            header[_NEEDS_GRAD] = any(t.requires_grad for t in inputs)

        with self._lock:
            try:
                agreed = group.allgather(header, key=key, timeout=timeout)
            except (TypeError, ValueError):
                self._refuse_call(key)
                raise
            try:
                moved = move(key=key, timeout=timeout)
            except BaseException:
                unlogged(agreed)
                raise
        # A rank that made a plain call in this one's place makes no second.
        agreed.add_done_callback(lambda done: moved.withdraw() if done.exception() else None)

        def send_abort(headers: Any) -> None:
            if headers[:, _NEEDS_GRAD].any():
                self._refuse(backward_key(headers[0, _NUMBER]))

        if origin is not None:
            pair.when_dropped(agreed, send_abort)

        def finish(outcomes: list[Any]) -> Any:
            headers, results = outcomes[0], unpack(outcomes[1])
            _require_agreement(pair.name, group, headers)
            if origin is None or not headers[:, _NEEDS_GRAD].any():
                pair.send_abort = None
                return present(results)
            paired = Options(group=group, key=backward_key(headers[0, _NUMBER]), timeout=timeout)
            level = int(headers[:, _LEVEL].max())
            return origin.attach(results, level, lambda g: backward(g, paired), present)

        return derive([agreed, moved], finish)

    def _refuse(self, key: Key | None) -> None:
        """Fail the collective on the other ranks, and keep this rank's count of calls in step."""
        with self._lock:
            self._refuse_call(key)
            self._refuse_call(key)

    def _refuse_call(self, key: Key | None) -> None:
        # A call with a bad argument counts, and is withdrawn before it can match.
        with suppress(TypeError, ValueError, CollectiveError):
            self.group.allgather(None, key=key)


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
