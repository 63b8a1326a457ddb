"""`Launcher`: the thread that has an engine move the slices of large calls, in their order."""

import contextlib
import ctypes
import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from aiocoll._algorithms.composition import Ahead, Last, StageQueue, Stages, calls_of
from aiocoll._backends.engine_thread import run_last
from aiocoll.backend import DONE, Backend, Call, Outcome

_log = logging.getLogger("aiocoll")

# Slices of several stages that may be under way. Each holds scratch memory of about its own size.
_WINDOW = 4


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


class _Slice:
    """What is left to do for one slice."""

    def __init__(self, stages: Stages, finish: Callable[[Outcome], None]) -> None:
        self.stages = deque(stages)
        self.finish = finish
        self.is_pipelined = len(stages) > 1
        self.has_begun = False
        self.running: set[int] = set()
        """The numbers of its unfinished steps."""
        self.steps = self.awaited = 0
        """How many steps have started, and how many of the first must end before it goes on."""

    def is_waiting(self) -> bool:
        return min(self.running, default=self.awaited) < self.awaited


class Launcher:
    """Runs each slice's stages on the engine's thread. After one error it starts nothing more.

    Every queue is in the order that all ranks share. So the oldest unfinished slice of the group
    waits for no later one on any rank, and neither the queues nor the window can deadlock.
    """

    def __init__(self, engine: Backend, wrapper: Backend | None = None) -> None:
        """``wrapper`` gets the calls in place of ``engine``, and closes it."""
        self._engine = wrapper or engine
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._queues: dict[StageQueue, deque[_Slice]] = {queue: deque() for queue in StageQueue}
        self._room = _WINDOW
        self._halted = self._closing = self._in_mid_transfer = False
        self.closed = run_last(engine, self._run, "aiocoll-launcher")

    def launch(self, stages: Stages, finish: Callable[[Outcome], None]) -> None:
        self._soon(partial(self._enqueue, _Slice(stages, finish)))

    def close(self, *, in_mid_transfer: bool = False) -> None:
        if not self._closing:
            self._in_mid_transfer = in_mid_transfer
            self._halted = self._closing = True
            self._inbox.put(lambda: None)  # Only to wake the thread.

    def _run(self) -> None:
        while not self._closing:
            self._inbox.get()()
        self._inbox = SimpleQueue()  # Slices that never ran must let go of their arrays.
        for waiting in self._queues.values():
            while waiting:  # A composition and its calls refer to each other.
                waiting.pop().stages.clear()
        try:
            self._engine.close()
        except Exception:
            _log.exception("backend %s failed to close", type(self._engine).__name__)
        if self._in_mid_transfer:
            # glibc keeps the engine's freed buffers in arenas that the next one may not get.
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))

    def _soon(self, job: Callable[[], None]) -> None:
        if not self._halted:
            self._inbox.put(job)

    def _enqueue(self, work: _Slice) -> None:
        for queue, _ in work.stages:
            self._queues[queue].append(work)
        self._advance(work.stages[0][0])

    def _advance(self, queue: StageQueue) -> None:
        waiting = self._queues[queue]
        while waiting and not self._halted:
            work = waiting[0]
            if work.is_waiting() or work.stages[0][0] is not queue:
                return
            if work.is_pipelined and not work.has_begun:
                if not self._room:
                    return
                self._room -= 1
                work.has_begun = True
            fail = partial(self._fail, work.finish)
            try:
                step = next(work.stages[0][1], Last([]))
            except Exception as error:
                return fail(error)
            then = partial(self._soon, partial(self._resume, work, work.steps))
            if isinstance(step, Last):
                waiting.popleft()
                work.stages.popleft()
                if not work.is_pipelined and not work.running:  # This saves a hand-over.
                    then = partial(work.finish, DONE)
            work.running.add(work.steps)
            work.steps += 1
            work.awaited = work.steps - isinstance(step, Ahead)
            self._start(calls_of(step), fail, then)

    def _resume(self, work: _Slice, step: int) -> None:
        work.running.remove(step)
        if work.stages:
            self._advance(work.stages[0][0])
        elif not work.running:
            work.finish(DONE)
            self._room += work.is_pipelined
            self._advance(StageQueue.INWARD)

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
