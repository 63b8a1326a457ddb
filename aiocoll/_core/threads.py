"""Threads for work that must not hold an event loop.

They are daemons, unlike those of concurrent.futures, so that none delays the interpreter's exit.
"""

import concurrent.futures
import os
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aiocoll._core.locks import new_lock

T = TypeVar("T")

_MAX_THREADS = 4
_IDLE_SECONDS = 5


class _Pool:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = new_lock()
        self._threads = 0
        self._unfinished = 0

    def submit(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._unfinished += 1  # First, since Ctrl-C can come just after the call.
            self._jobs.put(job)
            if self._threads < min(self._unfinished, _MAX_THREADS):
                threading.Thread(target=self._work, name="aiocoll-worker", daemon=True).start()
                self._threads += 1

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


_pool = _Pool()


def run_soon(job: Callable[[], None]) -> None:
    """Run a job on a shared thread. It must not raise, nor wait for another rank."""
    _pool.submit(job)


def run_alone(job: Callable[[], T], name: str) -> concurrent.futures.Future[T]:
    """Run a job that may block on a thread of its own."""
    run, outcome = with_future(job)
    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome


def with_future(job: Callable[[], T]) -> tuple[Callable[[], None], concurrent.futures.Future[T]]:
    """A function that runs the job and never raises, and the future that it then ends."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()
    return partial(_run, job, outcome), outcome


def _run(job: Callable[[], T], outcome: concurrent.futures.Future[T]) -> None:
    try:
        outcome.set_result(job())
    except BaseException as error:
        outcome.set_exception(error)
        del job, outcome  # The traceback has this frame, which would make a cycle.


def _forget() -> None:
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_forget)
