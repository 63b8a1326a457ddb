"""What a very large float32 allreduce costs, on 2 ranks.

The growth is from just before the group's first allreduce to the kernel's high-water mark of
resident memory, shared pages included, on the worse rank. The two sizes take turns for the times.
"""

import dataclasses
import re
from pathlib import Path

from benchmarks.contenders import awaited
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, median_ms, median_ratio
from benchmarks.report import Row, Target, size_name

RANKS = 2
GROWTH, RATIO = "growth (MiB)", "times as long"


def status_mib(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak() -> float:
    """Bring the high-water mark down to what is resident now, and return that."""
    Path("/proc/self/clear_refs").write_text("5")
    return status_mib("VmRSS")


async def growth(bench: Bench, group, data: Doubling) -> float:
    data.prepare()
    before = reset_peak()
    await group.allreduce(data.t)
    peak = status_mib("VmHWM")
    if not data.check(1):
        raise AssertionError("aiocoll gave a wrong result")
    return await bench.worst(peak - before)


async def measure(bench: Bench):
    whole = Doubling.of_size(bench.group, 2**26 if bench.quick else 2**30)
    tenth = Doubling(bench.group, whole.t[: whole.t.size // 10])
    size = size_name(whole.t.nbytes)
    yield Row(size, {GROWTH: await growth(bench, bench.group, whole)}, Target(GROWTH, at_most=16))

    smaller = awaited(bench.group, tenth.t, "tenth")
    contenders = [
        awaited(bench.group, whole.t, "whole"),
        dataclasses.replace(smaller, prepare=tenth.prepare, check=tenth.check),
    ]
    times = await bench.interleave(contenders, whole.prepare, whole.check, whole.most_calls)
    figures = {f"{name} (ms)": median_ms(each) for name, each in times.items()}
    figures[RATIO] = median_ratio(times["whole"], times["tenth"])
    yield Row(f"{size} against a tenth of it", figures, Target(RATIO, at_most=12))
