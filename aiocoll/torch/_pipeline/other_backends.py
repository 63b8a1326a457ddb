"""Pairs a stage's operations on process groups of other backends, such as Gloo, by their scope.

Those backends pair collectives by their order alone. So the ranks first meet in an aiocoll group,
where the call's scope pairs them, and then take a number from rank 0. They start the collectives in
the order of the numbers. A message only gets a tag of its scope's own.
"""

import functools
import hashlib
import itertools
import threading
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from aiocoll import CollectiveError
from aiocoll.lowlevel import Scope, join_through_store, unscoped

_C: Any = torch._C
# torch consults this key in every call, after autograd, modes and tensor subclasses.
_KEY = _C.DispatchKey.BackendSelect
_BELOW = _C._dispatch_keyset_full_after(_KEY)
_NO_ORDER_NEEDED = {"aiocoll", "fake"}

_lock = threading.Lock()
_orders: weakref.WeakKeyDictionary[dist.ProcessGroup, "_Order"] = weakref.WeakKeyDictionary()


def watch_other_backends() -> None:
    """Intercept torch's operators from now on, if this process has a group that needs it."""
    if any(_devices_to_order(each) for each in list(dist.distributed_c10d._world.pg_map)):
        with _lock:
            _kernels()


def _devices_to_order(group: dist.ProcessGroup) -> set[str]:
    config = dist.distributed_c10d._world.pg_backend_config.get(group, "")
    pairs = (each.partition(":") for each in config.split(",") if each and group.size() > 1)
    return {device for device, _, backend in pairs if backend not in _NO_ORDER_NEEDED}


@functools.cache
def _kernels() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    for name in _C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            names = [each.name for each in operator._schema.arguments]
            if "process_group" in names:
                kernel = functools.partial(_intercept, operator, names)
                library.impl(operator, kernel, _KEY.name, with_keyset=True)  # type: ignore[no-untyped-call]
    return library


def _intercept(operator: Any, names: list[str], keys: Any, *given: Any) -> Any:
    arguments = list(given)

    def start() -> Any:
        return operator.redispatch(keys & _BELOW, *arguments)

    if (scope := Scope.current()) is None:
        return start()
    group = dist.ProcessGroup.unbox(arguments[names.index("process_group")])
    if ("cuda" if keys.has(_C.DispatchKey.CUDA) else "cpu") not in _devices_to_order(group):
        return start()
    scope.touch()
    if "tag" in names:
        index = names.index("tag")
        arguments[index] = zlib.crc32(f"{scope.name}/{arguments[index]}".encode()) >> 1
        return start()
    with _lock:
        if group not in _orders:
            _orders[group] = _Order(group)
    return _orders[group].in_turn(scope, start)


class _Order:
    """The order of the scopes' collectives in one process group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        seconds = dist.constants.default_pg_timeout.total_seconds()
        self._join = join_through_store(
            group.get_group_store(),
            f"aiocoll.torch/order of {group.group_name}",
            rank=group.rank(),
            world_size=group.size(),
            join_timeout=seconds,
            heartbeat_timeout=seconds,
        )
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._started = 0
        self._error: CollectiveError | None = None
        weakref.finalize(group, _close, self._join).atexit = False

    def in_turn(self, scope: Scope, start: Callable[[], Any]) -> Any:
        ranks = self._join.wait()
        ranks.barrier().wait()
        # Every rank passes the barrier or none does, so each must now go on even if it gives up.
        number = np.array(next(self._numbers))
        try:
            with unscoped():
                ranks.broadcast(number, key=hashlib.sha256(scope.name.encode()).hexdigest()).wait()
        except CollectiveError as error:
            self._error = error
        with self._changed:
            try:
                self._changed.wait_for(lambda: self._error or self._started == number)
                if self._error:
                    raise self._error
                return start()
            finally:
                self._started += 1
                self._changed.notify_all()


def _close(join: Any) -> None:
    """On a thread, since the collector may drop a process group during a call to aiocoll."""

    def close() -> None:
        with suppress(CollectiveError):
            join.wait().close()

    threading.Thread(target=close, name="aiocoll-close", daemon=True).start()
