"""The control plane alone, over real sockets: channels, with no log and no backend."""

import asyncio
import functools
import time

from ports import free_address

from aiocoll._control import JoinSpec, join_channel, parse_address
from aiocoll._core import reactor


def on_reactor(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        reactor.spawn(asyncio.wait_for(test(*args, **kwargs), 30)).result()

    return run


def soon(seconds=20):
    return time.monotonic() + seconds


def join(address, rank, size, name="g", timeout=20, heartbeat=10, offer=b""):
    spec = JoinSpec(name, rank, size, parse_address(address), None, timeout, heartbeat)
    return asyncio.ensure_future(join_channel(spec, offer))


async def form(size, address=None, **options):
    address = address or free_address()
    return await asyncio.gather(*(join(address, rank, size, **options) for rank in range(size)))


async def close(*channels):
    await asyncio.gather(*(channel.close() for channel in channels))


async def gather_ranks(channels, tag="ranks"):
    return await asyncio.gather(
        *(channel.exchange(tag, bytes([channel.rank])) for channel in channels)
    )


class Recorder:
    """A channel listener that queues what it hears."""

    def __init__(self, channel):
        self.events = asyncio.Queue()
        channel.listen(self)

    def __getattr__(self, name):
        return lambda *arguments: self.events.put_nowait((name, *arguments))

    async def take(self, count=1):
        return [await self.events.get() for _ in range(count)]
