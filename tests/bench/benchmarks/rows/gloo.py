"""Float32 sum allreduce on Gloo, 2 ranks: awaited, and torch's own blocking call."""

from benchmarks.contenders import awaited, on_torch
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, compare
from benchmarks.report import Row, Target, size_name

RANKS = 2
MOST_TIME = {8: None, 2**16: None, 2**24: 1.15}


async def measure(bench: Bench):
    async with bench.join("gloo") as group:
        for size, most in MOST_TIME.items():
            data = Doubling.of_size(bench.group, size)
            contenders = [awaited(group, data.t), on_torch(bench, data.t, "torch")]
            times = await bench.interleave(contenders, data.prepare, data.check, data.most_calls)
            target = Target("vs torch", at_least=1 / most) if most else None
            yield Row(size_name(size), compare(times), target)
