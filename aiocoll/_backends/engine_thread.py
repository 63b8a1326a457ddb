"""Keeps all calls to an engine on one thread, from its first transfer to its close."""

import concurrent.futures
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from aiocoll._core.threads import run_alone, with_future

T = TypeVar("T")


class EngineThread:
    """A queue of jobs, which the thread that calls `serve` runs in order."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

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
        run, outcome = with_future(job)
        self._jobs.put(run)
        return outcome

    def stop(self) -> None:
        self._jobs.put(None)

    def serve(self) -> None:
        while (run := self._jobs.get()) is not None:
            run()
            del run  # Or what it refers to would be kept alive until the next one.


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
