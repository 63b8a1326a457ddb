"""Pairs a stage's operations on process groups of other backends, such as Gloo, by their scope.

Those backends pair collectives by their order alone. So the ranks first meet in an aiocoll group,
where the call's scope pairs them, and then take a number from rank 0. They start the collectives in
the order of the numbers. A message only gets a tag of its scope's own.
"""

import functools
import threading
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from aiocoll import CollectiveError, Group, Join
from aiocoll.lowlevel import ThreadScope, interrupt_safe_lock, join_through_store, once
from aiocoll.torch._kernels import intercept
from aiocoll.torch._pipeline.turns import Turns

_C: Any = torch._C
_NO_ORDER_NEEDED = {"aiocoll", "fake"}

_lock = interrupt_safe_lock()
_orders: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[Join[Group], Turns]]
_orders = weakref.WeakKeyDictionary()


def watch_other_backends() -> None:
    """Intercept torch's operators from now on, if this process has a group that needs it."""
    if any(_devices_to_order(each) for each in list(dist.distributed_c10d._world.pg_map)):
        _add_kernels()


def _devices_to_order(group: dist.ProcessGroup) -> set[str]:
    config = dist.distributed_c10d._world.pg_backend_config.get(group, "")
    pairs = (each.partition(":") for each in config.split(",") if each and group.size() > 1)
    return {device for device, _, backend in pairs if backend not in _NO_ORDER_NEEDED}


@once
def _add_kernels() -> None:
    for full_name in _C._dispatch_get_all_op_names():
        if (name := full_name.removeprefix("c10d::")) != full_name:
            names = [each.name for each in getattr(torch.ops.c10d, name).default._schema.arguments]
            if "process_group" in names:
                intercept(name, functools.partial(_kernel, names))


def _kernel(names: list[str], proceed: Callable[..., Any], keys: Any, *given: Any) -> Any:
    arguments = list(given)

    def start() -> Any:
        return proceed(keys, *arguments)

    if (scope := ThreadScope.current()) is None:
        return start()
    group = dist.ProcessGroup.unbox(arguments[names.index("process_group")])
    if ("cuda" if keys.has(_C.DispatchKey.CUDA) else "cpu") not in _devices_to_order(group):
        return start()
    scope.touch()
    if "tag" in names:
        index = names.index("tag")
        arguments[index] = zlib.crc32(f"{scope.name}/{arguments[index]}".encode()) >> 1
        return start()
    with _order(group)[1].taken(ranks_of(group), scope):
        return start()


def ranks_of(group: dist.ProcessGroup) -> Group:
    """An aiocoll group of the same ranks. The first call waits until all of them have made it."""
    return _order(group)[0].wait()


def _order(group: dist.ProcessGroup) -> tuple[Join[Group], Turns]:
    with _lock:
        if group not in _orders:
            seconds = dist.constants.default_pg_timeout.total_seconds()
            join = join_through_store(
                group.get_group_store(),
                f"aiocoll.torch/order of {group.group_name}",
                rank=group.rank(),
                world_size=group.size(),
                join_timeout=seconds,
                heartbeat_timeout=seconds,
            )
            weakref.finalize(group, _close, join).atexit = False
            _orders[group] = join, Turns("turn of a collective")
        return _orders[group]


def _close(join: Any) -> None:
    """On a thread, since the collector may drop a process group during a call to aiocoll."""

    def close() -> None:
        with suppress(CollectiveError):
            join.wait().close()

    threading.Thread(target=close, name="aiocoll-close", daemon=True).start()
