"""Building blocks for integrations that introduce ranks, or make futures, themselves."""

import math
import os
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from aiocoll._api.group import Group
from aiocoll._api.joining import HEARTBEAT, join_as_guest, join_at, join_subgroup
from aiocoll._api.pending_join import Join
from aiocoll._api.thread_scopes import ThreadScope, ThreadScopes, unscoped
from aiocoll._arrays.dtypes import NativeOp, Op, storage_of
from aiocoll._core.batches import batch
from aiocoll._core.derived import derive
from aiocoll._core.dynamo import exclude_from_compile
from aiocoll._core.errors import RankTakenError
from aiocoll._core.future import Future, Promise, unlogged
from aiocoll._core.locks import interrupt_safe_lock
from aiocoll._core.once import once
from aiocoll._core.shared_wait import SharedWait
from aiocoll._core.validation import check_integer, check_name, check_seconds, check_timeout
from aiocoll._launch.environment import discover
from aiocoll._launch.launchers.reserving import reserve_address, socket_scope
from aiocoll._launch.launchers.store import SharedStore
from aiocoll._native import convert
from aiocoll._runtime.base_operation import BaseOperation

__all__ = [
    "NativeOp",
    "Op",
    "Promise",
    "RankTakenError",
    "SharedWait",
    "ThreadScope",
    "ThreadScopes",
    "batch",
    "check_integer",
    "check_timeout",
    "convert_floats",
    "derive",
    "exclude_from_compile",
    "interrupt_safe_lock",
    "join_as_guest",
    "join_subgroup",
    "join_through_store",
    "once",
    "reserve_address",
    "set_timeout",
    "socket_scope",
    "storage_of",
    "unlogged",
    "unscoped",
    "wait_name_lost",
]


def join_through_store(
    store: Any,
    name: str,
    *,
    rank: int,
    world_size: int,
    join_timeout: float = 300,
    heartbeat_timeout: float = HEARTBEAT,
) -> Join[Group]:
    """Start joining a group whose ranks share a ``torch.distributed`` store.

    The variables for rank, size, address and token are ignored.

    Args:
        store: Such as a ``TCPStore``. Its ranks make the same groups, in the same order.
        name, rank, world_size, join_timeout, heartbeat_timeout: As for `aiocoll.join`.

    Raises:
        RendezvousError: The group could not form.
    """
    check_name(name)
    advice = "Every rank must make the same groups, in the same order"
    shared = SharedStore(lambda _: store, "aiocoll", os.environ.get("MASTER_ADDR", ""), advice)
    place = replace(discover(rank, world_size, shared), token=None, advice="")
    return join_at(name, place, join_timeout, heartbeat_timeout)


def wait_name_lost(group: Group) -> Future[None]:
    """Wait until the rendezvous may let a second group with ``rank="auto"`` take this one's name.

    That is when this rank's connection to it has ended, or has been silent for the group's
    ``heartbeat_timeout``, and at most 10 s. With 5 s or less, this rank is the first to know.

    Args:
        group: Rank 0 of a group that was formed with ``rank="auto"``.

    Raises:
        ValueError: It is another rank, or another kind of group.
    """
    if (hold := group._runtime.control.hold_on_name) is None:
        raise ValueError('only rank 0 of a group that was formed with rank="auto" holds its name')
    lost: Promise[None] = Promise()
    hold.get_loop().call_soon_threadsafe(hold.add_done_callback, lambda _: lost.set_result(None))
    return lost


def set_timeout(future: Future[Any], timeout: float) -> None:
    """Give an operation that was started without a deadline one, counted from now.

    Args:
        future: What one of a group's operations returned. One that is done is left alone.
        timeout: Seconds.

    Raises:
        TypeError: It is another kind of future.
    """
    if not isinstance(future, BaseOperation):
        raise TypeError(f"a group's operation is needed, not {type(future).__name__}")
    if (seconds := check_seconds(timeout, "timeout")) != math.inf and not future.done():
        future._set_deadline(seconds)


def convert_floats(source: NDArray[Any], target: NDArray[Any], half: str) -> None:
    """Copy between float32 and a 16-bit float, rounding as torch does, without the GIL.

    Args:
        source, target: Contiguous arrays of one size. Any dtype may hold the 16-bit elements.
        half: What those are: ``"float16"`` or ``"bfloat16"``.

    Raises:
        ValueError: The arrays, or ``half``, are not as above.
    """
    if half not in ("float16", "bfloat16") or "float32" not in (source.dtype, target.dtype):
        raise ValueError("one array must be float32, and half must be 'float16' or 'bfloat16'")
    convert(source, target, half)
