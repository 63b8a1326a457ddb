"""The threads that run a pipeline's passes.

One thread runs them, one at a time, in the order in which they became ready. But while a pass waits
for other ranks, those may be in the pass of another call, so a further thread starts the next.
"""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from aiocoll.lowlevel import ThreadScope, interrupt_safe_lock
from aiocoll.torch._exit import after_exit_handlers

_IDLE_SECONDS = 10
_EXIT_SECONDS = 10
# Between looks at whether the running passes wait. A callback would slow each of their operations.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0005, 0.02


@dataclass(eq=False)
class Job:
    """``step`` runs a pass, and tells whether another can follow. It must not raise."""

    step: Callable[[], bool]
    scope: ThreadScope
    on_end: Callable[[], None]
    done: bool = False
    cancelled: bool = False


_everywhere: set[Job] = set()  # Those that are running, in all pipelines.
_exiting = threading.Event()


class PassThreads:
    """Takes jobs in turn, a step at a time. Its threads end when they have nothing to do."""

    def __init__(self) -> None:
        self._lock = interrupt_safe_lock(reentrant=True)
        self._changed = threading.Condition(self._lock)
        self._ready: deque[Job] = deque()
        self._running: set[Job] = set()
        self._has_first = self._first_is_busy = self._has_spare = False

    def submit(self, job: Job) -> None:
        with self._lock:
            self._ready.append(job)
            try:
                self._provide()
            except RuntimeError:  # No thread could be started.
                self._ready.remove(job)
                raise

    def cancel(self, job: Job) -> None:
        """Begin no further step of it."""
        with self._lock:
            job.cancelled = True
            if job in self._ready:
                self._ready.remove(job)
                job.done = True

    def _provide(self) -> None:
        """See to it that a thread is waiting to take the next job."""
        self._changed.notify_all()
        if not self._has_first:
            self._spawn(first=True)
            self._has_first = True
        elif self._ready and self._first_is_busy and not self._has_spare:
            self._spawn(first=False)
            self._has_spare = True

    def _spawn(self, first: bool) -> None:
        name = "aiocoll-pipeline-pass"
        threading.Thread(target=self._serve, args=(first,), name=name, daemon=True).start()

    def _serve(self, first: bool) -> None:
        with self._lock:
            while job := self._take(first):
                self._run(job)
                del job  # It holds the batch.
                if first:
                    self._first_is_busy = False
                elif self._has_spare:
                    return
                else:
                    self._has_spare = True

    def _take(self, first: bool) -> Job | None:
        pause = _FIRST_PAUSE_SECONDS
        while first or (self._ready and self._first_is_busy):
            if not self._ready or _exiting.is_set():
                if not self._changed.wait(_IDLE_SECONDS) and not self._ready:
                    break
            elif all(each.scope.may_be_waiting() for each in self._running):
                job = self._ready.popleft()
                self._running.add(job)
                self._first_is_busy |= first
                self._has_spare &= first
                with suppress(RuntimeError):  # The next thread that is free takes over.
                    self._provide()
                return job
            else:
                self._changed.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if first:
            self._has_first = False
        else:
            self._has_spare = False
        return None

    def _run(self, job: Job) -> None:
        _everywhere.add(job)
        self._changed.release()
        more = job.step()
        self._changed.acquire()
        _everywhere.discard(job)
        self._running.remove(job)
        if more and not job.cancelled:
            self._ready.append(job)
        else:
            job.done = True
            job.on_end()
        self._changed.notify_all()


@atexit.register
def _begin_exit() -> None:
    _exiting.set()
    for job in _everywhere.copy():
        job.scope.withdraw()


def _let_passes_end() -> None:
    """A thread that is in torch's code as the interpreter ends can abort the process."""
    end = time.monotonic() + _EXIT_SECONDS
    while _everywhere and time.monotonic() < end:
        time.sleep(_LONGEST_PAUSE_SECONDS)


# By then the groups are aborted, which ends the waits that a withdrawal cannot.
after_exit_handlers(_let_passes_end)
os.register_at_fork(after_in_child=_everywhere.clear)
