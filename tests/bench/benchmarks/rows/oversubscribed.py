"""Float32 sum allreduce in place, 4 ranks on 2 cores, NumPy.

No rank is bound to either core, and Open MPI yields when idle, as it does when it knows that it is
oversubscribed.
"""

from benchmarks.contenders import awaited, on_mpi
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, compare
from benchmarks.report import Row, Target, size_name

RANKS = 4
CORES = 2
ENVIRONMENT = {"OMPI_MCA_mpi_yield_when_idle": "1"}
SPEED_AGAINST_MPI = {2**16: 1, 2**24: 1.3}


async def measure(bench: Bench):
    for size, speed in SPEED_AGAINST_MPI.items():
        data = Doubling.of_size(bench.group, size)
        contenders = [awaited(bench.group, data.t), on_mpi(bench, data.t)]
        times = await bench.interleave(contenders, data.prepare, data.check, data.most_calls)
        yield Row(size_name(size), compare(times), Target("vs mpi4py", at_least=speed))
