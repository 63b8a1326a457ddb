"""The private event loop that owns every control socket of this process."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
# A forked child shares the parent's epoll instance, so closing these would deafen the parent.
_inherited: list[asyncio.AbstractEventLoop] = []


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
    """Run a coroutine on the reactor, from any thread."""
    return asyncio.run_coroutine_threadsafe(coro, loop())


def _forget() -> None:
    global _lock, _loop
    if _loop is not None:
        _inherited.append(_loop)
    _lock, _loop = threading.Lock(), None


os.register_at_fork(after_in_child=_forget)
