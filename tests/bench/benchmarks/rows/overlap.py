"""A 128 MiB allreduce on 2 ranks, awaited at once or left alone while rank 0 runs pure Python.

Rank 0 starts it and makes no call into aiocoll until rank 1 has its result. Then it awaits its own,
and the clock stops when both have theirs. With "a core free", rank 0's loop thread has a core to
itself, and all other threads keep to the remaining cores, in both columns: on 2 cores the two
engines share one. "Unpinned" is the usual time, and on 2 cores it leaves no core free.
"""

import contextlib
import mmap
import os
import time

from benchmarks.contenders import awaited
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, Contender, median_ms, median_ratio
from benchmarks.report import Row, Target

RANKS = 2
RATIO = "times as long"
# An operation that needs the loop thread must show as a miss, and not hang.
MOST_SECONDS = 2


def beside_python(group, t, finished: mmap.mmap) -> Contender:
    """Rank 1 counts its results in ``finished``, which rank 0 can read without a call."""

    async def on_rank_0(calls: int) -> None:
        for _ in range(calls):
            before, limit = finished[0], time.perf_counter() + MOST_SECONDS
            future = group.allreduce(t)
            while finished[0] == before and time.perf_counter() < limit:
                for _ in range(1000):
                    pass
            await future
            await group.barrier()

    async def on_rank_1(calls: int) -> None:
        for _ in range(calls):
            await group.allreduce(t)
            finished[0] = (finished[0] + 1) % 256
            await group.barrier()  # Rank 0 must not read a count that is about to change.

    return Contender("busy", on_rank_1 if group.rank else on_rank_0)


async def figures_on(bench: Bench, group, data: Doubling, finished: mmap.mmap) -> dict[str, float]:
    contenders = [awaited(group, data.t, "idle"), beside_python(group, data.t, finished)]
    times = await bench.interleave(contenders, data.prepare, data.check, data.most_calls)
    return {
        "loop idle (ms)": median_ms(times["idle"]),
        "loop busy (ms)": median_ms(times["busy"]),
        RATIO: median_ratio(times["busy"], times["idle"]),
    }


def pin_every_thread(cores: list[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


async def measure(bench: Bench):
    data = Doubling.of_size(bench.group, 2**25 if bench.quick else 2**27)
    with open(bench.scratch / "finished", "a+b") as file:
        file.truncate(1)
        finished = mmap.mmap(file.fileno(), 1)
    yield Row("unpinned", await figures_on(bench, bench.group, data, finished))

    free, *others = sorted(os.sched_getaffinity(0))
    if not others:
        return
    pin_every_thread(others)
    # Joined now, a group knows which cores its ranks have.
    async with bench.join("auto") as group:
        data.prepare()
        await group.allreduce(data.t)  # Any thread that starts on first use inherits these cores.
        if group.rank == 0:
            os.sched_setaffinity(0, [free])
        figures = await figures_on(bench, group, data, finished)
    yield Row("a core free", figures, Target(RATIO, at_most=1.3))
