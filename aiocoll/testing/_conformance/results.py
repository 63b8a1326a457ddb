"""Features about what operations give."""

from typing import Any

import numpy as np

from aiocoll.testing._conformance import cases
from aiocoll.testing._conformance.reference import (
    FLOATS,
    MOVABLE,
    OPS,
    assert_same,
    dtype_of,
    expect,
)
from aiocoll.testing._conformance.seat import Seat

_LISTS = (cases.allreduce_list, cases.broadcast_list)


def operations(seat: Seat) -> None:
    for index, case in enumerate(cases.CASES):
        if case not in (*_LISTS, cases.objects, cases.send):
            for seed, shape in enumerate([(), (0,), (5, 3), (2049,), (300_007,)]):
                seat.compare(case, 10 * index + seed, dtype="float32", shape=shape, layout="plain")
    seat.expecting("a barrier waits for the last rank")
    barrier = None if seat.rank == seat.last else seat.group.barrier()
    seat.group.barrier(key="later").wait()
    expect("done before the last rank came", barrier is not None and barrier.done(), False)
    seat.meet()
    expect("the result", (barrier or seat.group.barrier()).wait(), None)


def dtypes(seat: Seat) -> None:
    moves = [cases.broadcast, cases.allgather, cases.alltoall, cases.send]
    for seed, dtype in enumerate(filter(seat.arrays.has, MOVABLE)):
        seat.compare(moves[(seed + seat.n) % 4], seed, dtype=dtype, shape=(67,), layout="plain")


def reductions(seat: Seat) -> None:
    pairs = [(dtype, op) for dtype, ops in OPS.items() if seat.arrays.has(dtype) for op in ops]
    for seed, (dtype, op) in enumerate(pairs):
        # Each pair meets allreduce at both world sizes, and each of the other two at one.
        for case in cases.REDUCTIONS[0], cases.REDUCTIONS[1 + (seed + seat.n) % 2]:
            seat.compare(case, seed, dtype=dtype, op=op, shape=(131,), layout="plain")

    def allreduce(row: Any, dtype: str, op: str) -> Any:
        array = seat.arrays.make(np.asarray(row).astype(dtype_of(dtype)))
        return seat.group.allreduce(array, op).wait()

    # Vector code and its remainder loop may differ, so each rank takes every n-th element.
    mine = np.arange(131) % seat.n == seat.rank
    for dtype in filter(seat.arrays.has, FLOATS):
        for op in "min", "max":
            seat.expecting(f"a NaN on any rank wins the {op} of {dtype}")
            result = seat.arrays.read(allreduce(np.where(mine, np.nan, 1), dtype, op))
            expect("elements that are NaN", int(np.isnan(result.astype(float)).sum()), mine.size)
        seat.expecting(f"all ranks get the same bits from a sum of {dtype} that rounds")
        total = allreduce(np.random.default_rng(seat.rank).normal(size=40_001), dtype, "sum")
        for rank, row in enumerate(seat.arrays.read(seat.group.allgather(total).wait())):
            assert_same(row, seat.arrays.read(total), f"rank {rank}'s sum")
    for dtype, large in ("float16", 2048), ("bfloat16", 256):
        if dtype in FLOATS and seat.arrays.widens_halves:
            seat.expecting(f"{dtype} is summed in float32")  # In 16 bits, large + 1 is large.
            total = seat.arrays.read(allreduce(np.where(mine, large, 1), dtype, "sum"))
            assert_same(total, np.full(mine.size, large + seat.n - 1).astype(dtype_of(dtype)))


def layouts(seat: Seat) -> None:
    few: list[cases.Case] = [cases.allreduce, cases.broadcast, cases.alltoall, cases.send]
    for seed, layout in enumerate(seat.arrays.layouts):
        for case in (*few, cases.allgather):
            seat.compare(case, seed, dtype="int32", layout=layout, shape=(4, 3, 2))
    for seed, case in enumerate(cases.CASES):
        # Each rank draws its own layouts. The size is enough to be packed on another thread.
        seat.compare(case, seed, dtype="float32", shape=(190, 181))


