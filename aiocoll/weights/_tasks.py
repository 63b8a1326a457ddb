"""Helpers for the tasks of a party's private event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import anyio.to_thread

from aiocoll import CollectiveError, Future
from aiocoll.lowlevel import unlogged

T = TypeVar("T")


async def race(*waits: Awaitable[Any]) -> Any:
    """End as the first of these does, once the others have been cancelled and have ended."""
    tasks = [asyncio.ensure_future(each) for each in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(tasks)
    return next(task for task in tasks if task in done).result()


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel tasks and wait until they have ended, even if this one is cancelled meanwhile."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    ended = asyncio.gather(*tasks, return_exceptions=True)
    try:
        await asyncio.shield(ended)
    finally:
        await ended


async def work_on_arrays(work: Callable[[], T], *, on_gpu: bool) -> T:
    """Do work on arrays. A cancellation waits for its end, so that it is done with them.

    On the host it takes a millisecond or so, and a hand-over would only slow it. A GPU may take
    any time, so that is waited for on another thread.
    """
    return await in_thread(work) if on_gpu else work()


async def in_thread(work: Callable[[], T]) -> T:
    """Do work on another thread. A cancellation waits for its end."""
    # asyncio's executor refuses work once the main thread has returned, though others may run on.
    done = asyncio.create_task(anyio.to_thread.run_sync(work))
    try:
        return await asyncio.shield(done)
    finally:
        await asyncio.wait([done])


async def settle(futures: Iterable[Future[Any]]) -> None:
    """Wait until these operations have ended, in any way, and have let go of their arrays."""
    for future in [unlogged(each) for each in futures]:
        with suppress(CollectiveError):
            await future
