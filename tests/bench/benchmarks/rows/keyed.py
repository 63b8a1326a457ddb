"""Pending keyed 8 B allreduces, shuffled differently on each of 2 ranks: the cost of each.

Every contender starts a wave of allreduces from one task, each on an array of its own, and then
waits for them all on asyncio. aiocoll awaits its futures in the order in which it made them.

MPI has no keys, and would give wrong sums in a shuffled order, so it gets the easier job: both
ranks call ``Iallreduce`` in the same order, bound to a core as mpirun has it. It is polled in two
ways, with ``asyncio.sleep(0)`` after each miss and no task or future for any request: ``Test`` on
the oldest request, and ``Testall``. Each round counts whichever was faster.
"""

import asyncio
import statistics

import numpy as np

from benchmarks.harness import Bench, Contender
from benchmarks.report import Row, Target

RANKS = 2
MANY, FEW = 10_000, 1_000


def contenders(bench: Bench, arrays: list[np.ndarray], wave: int) -> list[Contender]:
    """One call goes through all the arrays, ``wave`` at a time."""
    from mpi4py import MPI

    group, comm, in_place = bench.group, bench.comm, MPI.IN_PLACE
    rng = np.random.default_rng(group.rank)
    starts = range(0, len(arrays), wave)
    in_order = [arrays[start : start + wave] for start in starts]
    shuffled = [
        [(key, arrays[key]) for key in (start + rng.permutation(wave)).tolist()] for start in starts
    ]

    async def with_aiocoll(calls: int) -> None:
        for each in shuffled * calls:
            for future in [group.allreduce(t, key=key) for key, t in each]:
                await future

    async def with_test(calls: int) -> None:
        for each in in_order * calls:
            for request in [comm.Iallreduce(in_place, t) for t in each]:
                while not request.Test():
                    await asyncio.sleep(0)

    async def with_testall(calls: int) -> None:
        for each in in_order * calls:
            requests = [comm.Iallreduce(in_place, t) for t in each]
            while not MPI.Request.Testall(requests):
                await asyncio.sleep(0)

    return [
        Contender(f"aiocoll {wave}", with_aiocoll),
        Contender(f"Test {wave}", with_test, bound=True),
        Contender(f"Testall {wave}", with_testall, bound=True),
    ]


async def measure(bench: Bench):
    # Every array has its own value, so a wrong pairing shows.
    pattern = np.arange(1.0, MANY + 1)
    values = np.empty_like(pattern)
    arrays = list(values.reshape(MANY, 1))
    first_sum = sum(range(1, RANKS + 1))
    times = await bench.interleave(
        [*contenders(bench, arrays, FEW), *contenders(bench, arrays, MANY)],
        prepare=lambda: np.multiply(pattern, bench.group.rank + 1, out=values),
        check=lambda calls: np.array_equal(values, np.ldexp(pattern * first_sum, calls - 1)),
        most_calls=2,
    )
    each = {name: np.array(rounds) / MANY * 1e6 for name, rounds in times.items()}

    for wave in FEW, MANY:
        ours, test, testall = (each[f"{name} {wave}"] for name in ("aiocoll", "Test", "Testall"))
        figures = {
            "aiocoll (us)": statistics.median(ours),
            "mpi4py, Test (us)": statistics.median(test),
            "mpi4py, Testall (us)": statistics.median(testall),
            "cost ratio": statistics.median(ours / np.minimum(test, testall)),
        }
        target = Target("cost ratio", below=2) if wave == MANY else None
        yield Row(f"{wave:,} against mpi4py", {k: float(v) for k, v in figures.items()}, target)

    growth = float(statistics.median(each[f"aiocoll {MANY}"] / each[f"aiocoll {FEW}"]))
    yield Row(f"{MANY:,} against {FEW:,}", {"cost ratio": growth}, Target("cost ratio", below=1.5))
