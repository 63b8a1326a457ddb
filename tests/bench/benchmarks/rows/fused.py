"""Float32 sum of many NumPy arrays, 2 ranks: one allreduce of the list against an MPI call each."""

import numpy as np

from benchmarks.contenders import awaited
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, Contender, compare
from benchmarks.report import Row, Target, size_name

RANKS = 2
COUNT, SIZE = 1_000, 2**12


async def measure(bench: Bench):
    from mpi4py import MPI

    comm, in_place = bench.comm, MPI.IN_PLACE
    data = Doubling.of_size(bench.group, COUNT * SIZE)
    pieces = np.split(data.t, COUNT)
    # Copies, because views that adjoin could be summed as one array.
    arrays = [piece.copy() for piece in pieces]

    async def with_mpi(calls: int) -> None:
        for _ in range(calls):
            for t in arrays:
                comm.Allreduce(in_place, t)

    def prepare() -> None:
        data.prepare()
        for t, piece in zip(arrays, pieces, strict=True):
            t[:] = piece

    def check(calls: int) -> bool:
        np.concatenate(arrays, out=data.t)
        return data.check(calls)

    contenders = [awaited(bench.group, arrays), Contender("mpi4py", with_mpi, bound=True)]
    times = await bench.interleave(contenders, prepare, check, data.most_calls)
    case = f"{COUNT:,} arrays of {size_name(SIZE)}"
    yield Row(case, compare(times), Target("vs mpi4py", at_least=2))