def fused_lists(seat: Seat) -> None:
    for case in _LISTS:
        for seed in range(6):
            seat.compare(case, seed)
    seat.expecting("in a dict, a tied array counts once")
    tied, large = seat.full(1), seat.full(2, 400_000)
    seat.group.allreduce({"a": tied, "large": large, "b": tied}).wait()
    seat.holds(tied, seat.n)
    seat.holds(large, 2 * seat.n, 400_000)


def objects(seat: Seat) -> None:
    for seed in range(4):
        seat.compare(cases.objects, seed)
    seat.expecting("nested values of different sizes arrive as they were")
    values = [{"r": (rank, None, 1.5), "b": [b"x" * 70_000 * rank, "é"]} for rank in range(seat.n)]
    gathered = seat.group.allgather_object(values[seat.rank]).wait()
    expect("ranks whose object differs", [r for r, v in enumerate(values) if gathered[r] != v], [])


def messages(seat: Seat) -> None:
    group = seat.group
    for seed, shape in enumerate([(), (0,), (7,), (33, 9), (16_385,), (300_007,), (300_007,)]):
        seat.compare(cases.send, seed, dtype="int64", shape=shape, layout="plain")
    seat.expecting("messages meet by tag, first in, first out")
    after, before = (seat.rank + 1) % seat.n, (seat.rank - 1) % seat.n
    sends = [group.send(seat.full(value), after, tag=value % 2) for value in range(6)]
    for value in 1, 3, 0, 5, 2, 4:
        seat.holds(group.recv(before, tag=value % 2).wait(), value)
    for send in sends:
        send.wait()
    seat.expecting("a receive from any rank takes each message once, and names its source")
    if seat.rank:
        group.send(seat.full(seat.rank), 0, tag="any").wait()
    else:
        sources = []
        for _ in range(1, seat.n):
            receive: Any = group.recv(None, tag="any")
            seat.holds(receive.wait(), receive.source)
            sources.append(receive.source)
        expect("the sources", sorted(sources), list(range(1, seat.n)))


def ordering(seat: Seat) -> None:
    group, n = seat.group, seat.n
    counts = [100_000 if value % 5 == 0 else 5 for value in range(20)]
    seat.expecting("operations in flight meet in the order of their calls")
    futures = [group.allreduce(seat.full(value, count)) for value, count in enumerate(counts)]
    for value, future in reversed(list(enumerate(futures))):
        seat.holds(future.wait(), n * value, counts[value])

    seat.expecting("keys meet in any order, and one that waits holds up no other")
    waiting = group.allreduce(seat.full(7), key="waits") if seat.rank else None
    keys = np.random.default_rng(seat.rank).permutation(len(counts)).tolist()
    keyed = {key: group.allreduce(seat.full(key, counts[key]), key=key) for key in keys}
    for key, future in keyed.items():
        seat.holds(future.wait(), n * key, counts[key])
    seat.holds((waiting or group.allreduce(seat.full(7), key="waits")).wait(), 7 * n)


def split(seat: Seat) -> None:
    seat.expecting("a split, in reverse order, works beside its parent")
    with seat.group.split(int(seat.rank == 1 and seat.n > 2), -seat.rank) as part:
        parents = [rank for rank in part.parent_ranks or () if rank is not None]
        everyone = seat.group.allreduce(seat.full(1, 100_000))
        if seat.arrays.device:
            everyone.wait()  # Two groups at work on one GPU may deadlock.
        first = part.broadcast(seat.full(seat.rank, 100_000))
        seat.holds(first.wait(), max(parents), 100_000)
        seat.holds(everyone.wait(), seat.n, 100_000)
        seat.usable(part)
        seat.meet()


def unchecked(seat: Seat) -> None:
    seat.expecting("a group joins with check=False")
    group = seat.join(check=False).wait()
    for seed, case in enumerate(cases.CASES):
        seat.compare(case, seed, group, dtype="float32", shape=(1001,), layout="plain")
    seat.expecting("a collective that waits for a rank holds up no message")
    if seat.rank == 1:
        seat.holds(group.recv(0).wait(), 3)
    total = group.allreduce(seat.full(1))
    if seat.rank == 0:
        group.send(seat.full(3), 1).wait()
    seat.holds(total.wait(), seat.n)
    seat.meet()
    group.close().wait()
