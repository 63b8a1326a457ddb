"""Pending keyed 8 B allreduces, shuffled differently on each of 2 ranks: the cost of each.

Every contender starts a wave of allreduces from one task, each on an array of its own, and then
waits for them all on asyncio. aiocoll awaits its futures in the order in which it made them.

MPI has no keys, and would give wrong sums in a shuffled order, so it gets the easier job: both
ranks call ``Iallreduce`` in the same order, bound to a core as mpirun has it. It is polled in two
ways, with ``asyncio.sleep(0)`` after each miss and no task or future for any request: ``Test`` on
the oldest request, and ``Testall``. Each round counts whichever was faster.
"""

from benchmarks.harness import Bench
from benchmarks.pending import against_fewer, against_mpi, costs
from benchmarks.report import Row, Target

RANKS = 2
MANY, FEW = 10_000, 1_000


async def measure(bench: Bench):
    each = await costs(bench, [(MANY, FEW), (MANY, MANY)])
    yield Row(f"{FEW:,} against mpi4py", against_mpi(each, FEW))
    yield Row(f"{MANY:,} against mpi4py", against_mpi(each, MANY), Target("cost ratio", below=2))
    growth = against_fewer(each, MANY, FEW)
    yield Row(f"{MANY:,} against {FEW:,}", growth, Target("cost ratio", below=1.5))
