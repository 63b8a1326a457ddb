"""Pending keyed 8 B allreduces between 2 hosts, shuffled differently on each: the cost of each.

As in the table for one host, MPI gets the easier job: ``Iallreduce`` in the same order on both
ranks, over TCP, polled from asyncio in whichever of two ways is faster.
"""

from benchmarks.harness import Bench
from benchmarks.pending import against_fewer, against_mpi, costs
from benchmarks.report import Row, Target

RANKS = 2
HOSTS = (0, 1)


async def measure(bench: Bench):
    few, many = (1_000, 6_500) if bench.quick else (10_000, 65_000)
    each = await costs(bench, [(few, few), (many, many)], without_mpi=many)
    yield Row(f"{few:,} against mpi4py", against_mpi(each, few), Target("cost ratio", at_most=1))
    growth = against_fewer(each, many, few)
    yield Row(f"{many:,} against {few:,}", growth, Target("cost ratio", at_most=1.5))
