"""torch.distributed.all_reduce of float32 between 2 hosts of one rank: "aiocoll" against "gloo"."""

from benchmarks.harness import Bench
from benchmarks.rows.process_group import against_gloo

RANKS = 2
HOSTS = (0, 1)


async def measure(bench: Bench):
    async for row in against_gloo(bench, {8: 3}):
        yield row
