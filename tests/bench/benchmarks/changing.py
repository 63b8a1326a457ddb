"""Inputs that change between calls, and rows that time a call in both forms."""

from collections.abc import Awaitable, Callable

import numpy as np

from benchmarks.doubling import PERIOD
from benchmarks.harness import Bench, Contender, compare

MOST_CALLS = 100_000

Loop = Callable[[int], Awaitable[None]]


class Changing:
    """This rank's float32 input ``t``, and what every rank's holds."""

    def __init__(self, group, count: int) -> None:
        pattern = np.resize(np.arange(1, PERIOD + 1, dtype=np.float32), count)
        self._first = np.stack([pattern + PERIOD * rank for rank in range(group.world_size)])
        self._rank = group.rank
        self._writes = 0
        self.t = np.empty(count, np.float32)

    def reset(self) -> None:
        self.t[:], self._writes = self._first[self._rank], 0

    def write(self) -> None:
        self.t += 1
        self._writes += 1

    def of_all_ranks(self) -> np.ndarray:
        return self._first + self._writes


async def in_both_forms(
    bench: Bench,
    ours: Loop,
    theirs: Loop,
    prepare: Callable[[], None],
    check: Callable[[int], bool],
    write: Callable[[], None],
) -> dict[str, float]:
    """The figures with the input written before each call, then the ratio without that."""
    contenders = [Contender("aiocoll", ours), Contender("mpi4py", theirs, bound=True)]
    arguments = contenders, prepare, check, MOST_CALLS, write
    written = compare(await bench.interleave(*arguments, singly=True))
    unchanged = compare(await bench.interleave(*arguments))
    return written | {"vs mpi4py, input unchanged": unchanged["vs mpi4py"]}
