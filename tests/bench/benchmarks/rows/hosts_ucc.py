"""Float32 sum allreduce between 2 hosts of one rank: awaited on UCC, and Open MPI's over TCP."""

from benchmarks.contenders import awaited, on_mpi
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, compare
from benchmarks.report import Row, Target, size_name

RANKS = 2
HOSTS = (0, 1)
SPEED = {2**20: 0.5, 2**24: 0.8}


async def measure(bench: Bench):
    async with bench.join("ucc") as group:
        for size, speed in SPEED.items():
            data = Doubling.of_size(bench.group, size)
            contenders = [awaited(group, data.t), on_mpi(bench, data.t, "Open MPI")]
            times = await bench.interleave(contenders, data.prepare, data.check, data.most_calls)
            yield Row(size_name(size), compare(times), Target("vs Open MPI", at_least=speed))
