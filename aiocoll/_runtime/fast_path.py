"""The fast path: calls that native code takes straight from the user's arguments, with no plan."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from aiocoll import _native
from aiocoll._core.future import PEEK, Future
from aiocoll._core.outcomes import DONE, Outcome
from aiocoll._core.threads import run_soon
from aiocoll._core.validation import check_seconds
from aiocoll._runtime.base_operation import BaseOperation
from aiocoll._runtime.begun import BegunCollective, BegunReceive
from aiocoll._runtime.receive import Inbox
from aiocoll._runtime.submitter import Submitter

T = TypeVar("T")

# A sweep holds the GIL, so it gives this many deadlines their timers and then pauses.
_BATCH = 256
_PAUSE_SECONDS = 0.001

# The `ThreadScope` of each thread that is in one. Its operations do not take the fast path.
scoped_threads: dict[int, Any] = {}


class FastPathFuture(BaseOperation[T]):
    """Such a call's future, which is also its handle. native/python/futures.hpp has the rest."""

    _outcome: Outcome | None

    @property
    def source(self) -> int | None:
        return self._peer if self._receives and self.done() and self._failure is None else None

    def finish(self, outcome: Outcome = DONE, /) -> None:
        if outcome is DONE or self._failure is not None:
            self._complete()
        else:
            self._end_with(outcome)
        self._release()  # Last, since a sweep may have given it a timer just now.

    def _withdraw(self, reason: str) -> None:
        with self._dispatcher.lock:
            if self._withdrawal is None:
                self._withdrawal = reason
                self._dispatcher.native.withdraw(self, reason)

    def _wait_cancelled(self) -> None:
        if self._receives:
            self.withdraw()

    def _drive(self, mode: int) -> None:
        try:
            polled = self._dispatcher.poll(self, mode)
            # Read second: once it has been polled, awaiting it no longer goes past Python.
            if (outcome := self._outcome or polled) is not None:
                self.finish(outcome)
        except BaseException:  # A signal handler raised, and others may be waiting for this.
            if self._outcome is not None:
                run_soon(partial(self._drive, PEEK))
            raise

    def _disown(self, inbox: object) -> None:
        """In a forked child, its next poll ends it."""

    def _progress(self) -> tuple[int, tuple[int, ...]]:
        return self._dispatcher.native.progress(self), ()


def compiled(base: type) -> Any:
    """The class whose instances native code makes, for a class of futures."""
    # Python's own `__dict__` would hide the compiled one, with which threads cannot race.
    members = {"__slots__": (), "__dict__": vars(_native.FastFuture)["__dict__"]}
    return type(base.__name__, (_native.FastFuture, base), members)


_COMPILED = tuple(map(compiled, (FastPathFuture, BegunCollective, BegunReceive)))


class _Due(weakref.ref[BaseOperation[Any]]):
    """The deadline of a call that has no timer of its own."""

    __slots__ = ("at",)
    at: float


class FastPath:
    """Readies the native core to take one rank's calls, and keeps their deadlines."""

    def __init__(
        self, dispatcher: Submitter, inbox: Inbox, op_timeout: float, *, takes_keys: bool
    ) -> None:
        self._dispatcher = dispatcher
        self._op_timeout = op_timeout
        shared = scoped_threads, dispatcher.operations, inbox.boxes, inbox.without_out
        native = dispatcher.native
        native.prepare_offers(
            *_COMPILED, Future.__await__, *shared, takes_keys, dispatcher, op_timeout
        )
        self.offer: Callable[..., Future[Any] | None] = native.offer
        self._untimed: set[_Due] = set()
        self._sweep_at = math.inf
        self._timer: int | None = None
        self.repeats: Any = None
        """Its `Repeats`, once a call on a GPU has been launched directly."""
        self.allow(True)

    def allow(self, usable: bool) -> None:
        self._usable = usable and not self._dispatcher.carries_host
        self._dispatcher.native.take_offers(self._usable)

    def offer_repeat(
        self, t: object, op: object, key: bytes, timeout: object
    ) -> Future[Any] | None:
        try:
            seconds = self._op_timeout if timeout is None else check_seconds(timeout, "timeout")
        except (TypeError, ValueError):
            return None  # The plan raises it.
        future: FastPathFuture[Any] | None = (
            self.repeats.offer(t, op, key) if self._usable else None
        )
        if future is not None and seconds != math.inf:
            self.time(future, seconds)
        return future

    def time(self, future: BaseOperation[Any], seconds: float) -> None:
        """Give a call that has just started its deadline. Native code calls this too."""
        due = _Due(future, self._untimed.discard)
        due.at = monotonic() + seconds
        self._untimed.add(due)
        if due.at < self._sweep_at:
            self._sweep_by(due.at)

    def _sweep_by(self, due: float) -> None:
        """Nearly all calls end in time, so they share one timer: that of the first to be due."""
        deadlines = self._dispatcher.deadlines
        with self._dispatcher.lock:
            due = min(due, self._sweep_at)
            timer = deadlines.set(due - monotonic(), self._sweep)
            stale, self._timer, self._sweep_at = self._timer, timer, due
            if stale is not None:
                deadlines.clear(stale)

    def _sweep(self) -> None:
        with self._dispatcher.lock:  # First, so that a call which this misses sets another timer.
            self._sweep_at = math.inf
        for _ in range(_BATCH):
            try:
                due = self._untimed.pop()
            except KeyError:
                return
            if (future := due()) is not None and not future.done():
                future._set_deadline(due.at - monotonic())
        self._sweep_by(monotonic() + _PAUSE_SECONDS)
