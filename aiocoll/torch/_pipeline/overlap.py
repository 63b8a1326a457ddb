"""Fails passes that overlap in a stage which keeps a call's state in itself."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from aiocoll.lowlevel import interrupt_safe_lock

State = dict[tuple[int, str], tuple[Callable[[], object], int]]
"""For each holder's id and variable's name, its array (weakly) and how often that was written."""

# Between their collectives, these keep buckets or gathered parameters where no attribute shows.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel"),
    ("torch.distributed.fsdp", "FSDPModule"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel"),
)
# Statistics that any order of passes may update, and weights that each pass derives anew.
_HARMLESS = {"running_mean", "running_var", "num_batches_tracked", "weight"}
_REMEDY = (
    "Give its Pipeline stage_group=, the ranks that share the stage, so that they agree on an "
    "order and no passes overlap; or give all calls one key"
)


class OverlapCheck:
    """Looks at ``stage`` only when a pass begins while another waits inside it."""

    def __init__(self, stage: object) -> None:
        self._stage = stage
        self._lock = interrupt_safe_lock()
        self._inside: dict[object, State | None] = {}  # The state when each first had company.

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = object()
        with self._lock:
            if (state := _state(self._stage) if self._inside else None) is not None:
                self._inside = {k: state if v is None else v for k, v in self._inside.items()}
            self._inside[token] = state
        try:
            yield
        finally:
            with self._lock:
                before = self._inside.pop(token)
        if before is not None:
            for place, (array, writes) in _state(self._stage).items():
                old = before.get(place)
                if old is None or old[0]() is not array() or old[1] != writes:
                    raise RuntimeError(
                        f"the stage changed {place[1]!r} while two calls were inside it. {_REMEDY}"
                    )


def _state(stage: object) -> State:
    wrappers = tuple(getattr(sys.modules[m], name) for m, name in _WRAPPERS if m in sys.modules)
    state: State = {}
    holders, seen = [stage], {id(stage)}
    while holders:
        holder = holders.pop()
        if isinstance(holder, wrappers):
            raise RuntimeError(f"two calls cannot be inside {type(holder).__name__}. {_REMEDY}")
        for name, value in _variables(holder).items():
            if isinstance(value, torch.Tensor | np.ndarray):
                if name not in _HARMLESS:
                    state[id(holder), name] = weakref.ref(value), _writes(value)
            elif callable(value) and not isinstance(value, type) and id(value) not in seen:
                seen.add(id(value))
                holders.append(value)
    return state


def _variables(holder: Any) -> dict[str, Any]:
    """Lists and dicts are left closed, since that is where a stage keeps each request's cache."""
    found = dict(getattr(holder, "__dict__", {}))
    if isinstance(holder, torch.nn.Module):
        found.update([*holder._buffers.items(), *holder._modules.items()])
    elif isinstance(holder, MethodType):
        found = _variables(holder.__self__) | {"self": holder.__self__}
    elif isinstance(holder, partial):
        found |= {str(i): each for i, each in enumerate((holder.func, *holder.args))}
    elif isinstance(holder, FunctionType):
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is unbound.
                found[name] = cell.cell_contents
        for name in holder.__code__.co_names:
            if isinstance(value := holder.__globals__.get(name), torch.nn.Module):
                found[name] = value
    return found


def _writes(array: Any) -> int:
    # An optimizer may step on another thread, and the others have no count.
    if isinstance(array, np.ndarray) or array.requires_grad or array.is_inference():
        return 0
    return int(array._version)
