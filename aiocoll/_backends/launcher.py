"""`Launcher`: the thread that has an engine move the slices of large calls, in their order."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from aiocoll._algorithms.compose import COLLECTIVES, Composer
from aiocoll._algorithms.plan import Last, Plan
from aiocoll._backends.engine_thread import run_last
from aiocoll.backend import DONE, Backend, Call, Outcome

_log = logging.getLogger("aiocoll")


class _Step:
    """Calls that were started together."""

    def __init__(
        self, calls: list[Call], fail: Callable[[Exception], None], then: Callable[[], None]
    ) -> None:
        self.unfinished = dict(enumerate(calls))
        self._fail = fail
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
            _running.discard(self)
        if isinstance(outcome, Exception):
            self._fail(outcome)
        elif over and not self._failed:
            self._then()


# An engine may use a buffer until it finishes the call, however long ago its group ended.
_running: set[_Step] = set()


class Launcher:
    """Composes each slice from what the engine has. After one error it starts nothing more."""

    def __init__(self, engine: Backend, rank: int, size: int) -> None:
        self._engine = engine
        native = COLLECTIVES.intersection(engine.operations if size > 1 else ())
        self._composer = Composer(rank, size, type(engine), native)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._plans: deque[tuple[Plan, Callable[[Outcome], None]]] = deque()
        self._halted = self._closing = False
        self.closed = run_last(engine, self._run, "aiocoll-launcher")

    def launch(self, call: Call, extent: int, *, scattered: bool) -> None:
        """``scattered``: some rank's blocks do not lie in a row."""
        if call.kind in ("send", "recv"):
            plan = self._composer.message(call, extent)
        else:
            plan = self._composer.collective(call, scattered=scattered)
        self._soon(partial(self._enqueue, plan, call.finish))

    def close(self) -> None:
        if not self._closing:
            self._halted = self._closing = True
            self._inbox.put(self._advance)  # Only to wake the thread.

    def _run(self) -> None:
        while not self._closing:
            self._inbox.get()()
        self._inbox = queue.SimpleQueue()  # Plans that never ran must let go of their arrays.
        self._plans.clear()
        try:
            self._engine.close()
        except Exception:
            _log.exception("backend %s failed to close", type(self._engine).__name__)

    def _soon(self, job: Callable[[], None]) -> None:
        if not self._halted:
            self._inbox.put(job)

    def _enqueue(self, plan: Plan, finish: Callable[[Outcome], None]) -> None:
        self._plans.append((plan, finish))
        if len(self._plans) == 1:
            self._advance()

    def _advance(self) -> None:
        while self._plans and not self._halted:
            plan, finish = self._plans[0]
            fail = partial(self._fail, finish)
            try:
                step = next(plan, Last([]))
            except Exception as error:
                return fail(error)
            if not isinstance(step, Last):
                return self._start(step, fail, partial(self._soon, self._advance))
            self._plans.popleft()
            self._start(step.calls, fail, partial(finish, DONE))

    def _fail(self, finish: Callable[[Outcome], None], error: Exception) -> None:
        self._halted = True
        finish(error)

    def _start(
        self, calls: list[Call], fail: Callable[[Exception], None], then: Callable[[], None]
    ) -> None:
        if not calls:
            return then()
        _running.add(step := _Step(calls, fail, then))
        for index, call in enumerate(calls):
            call.finish = partial(step.finish, index)
            try:
                self._engine.start(call)
            except Exception as error:
                for unstarted in range(index, len(calls)):
                    step.finish(unstarted, error)
                return
