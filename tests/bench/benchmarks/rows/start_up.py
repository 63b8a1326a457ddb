"""Importing and joining on 2 ranks: aiocoll against torch.distributed on Gloo.

Each rank is a fresh process with its bytecode cached, and the ranks meet through a local path. The
time runs from the first rank's first import, asyncio's included, to the last rank's join.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Bench, median_ms, median_ratio
from benchmarks.report import Row, Target

# Its one rank starts processes of its own.
RANKS = 1
SHARE = "share of torch's"
PREAMBLE = """
import sys, time
rank, path = int(sys.argv[1]), sys.argv[2]
print(time.monotonic())
"""
SCRIPTS = {
    "aiocoll": """
import asyncio, aiocoll

async def main():
    async with aiocoll.join(rank=rank, world_size=2, address=f"ipc://{path}") as group:
        print(time.monotonic())
        assert await group.allgather_object(rank) == [0, 1]

asyncio.run(main())
""",
    "torch": """
import torch.distributed as dist

dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
print(time.monotonic())
ranks = [None, None]
dist.all_gather_object(ranks, rank)
assert ranks == [0, 1]
dist.destroy_process_group()
""",
}


def seconds_to_join(name: str, path: Path) -> float:
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "0", "1":
            command = [sys.executable, "-c", PREAMBLE + SCRIPTS[name], rank, path]
            process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        printed = [process.communicate(timeout=120)[0] for process in ranks]
    if any(process.returncode for process in ranks):
        raise AssertionError(f"{name} did not join")
    # A host's processes share the monotonic clock.
    moments = [float(line) for output in printed for line in output.split()]
    return max(moments) - min(moments)


async def measure(bench: Bench):
    order = list(SCRIPTS)
    for name in order:
        seconds_to_join(name, bench.scratch / name)  # writes the bytecode, and reads the files in
    times = {name: [] for name in order}
    for number in range(1 if bench.quick else 7):
        for name in order:
            times[name].append(seconds_to_join(name, bench.scratch / f"{name}-{number}"))
        order.reverse()
    figures = {f"{name} (ms)": median_ms(each) for name, each in times.items()}
    figures[SHARE] = median_ratio(times["aiocoll"], times["torch"])
    yield Row("import and join", figures, Target(SHARE, below=0.2))
