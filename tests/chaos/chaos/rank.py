"""One process: it obeys the driver's commands, and reports what it saw."""

import asyncio
import ctypes
import faulthandler
import gc
import os
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import aiocoll
from chaos.judge import Outcome
from chaos.plan import BIG, SIZE, Plan, make_plan

NAME = "chaos"
_RAMP = np.arange(BIG + SIZE) % 65_521


def data(plan: Plan, index: int, rank: int, count: int) -> np.ndarray:
    """Differs by round, call, rank and position, so that stale or misplaced bytes show."""
    return _RAMP[:count] + ((plan.seed % 2**20 * 32 + index) * SIZE + rank + 1) * 2**16


def expected(plan: Plan, index: int, rank: int) -> np.ndarray | None:
    call = plan.calls[index]
    inputs = [data(plan, index, each, call.count) for each in range(SIZE)]
    match call.kind:
        case "allreduce":
            return sum(inputs)
        case "broadcast":
            return inputs[call.root]
        case "allgather":
            return np.stack(inputs)
        case "reduce_scatter":
            return np.split(sum(inputs), SIZE)[rank]
        case "alltoall":
            return np.concatenate([np.split(each, SIZE)[rank] for each in inputs])
    return inputs[call.root] if rank == call.culprit else None


def failure(error: Exception, touched: bool = False) -> Outcome:
    return Outcome(type(error).__name__, getattr(error, "ranks", ()), str(error), touched)


class Rank:
    def __init__(self, driver: Connection, options: dict) -> None:
        self.driver = driver
        self.options = options
        self.group = None

    async def join(self, rank: int):
        self.group = await aiocoll.join(NAME, rank=rank, world_size=SIZE, **self.options)
        assert self.group.backends["cpu"] == self.options["backend"]
        return self._info()

    async def join_running(self):
        self.group = await aiocoll.join_running(NAME, **self.options)
        return self._info()

    async def shrink(self, min_size: int | None):
        self.group = await self.group.shrink(min_size)
        return self._info()

    async def try_shrink(self) -> Outcome:
        """If it succeeds, ``ranks`` has the members."""
        try:
            return Outcome("ok", tuple((await self.shrink(None))[1]))
        except aiocoll.CollectiveError as error:
            return failure(error)

    async def wait_joiners(self):
        return await self.group.wait_joiners()

    async def grow(self, count: int):
        self.group = await self.group.grow(count)
        return self._info()

    async def close(self):
        await self.group.close()
        self.group = None

    async def probe(self) -> Outcome:
        """Whether the whole group works, and every path in it."""
        size = self.group.world_size
        try:
            total = await self.group.allreduce(np.full(5_000, 1 << self.group.rank))
            await self.group.alltoall(np.ones(size * 20_000))
            await self.group.barrier()
        except aiocoll.CollectiveError as error:
            return failure(error)
        return Outcome("ok" if (total == 2**size - 1).all() else "WRONG RESULT")

    async def usage(self) -> dict[str, int]:
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # Freed memory is no leak.
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {
            "blocks": sys.getallocatedblocks(),
            "KiB": pages * os.sysconf("SC_PAGE_SIZE") // 1024,
        }

    async def play(self, seed: int, hosts: int) -> dict[int, Outcome]:
        plan, rank = make_plan(seed, hosts), self.group.rank
        timeline = plan.timelines[rank]
        cue = plan.fault and rank == plan.victim and plan.moment
        start = time.monotonic()
        tasks = {}
        for position, (when, index) in enumerate(timeline):
            await asyncio.sleep(start + when - time.monotonic())
            call = plan.calls[index]
            if call.kind != "message" or rank in (call.root, call.culprit):
                # Tasks begin in the order of their making, as unkeyed calls must.
                tasks[index] = asyncio.create_task(self._call(plan, index), name=f"{index} {call}")
            if cue == "matching" and position == int(plan.jitter * len(timeline)):
                self.driver.send("now")
        return {index: await task for index, task in tasks.items()}

    async def _call(self, plan: Plan, index: int) -> Outcome:
        call, rank = plan.calls[index], self.group.rank
        twist = call.twist if rank == call.culprit else None
        t = data(plan, index, rank, call.count)
        if twist == "mismatch":
            t = t.astype(np.float64) if index % 2 else data(plan, index, rank, call.count + SIZE)
        before = t.copy()
        try:
            future = self._start(call, t, twist)
            if call.count == BIG and rank == plan.victim:
                # The first changed element shows that the copy has begun.
                while not future.done() and (t[::4096] == before[::4096]).all():
                    await asyncio.sleep(0)
                self.driver.send("now")
            await self._meddle(call, future, twist)
            result = await future
        except (aiocoll.CollectiveError, ValueError) as error:
            return failure(error, touched=not np.array_equal(t, before))
        right = np.array_equal(result, expected(plan, index, rank))
        intact = result is t or np.array_equal(t, before)
        return Outcome("ok" if right and intact else "WRONG RESULT")

    def _start(self, call, t: np.ndarray, twist: str | None) -> aiocoll.Future:
        group = self.group
        if call.kind == "message":
            if group.rank == call.root:
                return group.send(t, call.culprit, tag=call.key)
            return group.recv(call.root, tag=call.key)
        if twist == "refuse":
            return group.allreduce(t, "no such op", key=call.key)
        options = {"root": call.root} if call.kind == "broadcast" else {}
        timeout = call.delay if twist == "deadline" else None
        return getattr(group, call.kind)(t, key=call.key, timeout=timeout, **options)

    async def _meddle(self, call, future: aiocoll.Future, twist: str | None) -> None:
        if twist == "cancel":
            waiter = asyncio.ensure_future(future)
            await asyncio.sleep(call.delay / 2)
            waiter.cancel()
            await asyncio.gather(waiter, return_exceptions=True)
        elif twist == "withdraw":
            await asyncio.sleep(call.delay / 2)
            future.withdraw()
        elif twist == "withdraw key":
            await asyncio.sleep(call.delay / 2)
            self.group.withdraw(call.key)

    def _info(self) -> tuple[int, list[int | None] | None]:
        parents = self.group.parent_ranks
        return self.group.rank, None if parents is None else list(parents)


def main() -> None:
    descriptor, address, backend, heartbeat = sys.argv[1:]
    driver = Connection(int(descriptor))
    options = {"address": address, "backend": backend, "heartbeat_timeout": float(heartbeat)}
    rank, loop = Rank(driver, options), asyncio.new_event_loop()

    def show_tasks(*_) -> None:
        for task in asyncio.all_tasks(loop):
            task.print_stack(file=sys.stderr)

    signal.signal(signal.SIGUSR1, show_tasks)
    faulthandler.register(signal.SIGUSR1, chain=True)
    faulthandler.enable()
    while command := driver.recv():
        name, *arguments = command
        driver.send(loop.run_until_complete(getattr(rank, name)(*arguments)))
    loop.close()


if __name__ == "__main__":
    main()
