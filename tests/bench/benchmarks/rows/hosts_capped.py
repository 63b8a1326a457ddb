"""Keyed 8 B allreduces during one of 256 MiB, between 2 hosts whose link is capped at 1 Gbit/s.

A small call is made every 10 ms for as long as the large one runs. Its time is from the later
rank's call to the later rank's result. The share is that of the slowest one in a transfer.
"""

import asyncio
import statistics
import time

import numpy as np

from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, median_ms, median_ratio
from benchmarks.report import Row, Target

RANKS = 2
HOSTS = (0, 1)
RATE = "1gbit"
PAUSE = 0.01
SHARE = "share of the transfer (%)"


async def transfer(group, data: Doubling) -> tuple[float, np.ndarray]:
    """The seconds of the large call and of each small one. Both hosts read the same clock."""
    data.prepare()
    await group.barrier()
    spans, ended = [], []
    began, large = time.monotonic(), group.allreduce(data.t, key="large")
    large.add_done_callback(lambda _: ended.append(time.monotonic()))
    ranks_done = np.zeros(1)
    while ranks_done[0] < RANKS:
        await asyncio.sleep(PAUSE)
        ranks_done[0], start = len(ended), time.monotonic()
        await group.allreduce(ranks_done, key="small")
        spans.append((start, time.monotonic()))
    await large
    assert data.check(1), "the large call gave a wrong result"
    starts, ends = (await group.allreduce(np.array([(began, *ended), *spans]), "max")).T
    return float(ends[0] - starts[0]), (ends - starts)[1:]


async def measure(bench: Bench):
    size, rounds = (2**25, 1) if bench.quick else (2**28, 3)
    data = Doubling.of_size(bench.group, size)
    async with bench.join("gloo") as gloo, bench.join("ucc") as ucc:
        groups = {"Gloo": gloo, "UCC": ucc}
        seen = {name: [] for name in groups}
        for _ in range(rounds):
            for name, group in groups.items():
                seen[name].append(await transfer(group, data))
    for name, transfers in seen.items():
        large, small = zip(*transfers, strict=True)
        slowest = [float(each.max()) for each in small]
        figures = {
            "transfer (ms)": median_ms(large),
            "small call, median (ms)": float(statistics.median(np.concatenate(small))) * 1e3,
            "slowest (ms)": median_ms(slowest),
            SHARE: 100 * median_ratio(slowest, large),
        }
        yield Row(name, figures, Target(SHARE, below=5))
