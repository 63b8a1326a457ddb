"""A stream of float32 arrays from rank 0 to rank 1: a channel against bare ``send`` and ``recv``.

Each contender awaits one array at a time, and the reader gets a new array for each. The channel
has its default capacity.
"""

import numpy as np

from benchmarks.harness import Bench, Contender, compare
from benchmarks.report import Row, Target, size_name

RANKS = 2
SIZES = {8: None, 2**16: None, 2**20: Target("vs bare", at_least=0.9), 2**24: None}
MOST_CALLS = 2**14


async def figures_at(bench: Bench, size: int) -> dict[str, float]:
    group, array = bench.group, np.zeros(size // 4, np.float32)
    moved = []

    async def through_channel(calls: int) -> None:
        for number in range(calls):
            if group.rank == 0:
                array[-1] = number
                await channel.send(array)
            else:
                moved.append((await channel.receive())[-1] == number)

    async def bare(calls: int) -> None:
        for number in range(calls):
            if group.rank == 0:
                array[-1] = number
                await group.send(array, 1)
            else:
                moved.append((await group.recv(0))[-1] == number)

    def check(calls: int) -> bool:
        return sum(moved) == calls * group.rank

    contenders = [Contender("aiocoll", through_channel), Contender("bare", bare)]
    async with group.channel(1 - group.rank) as channel:
        return compare(await bench.interleave(contenders, moved.clear, check, MOST_CALLS))


async def measure(bench: Bench):
    for size, target in SIZES.items():
        yield Row(size_name(size), await figures_at(bench, size), target)
