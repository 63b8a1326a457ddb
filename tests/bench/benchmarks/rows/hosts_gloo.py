"""Float32 sum allreduce on Gloo between 2 hosts of one rank, against torch's own blocking call."""

from benchmarks.contenders import awaited, on_torch
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, compare
from benchmarks.report import Row, Target, size_name

RANKS = 2
HOSTS = (0, 1)
SIZE, SPEED_AGAINST_TORCH = 2**24, 0.95
TORCH = "torch Gloo"


async def measure(bench: Bench):
    async with bench.join("gloo") as group:
        data = Doubling.of_size(group, SIZE)
        contenders = [awaited(group, data.t), on_torch(bench, data.t, TORCH)]
        times = await bench.interleave(contenders, data.prepare, data.check, data.most_calls)
        target = Target(f"vs {TORCH}", at_least=SPEED_AGAINST_TORCH)
        yield Row(size_name(SIZE), compare(times), target)
