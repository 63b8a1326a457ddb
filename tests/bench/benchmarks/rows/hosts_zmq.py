"""Float32 sum allreduce on zmq between 2 hosts of one rank; "vs" is how many times faster it is.

zmq encrypts all the data, and torch's Gloo none.
"""

from benchmarks.contenders import awaited, on_torch
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, compare
from benchmarks.report import Row, Target, size_name

RANKS = 2
HOSTS = (0, 1)
SPEED_AGAINST_TORCH = {2**20: None, 2**24: 0.25}
TORCH = "torch Gloo"


async def measure(bench: Bench):
    async with bench.join("zmq") as group:
        for size, speed in SPEED_AGAINST_TORCH.items():
            data = Doubling.of_size(group, size)
            contenders = [awaited(group, data.t), on_torch(bench, data.t, TORCH)]
            times = await bench.interleave(contenders, data.prepare, data.check, data.most_calls)
            target = Target(f"vs {TORCH}", at_least=speed) if speed else None
            yield Row(size_name(size), compare(times), target)
