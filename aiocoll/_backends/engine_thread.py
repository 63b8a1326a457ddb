"""Keeps all calls to an engine on one thread, from its first transfer to its close."""

import concurrent.futures
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from aiocoll._core.threads import run_alone

T = TypeVar("T")

_Job = tuple[Callable[[], Any], concurrent.futures.Future[Any]]


class EngineThread:
    """A queue of jobs, which the thread that calls `serve` runs in order."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()

    @classmethod
    def start(cls) -> "EngineThread":
        thread = cls()
        run_alone(thread.serve, "aiocoll-engine")
        return thread

    @classmethod
    def of(cls, engine: object) -> "EngineThread":
        return _started[id(engine)]

    def keep_for(self, engine: object) -> None:
        """Have `run_last` find this thread, and stop it."""
        _started[id(engine)] = self

    def submit(self, job: Callable[[], T]) -> concurrent.futures.Future[T]:
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()
        self._jobs.put((job, outcome))
        return outcome

    def stop(self) -> None:
        self._jobs.put(None)

    def serve(self) -> None:
        while (taken := self._jobs.get()) is not None:
            job, outcome = taken
            try:
                outcome.set_result(job())
            except BaseException as error:
                outcome.set_exception(error)
            del taken, job, outcome


_started: dict[int, EngineThread] = {}


def run_last(engine: object, job: Callable[[], T], name: str) -> concurrent.futures.Future[T]:
    """Run the job that closes an engine, on the engine's thread, or on a new one if it has none."""
    thread = _started.pop(id(engine), None)
    if thread is None:
        return run_alone(job, name)
    thread.submit(lambda: setattr(threading.current_thread(), "name", name))
    outcome = thread.submit(job)
    thread.stop()
    return outcome
