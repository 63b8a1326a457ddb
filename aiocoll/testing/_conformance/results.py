"""Features about what operations give."""

from typing import Any

import numpy as np

from aiocoll._api.group import Group
from aiocoll._core.future import Future
from aiocoll.testing._conformance import cases
from aiocoll.testing._conformance.reference import (
    FLOATS,
    MOVABLE,
    OPS,
    assert_same,
    dtype_of,
    expect,
)
from aiocoll.testing._conformance.suite_rank import SuiteRank

_LISTS = (cases.allreduce_list, cases.broadcast_list)


def operations(me: SuiteRank) -> None:
    for index, case in enumerate(cases.CASES):
        if case not in (*_LISTS, cases.objects, cases.send):
            for seed, shape in enumerate([(), (0,), (5, 3), (2049,), (300_007,)]):
                me.compare(case, 10 * index + seed, dtype="float32", shape=shape, layout="plain")
    me.expecting("a barrier waits for the last rank")
    barrier = None if me.rank == me.last else me.group.barrier()
    me.group.barrier(key="later").wait()
    expect("done before the last rank came", barrier is not None and barrier.done(), False)
    me.meet()
    expect("the result", (barrier or me.group.barrier()).wait(), None)


def dtypes(me: SuiteRank) -> None:
    moves = [cases.broadcast, cases.allgather, cases.alltoall, cases.send]
    for seed, dtype in enumerate(filter(me.arrays.has, MOVABLE)):
        me.compare(moves[(seed + me.n) % 4], seed, dtype=dtype, shape=(67,), layout="plain")


def reductions(me: SuiteRank) -> None:
    pairs = [(dtype, op) for dtype, ops in OPS.items() if me.arrays.has(dtype) for op in ops]
    for seed, (dtype, op) in enumerate(pairs):
        # Each pair meets allreduce at both world sizes, and each of the other two at one.
        for case in cases.REDUCTIONS[0], cases.REDUCTIONS[1 + (seed + me.n) % 2]:
            me.compare(case, seed, dtype=dtype, op=op, shape=(131,), layout="plain")

    def allreduce(row: Any, dtype: str, op: Any) -> Any:
        array = me.arrays.make(np.asarray(row).astype(dtype_of(dtype)))
        return me.group.allreduce(array, op).wait()

    # Vector code and its remainder loop may differ, so each rank takes every n-th element.
    mine = np.arange(131) % me.n == me.rank
    for dtype in filter(me.arrays.has, FLOATS):
        for op in "min", "max":
            me.expecting(f"a NaN on any rank wins the {op} of {dtype}")
            result = me.arrays.read(allreduce(np.where(mine, np.nan, 1), dtype, op))
            expect("elements that are NaN", int(np.isnan(result.astype(float)).sum()), mine.size)
        me.expecting(f"all ranks get the same bits from a sum of {dtype} that rounds")
        total = allreduce(np.random.default_rng(me.rank).normal(size=40_001), dtype, "sum")
        for rank, row in enumerate(me.arrays.read(me.group.allgather(total).wait())):
            assert_same(row, me.arrays.read(total), f"rank {rank}'s sum")
    for dtype, large in ("float16", 2048), ("bfloat16", 256):
        if dtype in FLOATS and me.arrays.widens_halves:
            me.expecting(f"{dtype} is summed in float32")  # In 16 bits, large + 1 is large.
            total = me.arrays.read(allreduce(np.where(mine, large, 1), dtype, "sum"))
            assert_same(total, np.full(mine.size, large + me.n - 1).astype(dtype_of(dtype)))


def layouts(me: SuiteRank) -> None:
    few: list[cases.Case] = [cases.allreduce, cases.broadcast, cases.alltoall, cases.send]
    for seed, layout in enumerate(me.arrays.layouts):
        for case in (*few, cases.allgather):
            me.compare(case, seed, dtype="int32", layout=layout, shape=(4, 3, 2))
    for seed, case in enumerate(cases.CASES):
        # Each rank draws its own layouts. The size is enough to be packed on another thread.
        me.compare(case, seed, dtype="float32", shape=(190, 181))


def fused_lists(me: SuiteRank) -> None:
    for case in _LISTS:
        for seed in range(6):
            me.compare(case, seed)
    me.expecting("in a dict, a tied array counts once")
    tied, large = me.full(1), me.full(2, 400_000)
    me.group.allreduce({"a": tied, "large": large, "b": tied}).wait()
    me.holds(tied, me.n)
    me.holds(large, 2 * me.n, 400_000)


def objects(me: SuiteRank) -> None:
    for seed in range(4):
        me.compare(cases.objects, seed)
    me.expecting("nested values of different sizes arrive as they were")
    values = [{"r": (rank, None, 1.5), "b": [b"x" * 70_000 * rank, "é"]} for rank in range(me.n)]
    gathered = me.group.allgather_object(values[me.rank]).wait()
    expect("ranks whose object differs", [r for r, v in enumerate(values) if gathered[r] != v], [])


