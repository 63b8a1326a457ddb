"""The thread that runs plans on an engine, in launch order."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from msgspec import Struct

from aiocoll._backends.engine_thread import run_last
from aiocoll.backend import DONE, Backend, Call, Outcome

_log = logging.getLogger("aiocoll")


class Last(Struct):
    """A plan's final calls. Nothing follows them, so the next plan need not wait for their end."""

    calls: list[Call]
    outcome: Outcome = DONE


Plan: TypeAlias = Iterator[list[Call] | Last]
"""Yields calls for the engine, and is resumed when all of them have ended."""


class Job(Struct, eq=False):
    plan: Plan
    succeed: Callable[[Outcome], None]
    fail: Callable[[Exception], None]


class _Step:
    """Calls that were started together."""

    def __init__(self, calls: list[Call], job: Job, then: Callable[[], None]) -> None:
        self.unfinished = dict(enumerate(calls))
        self._fail = job.fail
        self._then = then
        self._failed = False
        self._lock = threading.Lock()

    def finish(self, index: int, outcome: Outcome = DONE, /) -> None:
        with self._lock:
            if self.unfinished.pop(index, None) is None:
                return
            self._failed |= isinstance(outcome, Exception)
            over = not self.unfinished
        if over:
            del _running[self]
        if isinstance(outcome, Exception):
            self._fail(outcome)
        elif over and not self._failed:
            self._then()


# An engine may use a buffer until it finishes the call, however long ago its group ended.
_running: dict[_Step, "Launcher"] = {}


class Launcher:
    """Matched jobs and unmatched ones wait in separate lanes, since each has its own order."""

    def __init__(self, engine: Backend) -> None:
        self._engine = engine
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._matched: deque[Job] = deque()
        self._unmatched: deque[Job] = deque()
        self._halted = False
        self._closing = False
        self.closed = run_last(engine, self._run, "aiocoll-launcher")

    def launch(self, job: Job, *, matched: bool) -> None:
        self._inbox.put(partial(self._enqueue, self._matched if matched else self._unmatched, job))

    def halt(self) -> None:
        """Start nothing more."""
        self._halted = True

    def close(self) -> None:
        if not self._closing:
            self._halted = self._closing = True
            self._inbox.put(self.halt)  # Only to wake the thread.

    def peers(self) -> set[int | None]:
        """With whom the engine is busy. None stands for a collective of its own."""
        steps = [step for step, launcher in _running.copy().items() if launcher is self]
        calls = [call for step in steps for call in step.unfinished.copy().values()]
        return {call.peer if call.kind in ("send", "recv") else None for call in calls}

    def _run(self) -> None:
        while not self._closing:
            self._inbox.get()()
        self._inbox = queue.SimpleQueue()  # Jobs that never ran must let go of their arrays.
        self._matched.clear()
        self._unmatched.clear()
        try:
            self._engine.close()
        except Exception:
            _log.exception("backend %s failed to close", type(self._engine).__name__)

    def _enqueue(self, lane: deque[Job], job: Job) -> None:
        lane.append(job)
        if len(lane) == 1:
            self._advance(lane)

    def _resume(self, lane: deque[Job]) -> None:
        if not self._halted:
            self._inbox.put(partial(self._advance, lane))

    def _advance(self, lane: deque[Job]) -> None:
        while lane and not self._halted:
            job = lane[0]
            try:
                step = next(job.plan, Last([]))
                if isinstance(step, Last):
                    lane.popleft()
                    self._start(step.calls, job, partial(job.succeed, step.outcome))
                else:
                    return self._start(step, job, partial(self._resume, lane))
            except Exception as error:
                return job.fail(error)

    def _start(self, calls: list[Call], job: Job, then: Callable[[], None]) -> None:
        if not calls:
            return then()
        step = _Step(calls, job, then)
        _running[step] = self
        for index, call in enumerate(calls):
            call.finish = partial(step.finish, index)
            try:
                self._engine.start(call)
            except Exception as error:
                for unstarted in range(index, len(calls)):
                    step.finish(unstarted, error)
                return
