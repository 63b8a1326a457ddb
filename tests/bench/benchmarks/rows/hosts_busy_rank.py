"""An 8 B round trip between ranks 1 and 2, on 2 hosts, while rank 0 is idle or computes.

Rank 0 orders every call of the group, and shares its host with rank 1. When it computes without the
GIL it only takes a core, so that row shows what the machine costs, and the other adds the GIL.
"""

import functools
import hashlib
import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np

from benchmarks.harness import Bench, Contender, median_ratio
from benchmarks.report import Row, Target

RANKS = 3
HOSTS = (0, 0, 1)
RATIO = "times as long"
MOST_CALLS = 100_000
# A call that needs rank 0's loop must show as a miss, and not hang.
MOST_SECONDS = 2


def in_python() -> None:
    for _ in range(1000):
        pass


WORK = {
    "idle": None,
    "computes in Python": in_python,
    "computes without the GIL": functools.partial(hashlib.pbkdf2_hmac, "sha256", b"", b"", 500),
}


async def measure(bench: Bench):
    group, t, loops = bench.group, np.zeros(1), itertools.count(1)
    # Rank 1 counts its loops in a file, which rank 0 can read without a call.
    with open(bench.scratch / "finished", "a+b") as file:
        file.truncate(8)
        finished = np.memmap(file, np.int64, "r+")

    async def repeat(work: Callable[[], object] | None, calls: int) -> None:
        loop, limit = next(loops), time.perf_counter() + MOST_SECONDS
        if group.rank == 0:
            while work and finished[0] < loop and time.perf_counter() < limit:
                work()
        elif group.rank == 1:
            for _ in range(calls):
                await group.send(t, 2)
                await group.recv(2, out=t)
            finished[0] = loop
        else:
            for _ in range(calls):
                await group.recv(1, out=t)
                t[0] += 1
                await group.send(t, 1)

    times = await bench.interleave(
        [Contender(name, functools.partial(repeat, work)) for name, work in WORK.items()],
        prepare=lambda: t.fill(0),
        check=lambda calls: group.rank == 0 or t[0] == calls,
        most_calls=MOST_CALLS,
    )
    for name, work in WORK.items():
        figures = {
            "round trip (us)": statistics.median(times[name]) * 1e6,
            RATIO: median_ratio(times[name], times["idle"]),
        }
        target = Target(RATIO, at_most=2) if work is in_python else None
        yield Row(f"rank 0 {'is ' * (not work)}{name}", figures, target)
