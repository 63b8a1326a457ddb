"""Resident memory over a million served calls on 2 ranks, of which a tenth are abandoned.

Those end by a deadline or a cancellation, with a collective waiting and messages unread. The growth
is from the end of the first tenth of the calls, on the worse rank.
"""

from benchmarks.harness import Bench
from benchmarks.report import Row, Target
from benchmarks.served_load import memory_after

RANKS = 2
ENVIRONMENT = {"AIOCOLL_STALL_SECONDS": "600"}  # Rank 1 waits in a barrier meanwhile.
GROWTH = "growth (MiB)"


async def measure(bench: Bench):
    tenth = 1000 if bench.quick else 100_000
    (first, _), *later = await memory_after(bench.group, [tenth, 4 * tenth, 5 * tenth])
    for tenths, (resident, _) in zip((5, 10), later, strict=True):
        figures = {"resident (MiB)": resident, GROWTH: resident - first}
        figures = {name: await bench.worst(value) for name, value in figures.items()}
        yield Row(f"after {tenths * tenth:,} calls", figures, Target(GROWTH, at_most=4))
