"""For each operation that ``aiocoll bench`` times: its arrays, its call and its right answer.

Sizes and bus factors are those of nccl-tests: an operation that cuts an array into one piece for
each rank is sized by the whole array.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from aiocoll import Group

Array: TypeAlias = NDArray[Any]

# Prime, so that data misplaced by a chunk or a vector does not look right.
_PERIOD = 251
_REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@dataclass(frozen=True)
class Data:
    """Every rank's input of ``count`` elements: small whole numbers, exact in any order."""

    group: Group
    count: int
    dtype: np.dtype[Any]
    op: str

    @property
    def piece(self) -> int:
        return self.count // self.group.world_size

    def zeros(self, count: int) -> Array:
        # Written, unlike np.zeros, whose untouched pages would all be one page in the cache.
        return np.full(count, 0, self.dtype)

    def of(self, rank: int, count: int, start: int = 0) -> Array:
        return _repeat(self._period(rank), count, start)

    def pieces(self, start: int = 0) -> Array:
        return np.concatenate([self.of(r, self.piece, start) for r in range(self.group.world_size)])

    def reduced(self, count: int, start: int = 0) -> Array:
        periods = np.stack([self._period(rank) for rank in range(self.group.world_size)])
        exact = self.dtype if self.dtype.kind in "biuc" else np.dtype(np.float64)
        result = _REDUCERS[self.op].reduce(periods.astype(exact), dtype=exact)
        if self.op == "avg":
            result = result / self.group.world_size
        return _repeat(result.astype(self.dtype), count, start)

    def _period(self, rank: int) -> Array:
        values = (-1, 1) if self.op == "prod" else (0, 1, 2, 3)
        period: Array = np.random.default_rng(rank).choice(values, _PERIOD)
        return period.astype(self.dtype)


def _repeat(period: Array, count: int, start: int) -> Array:
    return np.tile(np.roll(period, -start), count // _PERIOD + 1)[:count]


@dataclass(frozen=True)
class Workload:
    """A call to time. It resolves to ``expected()`` if ``source`` held ``Data.of(rank)``."""

    source: Array
    call: Callable[[], Awaitable[Any]]
    expected: Callable[[], Array | None]


def _allreduce(group: Group, data: Data) -> Workload:
    t = data.zeros(data.count)
    return Workload(t, partial(group.allreduce, t, data.op), lambda: data.reduced(data.count))


def _broadcast(group: Group, data: Data) -> Workload:
    t = data.zeros(data.count)
    return Workload(t, partial(group.broadcast, t), lambda: data.of(0, data.count))


def _reduce(group: Group, data: Data) -> Workload:
    t = data.zeros(data.count)
    return Workload(
        t,
        partial(group.reduce, t, op=data.op),
        lambda: data.of(group.rank, data.count) if group.rank else data.reduced(data.count),
    )


def _allgather(group: Group, data: Data) -> Workload:
    t, out = data.zeros(data.piece), data.zeros(data.count)
    return Workload(t, partial(group.allgather, t, out=out, concat=True), data.pieces)


def _allgatherv(group: Group, data: Data) -> Workload:
    t = data.zeros(data.piece)
    return Workload(t, partial(group.allgatherv, t), data.pieces)


def _gather(group: Group, data: Data) -> Workload:
    t, out = data.zeros(data.piece), None if group.rank else data.zeros(data.count)
    return Workload(
        t,
        partial(group.gather, t, out=out, concat=True),
        lambda: None if group.rank else data.pieces(),
    )


def _scatter(group: Group, data: Data) -> Workload:
    t, out = data.zeros(0 if group.rank else data.count), data.zeros(data.piece)
    return Workload(
        t,
        partial(group.scatter, None if group.rank else t, out=out),
        lambda: data.of(0, data.piece, group.rank * data.piece),
    )


def _reduce_scatter(group: Group, data: Data) -> Workload:
    t, out = data.zeros(data.count), data.zeros(data.piece)
    return Workload(
        t,
        partial(group.reduce_scatter, t, data.op, out=out),
        lambda: data.reduced(data.piece, group.rank * data.piece),
    )


def _alltoall(group: Group, data: Data) -> Workload:
    t, out = data.zeros(data.count), data.zeros(data.count)
    return Workload(
        t, partial(group.alltoall, t, out=out), lambda: data.pieces(group.rank * data.piece)
    )


def _sendrecv(group: Group, data: Data) -> Workload:
    t, out = data.zeros(data.count), data.zeros(data.count)
    left, right = (group.rank - 1) % group.world_size, (group.rank + 1) % group.world_size

    async def shift() -> Array:
        sent = group.send(t, right)
        await group.recv(left, out=out)
        await sent
        return out

    return Workload(t, shift, lambda: data.of(left, data.count))


def _barrier(group: Group, data: Data) -> Workload:
    return Workload(data.zeros(0), group.barrier, lambda: None)


@dataclass(frozen=True)
class Operation:
    """How to prepare one kind of collective, and to work out its bus bandwidth."""

    prepare: Callable[[Group, Data], Workload]
    bus_factor: Callable[[int], float]
    in_pieces: bool = False
    reduces: bool = False


def _all_but_own(n: int) -> float:
    return (n - 1) / n


OPERATIONS = {
    "allreduce": Operation(_allreduce, lambda n: 2 * _all_but_own(n), reduces=True),
    "broadcast": Operation(_broadcast, lambda n: 1),
    "reduce": Operation(_reduce, lambda n: 1, reduces=True),
    "allgather": Operation(_allgather, _all_but_own, in_pieces=True),
    "allgatherv": Operation(_allgatherv, _all_but_own, in_pieces=True),
    "gather": Operation(_gather, _all_but_own, in_pieces=True),
    "scatter": Operation(_scatter, _all_but_own, in_pieces=True),
    "reduce_scatter": Operation(_reduce_scatter, _all_but_own, in_pieces=True, reduces=True),
    "alltoall": Operation(_alltoall, _all_but_own, in_pieces=True),
    "sendrecv": Operation(_sendrecv, lambda n: 1),
    "barrier": Operation(_barrier, lambda n: 0),
}
REDUCTIONS = tuple(_REDUCERS)
