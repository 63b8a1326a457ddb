"""Timing contenders against each other.

A machine's speed drifts, so the contenders take turns within each round, and a comparison is the
median of the rounds' ratios.
"""

import contextlib
import functools
import os
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiocoll


@dataclass(frozen=True)
class Contender:
    """``repeat(calls)`` holds its own loop, so that no wrapper is timed with each call.

    One that has arrays of its own has its own ``prepare`` and ``check``, which take precedence.
    """

    name: str
    repeat: Callable[[int], Awaitable[None]]
    bound: bool = False
    prepare: Callable[[], None] | None = None
    check: Callable[[int], bool] | None = None


@dataclass
class Bench:
    """What one rank measures with. Every rank must make the same calls on it."""

    group: Any
    comm: Any
    mpi_cores: set[int]
    scratch: Path
    address: str
    quick: bool

    @functools.cached_property
    def gloo(self) -> Any:
        """``torch.distributed``, initialised on Gloo."""
        import torch.distributed

        torch.distributed.init_process_group(
            "gloo",
            init_method=(self.scratch / "gloo").as_uri(),
            rank=self.group.rank,
            world_size=self.group.world_size,
        )
        return torch.distributed

    def join(self, backend: str) -> Any:
        """Join another group of the same ranks."""
        return aiocoll.join(
            backend,
            rank=self.group.rank,
            world_size=self.group.world_size,
            address=self.address,
            backend=backend,
        )

    async def worst(self, value: float) -> float:
        """The greatest of the ranks' values. A rank sleeps here, where MPI would spin."""
        return max(await self.group.allgather_object(value))

    async def interleave(
        self,
        contenders: Sequence[Contender],
        prepare: Callable[[], None],
        check: Callable[[int], bool],
        most_calls: int,
        write: Callable[[], None] | None = None,
        *,
        singly: bool = False,
    ) -> dict[str, list[float]]:
        """Each contender's seconds a call, on the slower rank, round by round.

        A turn is made of batches: ``prepare()``, at most ``most_calls`` calls, ``check(calls)``.
        ``write()`` changes the input, before the timed calls or, if they are timed ``singly``,
        before each of them. It is not timed.
        """
        # Writing takes time too, which shorter turns make up for.
        rounds, turn_seconds = (2, 0.002) if self.quick else (15, 0.01 if singly else 0.04)

        async def timed(contender: Contender, calls: int) -> float:
            if write is not None:
                write()
                self.comm.Barrier()  # Or one rank's call would wait for another's writing.
            start = time.perf_counter()
            await contender.repeat(calls)
            return time.perf_counter() - start

        async def turn(contender: Contender, calls: int, batches: int) -> float:
            elapsed = 0.0
            await self.group.barrier()
            with self._bound(contender):
                for _ in range(batches):
                    (contender.prepare or prepare)()
                    await contender.repeat(1)  # lines the ranks up, and warms what is cold
                    for at_once in [1] * calls if singly else [calls]:
                        elapsed += await timed(contender, at_once)
                    if not (contender.check or check)(calls + 1):
                        raise AssertionError(f"{contender.name} gave a wrong result")
            return await self.worst(elapsed / calls / batches)

        async def plan(contender: Contender) -> tuple[int, int]:
            calls = 1
            while (each := await turn(contender, calls, 1)) * calls < turn_seconds / 8:
                if calls == most_calls - 1:
                    break
                calls = min(calls * 8, most_calls - 1)
            wanted = max(1, round(turn_seconds / each))
            calls = min(wanted, most_calls - 1)
            return calls, wanted // calls

        entries = [(contender, await plan(contender)) for contender in contenders]
        times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
        for _ in range(rounds):
            for contender, (calls, batches) in entries:
                times[contender.name].append(await turn(contender, calls, batches))
            entries.append(entries.pop(0))  # nobody always goes first
        return times

    @contextlib.contextmanager
    def _bound(self, contender: Contender) -> Iterator[None]:
        """Each runs as its own launcher would have it: bound to the core that MPI gave, or free."""
        free = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self.mpi_cores if contender.bound else free)
        try:
            yield
        finally:
            os.sched_setaffinity(0, free)


def compare(times: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """A row's figures: each median time, then how many times faster aiocoll is than each peer."""
    figures = {f"{name} (us)": statistics.median(each) * 1e6 for name, each in times.items()}
    for name, each in times.items():
        if name != "aiocoll":
            figures[f"vs {name}"] = median_ratio(each, times["aiocoll"])
    return figures


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def median_ms(seconds: Sequence[float]) -> float:
    return statistics.median(seconds) * 1e3
