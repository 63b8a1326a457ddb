"""Many served calls, of which a tenth are abandoned, and the memory that they leave."""

import asyncio
import gc
from contextlib import suppress

import numpy as np

import aiocoll
from benchmarks.rows.memory import status_mib

TASKS = 50


async def handler(scope, x, abandoned: bool):
    if abandoned:
        # The others wait in the allreduce, and nobody receives these.
        for peer in range(scope.world_size):
            scope.send(x, peer)
        if scope.rank == scope.world_size - 1:
            await asyncio.sleep(3600)
    return await scope.allreduce(x * 1)


async def make_calls(service, size: int, calls: int) -> None:
    """Half of those that are abandoned reach their own deadline, and half are cancelled."""

    async def client() -> None:
        for number in range(calls // TASKS):
            x = np.full(16, number)
            if number % 10:
                assert (await service.call(x, False))[-1] == size * number
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(0.002 if number % 20 else None):
                    await service.call(x, True, timeout=None if number % 20 else 0.002)
                raise AssertionError("an abandoned call gave a result")

    await asyncio.gather(*(client() for _ in range(TASKS)))


async def memory_after(group: aiocoll.Group, steps: list[int]) -> list[tuple[float, int]]:
    """This rank's resident MiB and Python objects after each of so many further calls by rank 0."""
    measured = []
    async with group.serve(handler) as service:
        idle_tasks = len(asyncio.all_tasks())
        for calls in steps:
            if group.rank == 0:
                await make_calls(service, group.world_size, calls)
            await group.barrier()
            # Abandoned calls are still ending. The service's own receive stays.
            while len(asyncio.all_tasks()) > idle_tasks or group.stats().pending > 1:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.01)
            gc.collect()
            measured.append((status_mib("VmRSS"), len(gc.get_objects())))
            await group.barrier()
    return measured
