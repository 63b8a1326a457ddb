"""Timing and checking one operation, size by size. Sizes and bus factors are as in nccl-tests."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
from rich.console import Console
from rich.progress import Progress

from aiocoll import Group
from aiocoll._arrays.dtypes import Op
from aiocoll._cli._sizes import format_size
from aiocoll._cli._workloads import Workload

# These cut an array into one piece for each rank, and are sized by the whole array.
_IN_PIECES = ("allgather", "allgatherv", "gather", "scatter", "reduce_scatter", "alltoall")


@dataclass(frozen=True)
class Measurement:
    """The figures for one size."""

    bytes: int
    count: int
    calls: int
    latency_us: float
    algbw_gb_s: float
    busbw_gb_s: float
    wrong: int


class Sweep:
    """One operation at each of ``sizes``, in bytes, for about ``seconds`` each."""

    def __init__(self, name: str, dtype: str, op: str, sizes: list[int], seconds: float) -> None:
        self.name, self.op = name, cast(Op, op) if "reduce" in name else None
        self._sizes, self._seconds = [0] if name == "barrier" else sizes, seconds
        try:
            # The workloads' reference has imported ml_dtypes, which teaches NumPy its names.
            self.dtype = np.dtype(dtype)
        except (TypeError, SyntaxError):
            raise ValueError(
                f"unknown dtype {dtype!r}; try float32, int64, or bfloat16 with ml_dtypes installed"
            ) from None

    async def check_arguments(self, group: Group) -> None:
        """Let the library refuse the dtype or the reduction, in its own words."""
        t = np.zeros(1, self.dtype)
        try:
            await (group.allreduce(t, self.op) if self.op else group.broadcast(t))
        except TypeError as error:
            raise ValueError(str(error)) from error

    async def run(self, group: Group) -> list[Measurement]:
        """Every rank gets the same figures, and rank 0 shows progress."""
        # The sizes as counts that the operation can take, without repeats.
        step = group.world_size if self.name in _IN_PIECES else 1
        steps = (max(size // self.dtype.itemsize // step, min(size, 1)) for size in self._sizes)
        counts = [count * step for count in dict.fromkeys(steps)]
        console, results = Console(stderr=True), list[Measurement]()
        hidden = group.rank != 0 or not console.is_terminal
        # Drawn only between sizes: a refreshing thread would take the GIL from the timed loop.
        with Progress(console=console, auto_refresh=False, transient=True, disable=hidden) as bar:
            task = bar.add_task("", total=len(counts))
            for done, count in enumerate(counts):
                size = format_size(count * self.dtype.itemsize)
                bar.update(task, completed=done, description=f"{self.name} {size}", refresh=True)
                try:
                    results.append(await self._measure(group, count))
                except MemoryError as error:
                    raise ValueError(f"not enough memory for arrays of {size}") from error
        return results

    async def _measure(self, group: Group, count: int) -> Measurement:
        workload, calls = Workload(group, self.name, count, self.dtype, self.op or "sum"), 1
        # Timed on zeros, which reductions in place cannot overflow. The short runs warm up.
        await _time(group, workload.call, calls)
        while (latency := await _time(group, workload.call, calls)) * calls < self._seconds / 10:
            calls *= 4
        calls = max(1, round(self._seconds / latency))
        latency = await _time(group, workload.call, calls)

        size, n = count * self.dtype.itemsize, group.world_size
        factor = {"allreduce": 2 * (n - 1) / n, **dict.fromkeys(_IN_PIECES, (n - 1) / n)}
        algbw, wrong = size / latency / 1e9, await workload.count_wrong()
        busbw = algbw * factor.get(self.name, 1)
        return Measurement(size, count, calls, latency * 1e6, algbw, busbw, wrong)


async def _time(group: Group, call: Callable[[], Awaitable[object]], calls: int) -> float:
    """Seconds a call, averaged over the ranks."""
    await group.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        await call()
    elapsed = np.array([time.perf_counter() - start])
    await group.allreduce(elapsed, "avg")
    return float(elapsed[0]) / calls
