"""torch.distributed.all_reduce of float32 between 2 hosts of one rank: "aiocoll" against "gloo"."""

import os

from benchmarks.harness import Bench
from benchmarks.rows.process_group import against_gloo

RANKS = 2
HOSTS = (0, 1)


def measure(bench: Bench):
    # torch's store is a file here, and so does not tell rank 0 its address.
    os.environ["MASTER_ADDR"] = bench.address.rpartition(":")[0]
    return against_gloo(bench, {8: 3})
