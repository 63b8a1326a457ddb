"""For each operation that ``aiocoll bench`` times: its arrays, its call and its right answer."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

import numpy as np

from aiocoll import Group
from aiocoll._arrays.dtypes import Op
from aiocoll.testing._conformance.reference import Array, reduced

# Prime, so that data misplaced by a chunk or a vector does not look right.
_PERIOD = 251


class Workload:
    """One operation on ``count`` elements, which are all the pieces if each rank has one."""

    def __init__(self, group: Group, name: str, count: int, dtype: np.dtype[Any], op: str) -> None:
        self._group, self._name, self._dtype, self._op = group, name, dtype, cast(Op, op)
        self._count, self._piece = count, count // group.world_size
        unused = name == "scatter" and group.rank != 0
        self._input = self._zeros(0 if unused else self._piece if "gather" in name else count)
        self.call = self._bind(self._input)

    async def count_wrong(self) -> int:
        """Run once on real data, and count the wrong elements on all ranks."""
        self._input[:] = _repeat(self._period(self._group.rank), self._input.size)
        result = await self.call()
        result = np.concatenate(result) if isinstance(result, list) else result
        if (expected := self._expected()) is None:
            wrong = 0
        elif self._op == "avg":  # the one reduction that rounds
            tolerance = 1e-2 if self._dtype.itemsize <= 2 else 1e-6
            wrong = int(np.count_nonzero(~(abs(result - expected) <= tolerance * abs(expected))))
        else:
            wrong = int(np.count_nonzero(result != expected))
        return int(sum(await self._group.allgather_object(wrong)))

    def _bind(self, t: Array) -> Callable[[], Awaitable[Any]]:
        group, op, count, zeros = self._group, self._op, self._count, self._zeros
        match self._name:
            case "allreduce":
                return partial(group.allreduce, t, op)
            case "broadcast":
                return partial(group.broadcast, t)
            case "reduce":
                return partial(group.reduce, t, op=op)
            case "allgather":
                return partial(group.allgather, t, out=zeros(count), concat=True)
            case "allgatherv":
                return partial(group.allgatherv, t)
            case "gather":
                out = None if group.rank else zeros(count)
                return partial(group.gather, t, out=out, concat=True)
            case "scatter":
                return partial(group.scatter, None if group.rank else t, out=zeros(self._piece))
            case "reduce_scatter":
                return partial(group.reduce_scatter, t, op, out=zeros(self._piece))
            case "alltoall":
                return partial(group.alltoall, t, out=zeros(count))
            case "sendrecv":
                left, right = ((group.rank + step) % group.world_size for step in (-1, 1))
                return partial(_shift, group, t, zeros(count), left, right)
        return group.barrier

    def _expected(self) -> Array | None:
        rank, count, piece = self._group.rank, self._count, self._piece
        periods = [self._period(each) for each in range(self._group.world_size)]
        match self._name, rank:
            case ("allreduce", _) | ("reduce", 0):
                return _repeat(reduced(periods, self._op), count)
            case "reduce_scatter", _:
                return _repeat(reduced(periods, self._op), piece, rank * piece)
            case "broadcast" | "reduce" | "sendrecv", _:
                source = {"broadcast": 0, "reduce": rank, "sendrecv": rank - 1}[self._name]
                return _repeat(periods[source], count)
            case ("allgather" | "allgatherv", _) | ("gather", 0):
                return np.concatenate([_repeat(each, piece) for each in periods])
            case "scatter", _:
                return _repeat(periods[0], piece, rank * piece)
            case "alltoall", _:
                return np.concatenate([_repeat(each, piece, rank * piece) for each in periods])
        return None

    def _zeros(self, count: int) -> Array:
        # Written, unlike np.zeros, whose untouched pages would all be one page in the cache.
        return np.full(count, 0, self._dtype)

    def _period(self, rank: int) -> Array:
        """A rank's input repeats this: small whole numbers, exact in any order."""
        values = (-1, 1) if self._op == "prod" else (0, 1, 2, 3)
        return np.random.default_rng(rank).choice(values, _PERIOD).astype(self._dtype)


def _repeat(period: Array, count: int, start: int = 0) -> Array:
    return np.tile(np.roll(period, -start), count // _PERIOD + 1)[:count]


async def _shift(group: Group, t: Array, out: Array, left: int, right: int) -> Array:
    sent = group.send(t, right)
    await group.recv(left, out=out)
    await sent
    return out
