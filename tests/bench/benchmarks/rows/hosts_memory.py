"""Memory that a float32 allreduce of 1 GiB adds to a rank, on 2 hosts of 2 ranks.

It is from just before the group's first allreduce to the kernel's high-water mark of resident
memory, shared pages included, on the worst rank.
"""

from benchmarks.doubling import Doubling
from benchmarks.harness import Bench
from benchmarks.report import Row, Target, size_name
from benchmarks.rows.memory import GROWTH, growth

RANKS = 4
HOSTS = (0, 0, 1, 1)


async def measure(bench: Bench):
    data = Doubling.of_size(bench.group, 2**26 if bench.quick else 2**30)
    for name in "zmq", "Gloo", "UCC":
        async with bench.join(name.lower()) as group:
            figures = {GROWTH: await growth(bench, group, data)}
        yield Row(f"{size_name(data.t.nbytes)} on {name}", figures, Target(GROWTH, at_most=64))
