"""Wakes a sleeping task from any thread, on asyncio or trio."""

import asyncio
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

# What one turn of the loop takes on, so that a burst of completions does not stall it.
_BATCH = 256


class _Waker:
    """Gathers one loop's wake-ups, since each call into it from outside is a system call."""

    def __init__(self, loop: Any) -> None:
        self.loop = weakref.ref(loop)
        self._due: deque[Callable[[], object]] = deque()
        self._scheduled = False

    def call(self, function: Callable[[], object]) -> None:
        self._due.append(function)
        if not self._scheduled:
            self._schedule()

    def _schedule(self) -> None:
        self._scheduled = True
        try:
            self._wake_loop()
        except BaseException:  # From a signal handler. No later call would try again.
            self._wake_loop()
            raise

    def _wake_loop(self) -> None:
        loop = self.loop()
        if loop is not None:
            schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
            with suppress(RuntimeError):  # The loop has ended, and its tasks with it.
                schedule(self._run)

    def _run(self) -> None:
        self._scheduled = False
        for _ in range(min(len(self._due), _BATCH)):
            self._due.popleft()()
        if self._due and not self._scheduled:
            self._schedule()


_here = threading.local()


def _trio() -> Any:
    """The trio module, unless an asyncio task is running."""
    # Asking trio would fail while another thread is halfway through importing it.
    try:
        if asyncio.current_task() is not None:
            return None
    except RuntimeError:
        pass
    if (trio := sys.modules.get("trio")) is None:
        raise RuntimeError("awaiting needs asyncio or trio. Without a loop, call wait()")
    return trio


def running_library() -> str:
    """The name of the library whose task is running."""
    return "trio" if _trio() else "asyncio"


def _waker(loop: object) -> _Waker:
    waker: _Waker | None = getattr(_here, "waker", None)
    if waker is None or waker.loop() is not loop:
        waker = _here.waker = _Waker(loop)
    return waker


def yield_to_loop() -> Iterable[Any]:
    """What an awaitable yields to let the loop take a turn. To asyncio, that is None."""
    trio = _trio()
    return trio.lowlevel.checkpoint().__await__() if trio else (None,)


class OnLoop:
    """A done callback that has to run on the asyncio loop of the thread that gave it."""

    __slots__ = ("_waker", "callback")

    def __init__(self, callback: Callable[[Any], object]) -> None:
        self.callback = callback
        self._waker = _waker(asyncio.get_running_loop())

    def __call__(self, future: object) -> None:
        self._waker.call(partial(self.callback, future))


class Alarm:
    """One task's sleep. ``ring`` may be called from any thread, before or during it."""

    __slots__ = ("_event", "_waker")

    def __init__(self) -> None:
        trio = _trio()
        self._event = trio.Event() if trio else asyncio.Event()
        loop = trio.lowlevel.current_trio_token() if trio else asyncio.get_running_loop()
        self._waker = _waker(loop)

    def ring(self, _: object = None) -> None:
        self._waker.call(self._event.set)

    async def sleep(self) -> None:
        await self._event.wait()
