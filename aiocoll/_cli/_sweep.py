"""Timing and checking one operation, size by size."""

from __future__ import annotations

import contextlib
import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from aiocoll._cli._sizes import format_size
from aiocoll._cli._workloads import OPERATIONS, Data, Workload

if TYPE_CHECKING:
    from aiocoll import Group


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


@dataclass(frozen=True)
class Report:
    """What was timed, and its figures for every size."""

    operation: str
    op: str | None
    dtype: str
    backend: str
    world_size: int
    results: list[Measurement]


class Sweep:
    """One operation at each of ``sizes``, in bytes, for about ``seconds`` each."""

    def __init__(
        self, operation: str, dtype: str, op: str, sizes: Sequence[int], seconds: float
    ) -> None:
        self._name = operation
        self._operation = OPERATIONS[operation]
        self._dtype = _find_dtype(dtype)
        self._op = op if self._operation.reduces else "sum"
        self._sizes = [0] if operation == "barrier" else sizes
        self._seconds = seconds

    async def check_arguments(self, group: Group) -> None:
        """Let the library refuse the dtype or the reduction, in its own words."""
        t = np.zeros(1, self._dtype)
        try:
            await (group.allreduce(t, self._op) if self._operation.reduces else group.broadcast(t))
        except TypeError as error:
            raise ValueError(str(error)) from error

    async def run(self, group: Group) -> Report:
        """Every rank gets the same report, and rank 0 shows progress."""
        counts = self._counts(group.world_size)
        results = []
        with _progress(len(counts), shown=group.rank == 0) as show:
            for done, count in enumerate(counts):
                size = format_size(count * self._dtype.itemsize)
                show(done, f"{self._name} {size}")
                try:
                    results.append(await self._measure(Data(group, count, self._dtype, self._op)))
                except MemoryError as error:
                    raise ValueError(f"not enough memory for arrays of {size}") from error
        op = self._op if self._operation.reduces else None
        backend = group.backends["cpu"]
        return Report(self._name, op, self._dtype.name, backend, group.world_size, results)

    def _counts(self, world_size: int) -> list[int]:
        """The sizes as counts that the operation can take, without repeats."""
        step = world_size if self._operation.in_pieces else 1
        steps = (max(size // self._dtype.itemsize // step, min(size, 1)) for size in self._sizes)
        return [count * step for count in dict.fromkeys(steps)]

    async def _measure(self, data: Data) -> Measurement:
        group = data.group
        workload = self._operation.prepare(group, data)
        # Timed on zeros, which reductions in place cannot overflow. The short runs warm up.
        calls = 1
        await _time(group, workload, calls)
        while (latency := await _time(group, workload, calls)) * calls < self._seconds / 10:
            calls *= 4
        calls = max(1, round(self._seconds / latency))
        latency = await _time(group, workload, calls)

        size = data.count * data.dtype.itemsize
        algbw = size / latency / 1e9
        busbw = algbw * self._operation.bus_factor(group.world_size)
        wrong = await _count_wrong(workload, data)
        return Measurement(size, data.count, calls, latency * 1e6, algbw, busbw, wrong)


def _find_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        with contextlib.suppress(ImportError):
            importlib.import_module("ml_dtypes")  # teaches NumPy these names
    try:
        return np.dtype(name)
    except (TypeError, SyntaxError):
        raise ValueError(
            f"unknown dtype {name!r}; try float32, int64, or bfloat16 with ml_dtypes installed"
        ) from None


@contextlib.contextmanager
def _progress(total: int, shown: bool) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    # Drawn only between sizes: a refreshing thread would take the GIL from the timed loop.
    with Progress(
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not (shown and console.is_terminal),
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, label: bar.update(task, completed=done, description=label, refresh=True)


async def _time(group: Group, workload: Workload, calls: int) -> float:
    """Seconds a call, averaged over the ranks."""
    call = workload.call
    await group.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        await call()
    elapsed = np.array([time.perf_counter() - start])
    await group.allreduce(elapsed, "avg")
    return float(elapsed[0]) / calls


async def _count_wrong(workload: Workload, data: Data) -> int:
    """Run once more on real data, and count the wrong elements on all ranks."""
    workload.source[:] = data.of(data.group.rank, workload.source.size)
    result = await workload.call()
    if isinstance(result, list):
        result = np.concatenate(result)
    expected = workload.expected()
    if expected is None:
        wrong = 0
    elif data.op == "avg":  # the one reduction that rounds
        tolerance = 1e-2 if data.dtype.itemsize <= 2 else 1e-6
        wrong = int(np.count_nonzero(~(abs(result - expected) <= tolerance * abs(expected))))
    else:
        wrong = int(np.count_nonzero(result != expected))
    return int(sum(await data.group.allgather_object(wrong)))
