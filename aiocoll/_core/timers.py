"""Timers that cost little to set and clear, since nearly all are cleared before they are due."""

import asyncio
import heapq
import itertools
import logging
from collections.abc import Callable
from time import monotonic

from aiocoll._core import reactor
from aiocoll._core.locks import new_lock

_log = logging.getLogger("aiocoll")


class Deadlines:
    """Any thread sets and clears them. Their actions run on the reactor."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._heap: list[tuple[float, int]] = []
        self._actions: dict[int, Callable[[], None]] = {}
        self._numbers = itertools.count()
        self._armed_for: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def set(self, seconds: float, action: Callable[[], None]) -> int:
        when, number = monotonic() + seconds, next(self._numbers)
        with self._lock:
            if len(self._heap) > 2 * len(self._actions) + 64:
                self._heap = sorted(entry for entry in self._heap if entry[1] in self._actions)
            self._actions[number] = action
            heapq.heappush(self._heap, (when, number))
            # Waking the reactor is the dear part, and is needed only for an earlier time.
            if self._armed_for is None or when < self._armed_for:
                reactor.loop().call_soon_threadsafe(self._run)
                self._armed_for = when  # Last, or Ctrl-C could leave it set with no timer.
        return number

    def clear(self, number: int) -> None:
        self._actions.pop(number, None)

    def close(self) -> None:
        with self._lock:
            self._actions.clear()
        reactor.loop().call_soon_threadsafe(self._run)

    def _run(self) -> None:
        due = []
        with self._lock:
            heap, now = self._heap, monotonic()
            while heap and (heap[0][0] <= now or not self._actions):
                due.append(self._actions.pop(heapq.heappop(heap)[1], None))
            if self._timer is not None:
                self._timer.cancel()
            self._armed_for = heap[0][0] if heap else None
            self._timer = reactor.loop().call_later(heap[0][0] - now, self._run) if heap else None
        for action in filter(None, due):
            try:
                action()
            except Exception:
                _log.exception("a deadline could not be enforced")
