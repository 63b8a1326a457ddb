"""Says who is missing when an operation has waited for long."""

import heapq
import logging
import math
import os
import weakref
from time import monotonic
from typing import Any

from aiocoll._control.labels import legend
from aiocoll._core.errors import name_ranks
from aiocoll._runtime.base_operation import BaseOperation
from aiocoll._runtime.dispatcher import Dispatcher

_log = logging.getLogger("aiocoll")

_VARIABLE = "AIOCOLL_STALL_SECONDS"
_MOST_SHOWN = 16
# Between hosts, the log may need this long to find out who is missing.
_NAMING_SECONDS = 10


def stall_seconds() -> float:
    text = os.environ.get(_VARIABLE, "").strip() or "60"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{_VARIABLE} must be a number of seconds above zero, not {text!r}")
    return seconds


def longest_waits(dispatcher: Dispatcher) -> list[tuple[str, float, list[int]]]:
    """Describe the oldest operations, each with its age and the ranks that it waits for."""
    oldest = heapq.nlargest(_MOST_SHOWN, dispatcher.waiting(), key=lambda pair: pair[1].seconds)
    prefix = f"group {dispatcher.name!r}: "
    return [
        (future._label().removeprefix(prefix), entry.seconds, list(entry.ranks))
        for future, entry in oldest
        if entry.ranks or not entry.matched
    ]


class StallWatch:
    """Logs stalled operations. It looks only when one could be due, so it costs them nothing."""

    def __init__(self, dispatcher: Dispatcher, seconds: float) -> None:
        self._dispatcher = dispatcher
        self._seconds = seconds
        self._warned: weakref.WeakSet[object] = weakref.WeakSet()
        self._moves, self._moved_at = dispatcher.moves(), monotonic()
        if seconds != math.inf:
            dispatcher.deadlines.set(seconds, self._look)

    def _look(self) -> None:
        dispatcher = self._dispatcher
        # By the ranks that they wait for, which get one warning for all of them.
        stalled: dict[tuple[int, ...], list[tuple[float, BaseOperation[Any]]]] = {}
        oldest = 0.0
        if (moves := dispatcher.moves()) != self._moves:
            self._moves, self._moved_at = moves, monotonic()
        moving = monotonic() < self._moved_at + self._seconds
        for future, entry in dispatcher.waiting():
            # A worker may sit in a receive for ever, with nothing amiss.
            if future in self._warned or (moving if entry.matched else future._receives):
                continue
            if entry.seconds < self._seconds + (0 if entry.ranks else _NAMING_SECONDS):
                oldest = max(oldest, entry.seconds)
            else:
                self._warned.add(future)
                stalled.setdefault(entry.ranks, []).append((entry.seconds, future))
        for ranks, found in stalled.items():
            seconds, future = max(found, key=lambda pair: pair[0])
            _log.warning(
                "%s has waited %.1f s on rank %d for %s%s. See what they are doing, or give it a "
                "timeout%s",
                future._label(),
                seconds,
                dispatcher.rank,
                name_ranks(ranks) if ranks else "the other ranks",
                f", and so have {len(found) - 1} more operations" if len(found) > 1 else "",
                legend(ranks, dispatcher.labels),
            )
        if not dispatcher.closed:
            dispatcher.deadlines.set(max(self._seconds - oldest, self._seconds / 60), self._look)
