"""CPU used by all of a rank's threads while its allreduce waits for a late peer.

It is counted from the call until just before the peer comes, and so leaves out the transfer.
"""

import asyncio
import functools
import threading
import time
from collections.abc import Awaitable, Callable

import numpy as np

from benchmarks.harness import Bench
from benchmarks.report import Row, Target, size_name

RANKS = 2
TARGET = Target("aiocoll (% of a core)", below=2)


async def percent_busy(bench: Bench, call: Callable[[], Awaitable[object]]) -> float:
    await call()  # first use may fault pages in and start threads
    await bench.group.barrier()
    lateness = 0.2 if bench.quick else 2
    if bench.group.rank == 1:
        await asyncio.sleep(lateness)
    marks = []

    def mark() -> None:
        marks.append((time.process_time(), time.perf_counter()))

    # On a thread, since MPI's call blocks this one.
    timer = threading.Timer(0.95 * lateness, mark)
    mark()
    timer.start()
    await call()
    if bench.group.rank == 1:
        timer.cancel()
        mark()
    timer.join()
    cpu, wall = np.subtract(marks[1], marks[0])
    percent = float(100 * cpu / wall)
    return await bench.group.broadcast_object(percent)


async def figures_at(bench: Bench, size: int) -> dict[str, float]:
    from mpi4py import MPI

    t = np.full(size // 4, 0, np.float32)

    async def with_mpi() -> None:
        bench.comm.Allreduce(MPI.IN_PLACE, t)

    return {
        "aiocoll (% of a core)": await percent_busy(bench, lambda: bench.group.allreduce(t)),
        "mpi4py (% of a core)": await percent_busy(bench, with_mpi),
    }


async def measure(bench: Bench):
    for size in 8, 2**24:
        yield Row(size_name(size), await figures_at(bench, size), TARGET)
    for backend in "gloo", "ucc":
        async with bench.join(backend) as group:
            t = np.full(2**22, 0, np.float32)
            percent = await percent_busy(bench, functools.partial(group.allreduce, t))
            await bench.group.barrier()
        yield Row(f"{size_name(t.nbytes)}, {backend}", {"aiocoll (% of a core)": percent}, TARGET)
