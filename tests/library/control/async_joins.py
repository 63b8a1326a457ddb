"""Ranks that join as tasks of the test's own loop, through the public API."""

import asyncio
import functools

from ports import free_address

import aiocoll


def on_asyncio(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


def join(address, rank, size, name="g", timeout=20, **options):
    place = {"rank": rank, "world_size": size, "address": address, "join_timeout": timeout}
    return asyncio.ensure_future(aiocoll.join(name, backend="shm", **place, **options))


async def form(size, address=None, **options):
    address = address or free_address()
    return await asyncio.gather(*(join(address, rank, size, **options) for rank in range(size)))


async def close(*groups):
    await asyncio.gather(*(group.close() for group in groups))
