"""The private event loop that owns every control socket of this process."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from aiocoll._core.locks import interrupt_safe_lock

T = TypeVar("T")

_lock = interrupt_safe_lock()
_loop: asyncio.AbstractEventLoop | None = None
# A forked child shares the parent's epoll instance, so closing these would deafen the parent.
_inherited: list[asyncio.AbstractEventLoop] = []
_tasks: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.


def loop() -> asyncio.AbstractEventLoop:
    """Return the reactor's loop, starting its thread on first use."""
    global _loop
    if _loop is not None:
        return _loop
    with _lock:
        if _loop is None:
            # Not new_event_loop(): that would obey the application's policy.
            fresh = asyncio.SelectorEventLoop()
            threading.Thread(target=fresh.run_forever, name="aiocoll-reactor", daemon=True).start()
            _loop = fresh
        return _loop


def spawn(coro: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Run a coroutine on the reactor, from any thread, for its result."""
    return asyncio.run_coroutine_threadsafe(coro, loop())


def start(coro: Coroutine[Any, Any, None]) -> None:
    """Run a coroutine that nobody waits for. It shares no lock with the reactor, unlike `spawn`."""
    loop().call_soon_threadsafe(_start, coro)


def _start(coro: Coroutine[Any, Any, None]) -> None:
    _tasks.add(task := asyncio.create_task(coro))
    task.add_done_callback(_tasks.discard)


def _forget() -> None:
    global _lock, _loop
    if _loop is not None:
        _inherited.append(_loop)
    _lock, _loop = interrupt_safe_lock(), None


os.register_at_fork(after_in_child=_forget)
