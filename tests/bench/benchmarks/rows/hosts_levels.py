"""32 MiB of float32 on 2 hosts of 4 ranks, whose links are capped at 1 Gbit/s.

"vs" is how many times faster aiocoll is. zmq encrypts, and the others do not.
"""

import time
from contextlib import AsyncExitStack

import numpy as np

from benchmarks.harness import Bench, median_ms, median_ratio
from benchmarks.report import Row, Target

RANKS = 8
HOSTS = (0, 0, 0, 0, 1, 1, 1, 1)
RATE = "1gbit"
NAMES = {"zmq": "zmq", "gloo": "Gloo", "ucc": "UCC"}
TORCH = "torch Gloo"
# Each collective's arguments, from a row for each rank and one row; and torch's name for it.
CALLS = {
    "allreduce": ("all_reduce", lambda rows, row: (rows,)),
    "broadcast": ("broadcast", lambda rows, row: (rows, 0)),
    "allgather": ("all_gather_single", lambda rows, row: (rows, row)),
    "reduce_scatter": ("reduce_scatter_single", lambda rows, row: (row, rows)),
}
SUM = RANKS * (RANKS + 1) // 2
EXPECTED = {"broadcast": 1, "allgather": np.arange(1, RANKS + 1)[:, None]}


async def seconds_of(bench: Bench, kind: str, group, rows: np.ndarray, row: np.ndarray) -> float:
    """From the last rank's start to the last rank's end. With no group, on torch."""
    import torch

    rows[:] = row[:] = bench.group.rank + 1
    name, arrange = CALLS[kind]
    await bench.group.barrier()
    start = time.monotonic()
    if group is None:
        getattr(bench.gloo, name)(*arrange(torch.from_numpy(rows).view(-1), torch.from_numpy(row)))
    elif kind in ("allreduce", "broadcast"):
        await getattr(group, kind)(*arrange(rows, row))
    elif kind == "allgather":
        await group.allgather(row, out=rows)
    else:
        await group.reduce_scatter(rows, out=row[None])
    start, end = await bench.group.allreduce(np.array([start, time.monotonic()]), "max")
    result = row if kind == "reduce_scatter" else rows
    assert (result == EXPECTED.get(kind, SUM)).all(), f"{kind} gave a wrong result"
    return float(end - start)


async def measure(bench: Bench):
    count, rounds = (2**15, 1) if bench.quick else (2**20, 4)
    rows, row = np.empty((RANKS, count), "f4"), np.empty(count, "f4")
    async with AsyncExitStack() as stack:
        groups = {NAMES[each]: await stack.enter_async_context(bench.join(each)) for each in NAMES}
        for kind in CALLS:
            times = {name: [] for name in (*groups, TORCH)}
            for _ in range(1 + rounds):
                for name, each in times.items():
                    each.append(await seconds_of(bench, kind, groups.get(name), rows, row))
            theirs = times[TORCH][1:]  # The first round warms up.
            for name in groups:
                figures = {
                    "aiocoll (ms)": median_ms(times[name][1:]),
                    f"{TORCH} (ms)": median_ms(theirs),
                    f"vs {TORCH}": median_ratio(theirs, times[name][1:]),
                }
                yield Row(f"{kind} on {name}", figures, Target(f"vs {TORCH}", at_least=1.5))
