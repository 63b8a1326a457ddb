"""40 calls of torch.distributed.new_group on 2 ranks: the "aiocoll" backend against "gloo".

aiocoll forms a group in the background, so the second row adds one small all_reduce on each group.
"""

import os
import time

from benchmarks.harness import Bench, compare
from benchmarks.report import Row, Target

RANKS = 2
GROUPS = 40


def _held() -> tuple[int, int]:
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


async def measure(bench: Bench):
    import torch
    import torch.distributed as dist

    import aiocoll.torch  # noqa: F401

    names = ["aiocoll", "gloo"]
    made, used, held = ({name: [] for name in names} for _ in range(3))
    for turn in range(1 if bench.quick else 9):
        for name in names:
            store = (bench.scratch / f"{name}-{turn}").as_uri()
            dist.init_process_group(name, store, rank=bench.group.rank, world_size=RANKS)
            dist.barrier()
            before, start = _held(), time.perf_counter()
            groups = [dist.new_group() for _ in range(GROUPS)]
            making = time.perf_counter() - start
            for group in groups:
                dist.all_reduce(t := torch.ones(1), group=group)
                assert t.item() == RANKS
            used[name].append(await bench.worst(time.perf_counter() - start))
            made[name].append(await bench.worst(making))
            held[name] = [now - then for now, then in zip(_held(), before, strict=True)]
            dist.destroy_process_group()
            del groups, group
        names.reverse()
    yield Row("made", compare(made), Target("vs gloo", at_least=1))
    yield Row("made and used", compare(used))
    for name, (descriptors, threads) in held.items():
        yield Row(f"held on {name}", {"descriptors": descriptors, "threads": threads})
