"""Loads anyio's backend off the loop, which a first cancel scope would hold for about 20 ms."""

import os
from functools import cache, partial

import anyio
from anyio.lowlevel import checkpoint

from aiocoll._core.future import Future, Promise
from aiocoll._core.threads import run_alone
from aiocoll._core.wakeups import running_library


def anyio_loaded() -> Future[None]:
    """Await this before a task's first use of anyio."""
    return _load(running_library())


@cache
def _load(library: str) -> Future[None]:
    loaded: Promise[None] = Promise()
    running = run_alone(partial(anyio.run, checkpoint, backend=library), "aiocoll-import")
    running.add_done_callback(lambda _: loaded.set_result(None))  # A failure recurs at that use.
    return loaded


os.register_at_fork(after_in_child=_load.cache_clear)