def messages(me: SuiteRank) -> None:
    group = me.group
    for seed, shape in enumerate([(), (0,), (7,), (33, 9), (16_385,), (300_007,), (300_007,)]):
        me.compare(cases.send, seed, dtype="int64", shape=shape, layout="plain")
    me.expecting("messages meet by tag, first in, first out")
    after, before = (me.rank + 1) % me.n, (me.rank - 1) % me.n
    sends = [group.send(me.full(value), after, tag=value % 2) for value in range(6)]
    for value in 1, 3, 0, 5, 2, 4:
        me.holds(group.recv(before, tag=value % 2).wait(), value)
    for send in sends:
        send.wait()
    me.expecting("a receive from any rank takes each message once, and names its source")
    if me.rank:
        group.send(me.full(me.rank), 0, tag="any").wait()
    else:
        sources = []
        for _ in range(1, me.n):
            receive: Any = group.recv(None, tag="any")
            me.holds(receive.wait(), receive.source)
            sources.append(receive.source)
        expect("the sources", sorted(sources), list(range(1, me.n)))


def ordering(me: SuiteRank) -> None:
    group, n = me.group, me.n
    counts = [100_000 if value % 5 == 0 else 5 for value in range(20)]
    me.expecting("operations in flight meet in the order of their calls")
    futures = [group.allreduce(me.full(value, count)) for value, count in enumerate(counts)]
    for value, future in reversed(list(enumerate(futures))):
        me.holds(future.wait(), n * value, counts[value])

    me.expecting("keys meet in any order, and one that waits holds up no other")
    waiting = group.allreduce(me.full(7), key="waits") if me.rank else None
    keys = np.random.default_rng(me.rank).permutation(len(counts)).tolist()
    keyed = {key: group.allreduce(me.full(key, counts[key]), key=key) for key in keys}
    for key, future in keyed.items():
        me.holds(future.wait(), n * key, counts[key])
    me.holds((waiting or group.allreduce(me.full(7), key="waits")).wait(), 7 * n)


def split(me: SuiteRank) -> None:
    me.expecting("a split, in reverse order, works beside its parent")
    with me.group.split(int(me.rank == 1 and me.n > 2), -me.rank) as part:
        parents = [rank for rank in part.parent_ranks or () if rank is not None]
        everyone = me.group.allreduce(me.full(1, 100_000))
        first = part.broadcast(me.full(me.rank, 100_000))
        me.holds(first.wait(), max(parents), 100_000)
        me.holds(everyone.wait(), me.n, 100_000)
        me.usable(part)
        me.meet()


def two_groups(me: SuiteRank) -> None:
    n, right, left = me.n, (me.rank + 1) % me.n, (me.rank - 1) % me.n

    def start(group: Group, step: int) -> tuple[Future[Any], int, int]:
        """Also what its result must hold, and how many of that."""
        count = 100_000 if step % 4 < 2 else 5
        array = me.full(step + me.rank, count)
        if step % 3 == 0:
            return group.allreduce(array, "max", key=step), step + me.last, count
        if step % 3 == 1:
            return group.broadcast(array, step % n, key=step), step + step % n, count
        sends.append(group.send(array, right, tag=step))
        return group.recv(left, tag=step), step + left, count

    me.expecting("a second group opens while the first has calls under way")
    sends: list[Future[Any]] = []
    started = [start(me.group, step) for step in range(12, 15)]
    with me.join() as other:
        me.expecting("two groups work at once, though each rank calls them in its own order")
        for step in np.random.default_rng(me.rank).permutation(12).tolist():
            started.append(start(other if step % 2 else me.group, step))
        for future, value, count in started:
            me.holds(future.wait(), value, count)
        for future in sends:
            future.wait()

        me.expecting("a call that waits for a rank holds up none of the other group")
        waiting = me.group.allreduce(me.full(1)) if me.rank else None
        me.holds(other.allreduce(me.full(2)).wait(), 2 * n)
        me.holds((waiting or me.group.allreduce(me.full(1))).wait(), n)
        me.meet()
    me.usable()


def unchecked(me: SuiteRank) -> None:
    me.expecting("a group joins with check=False")
    group = me.join(check=False).wait()
    for seed, case in enumerate(cases.CASES):
        me.compare(case, seed, group, dtype="float32", shape=(1001,), layout="plain")
    me.expecting("a collective that waits for a rank holds up no message")
    if me.rank == 1:
        me.holds(group.recv(0).wait(), 3)
    total = group.allreduce(me.full(1))
    if me.rank == 0:
        group.send(me.full(3), 1).wait()
    me.holds(total.wait(), me.n)
    me.meet()
    group.close().wait()
