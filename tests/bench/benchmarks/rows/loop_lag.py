"""How late a 1 ms timer fires on the same event loop, on the worse of 2 ranks."""

import asyncio
import time
from collections.abc import Awaitable

import numpy as np

import aiocoll
from benchmarks.harness import Bench
from benchmarks.report import Row, Target, size_name

RANKS = 2
TICK = 0.001
TARGET = Target("p95 (ms)", below=5)


async def lateness_during(bench: Bench, work: Awaitable[None]) -> dict[str, float]:
    lateness = []
    working = True

    async def tick() -> None:
        while working:
            due = time.perf_counter() + TICK
            await asyncio.sleep(TICK)
            lateness.append((time.perf_counter() - due) * 1e3)

    ticker = asyncio.create_task(tick())
    # The timer is set before the work and read after it, so work that never yields still shows.
    await asyncio.sleep(0)
    await work
    working = False
    await ticker
    return {
        "median (ms)": await bench.worst(float(np.median(lateness))),
        "p95 (ms)": await bench.worst(float(np.percentile(lateness, 95, method="higher"))),
        "max (ms)": await bench.worst(max(lateness)),
        "ticks": -await bench.worst(-len(lateness)),
    }


async def allreduce_for(group: aiocoll.Group, t: np.ndarray, seconds: float) -> None:
    """Rank 0 says when to stop in the data itself, so the loop holds nothing but allreduces."""
    end = time.perf_counter() + seconds
    t[0] = 0
    while not t[0]:
        t[0] = group.rank == 0 and time.perf_counter() > end
        await group.allreduce(t)


async def measure(bench: Bench):
    seconds = 0.2 if bench.quick else 3
    yield Row("idle", await lateness_during(bench, asyncio.sleep(seconds / 3)))
    for backend in "shm", "gloo", "ucc":
        async with bench.join(backend) as group:
            for size in 8, 2**16, 2**25 if bench.quick else 2**28:
                t = np.full(size // 4, 0, np.float32)
                await bench.group.barrier()
                figures = await lateness_during(bench, allreduce_for(group, t, seconds))
                yield Row(f"{size_name(size)} allreduces, back to back, {backend}", figures, TARGET)
