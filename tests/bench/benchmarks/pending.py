"""Waves of pending 8 B allreduces: keyed and shuffled in aiocoll, and in order in MPI."""

import asyncio
import dataclasses
import statistics
from collections.abc import Sequence

import numpy as np

from benchmarks.harness import Bench, Contender


def contenders(bench: Bench, arrays: list[np.ndarray], wave: int) -> list[Contender]:
    """One call goes through all the arrays, ``wave`` at a time. aiocoll's comes first."""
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


async def costs(
    bench: Bench, waves: Sequence[tuple[int, int]], without_mpi: int | None = None
) -> dict[str, np.ndarray]:
    """Each contender's microseconds for an allreduce, round by round.

    ``waves`` has pairs: the arrays in all, and in a wave. MPI leaves out waves of ``without_mpi``.
    """
    entries, counts = [], {}
    for count, wave in waves:
        # Every array has its own value, so a wrong pairing shows.
        pattern = np.arange(1.0, count + 1)
        values = np.empty_like(pattern)

        def prepare(pattern=pattern, values=values) -> None:
            np.multiply(pattern, bench.group.rank + 1, out=values)

        def check(calls: int, pattern=pattern, values=values) -> bool:
            return np.array_equal(values, np.ldexp(pattern * (1 + 2), calls - 1))

        found = contenders(bench, list(values.reshape(count, 1)), wave)
        for each in found[:1] if wave == without_mpi else found:
            entries.append(dataclasses.replace(each, prepare=prepare, check=check))
            counts[each.name] = count
    times = await bench.interleave(entries, prepare, check, most_calls=2)
    return {name: np.array(rounds) / counts[name] * 1e6 for name, rounds in times.items()}


def against_mpi(each: dict[str, np.ndarray], wave: int) -> dict[str, float]:
    ours, test, testall = (each[f"{name} {wave}"] for name in ("aiocoll", "Test", "Testall"))
    figures = {
        "aiocoll (us)": ours,
        "mpi4py, Test (us)": test,
        "mpi4py, Testall (us)": testall,
        "cost ratio": ours / np.minimum(test, testall),
    }
    return {column: float(statistics.median(rounds)) for column, rounds in figures.items()}


def against_fewer(each: dict[str, np.ndarray], many: int, few: int) -> dict[str, float]:
    ours = each[f"aiocoll {many}"]
    figures = {"aiocoll (us)": ours, "cost ratio": ours / each[f"aiocoll {few}"]}
    return {column: float(statistics.median(rounds)) for column, rounds in figures.items()}
