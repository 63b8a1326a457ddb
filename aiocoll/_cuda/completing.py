"""Engines whose `launch` waits for its calls to end."""

import threading
from collections.abc import Sequence
from functools import partial

from aiocoll._cuda.memory import LONGEST_SLEEP_SECONDS, DeviceMemory, Interrupted
from aiocoll.backend import DONE, Backend, Call, Context, Outcome, StreamBackend

# An engine may use a buffer until it finishes the call, however long ago its group ended.
_unfinished: set[Call] = set()


class Completion(threading.Event):
    """A call's ``finish``, whose outcome a thread can wait for."""

    def __call__(self, outcome: Outcome = DONE, /) -> None:
        self.outcome = outcome
        self.set()


class BlockingEngine(StreamBackend):
    """An engine that keeps the launch thread until its work has ended."""

    api_version = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._memory = DeviceMemory(context, self.check)

    def check(self) -> None:
        """Nothing is left running by a `launch` that returns."""

    def _outcome(self, completion: Completion) -> Outcome:
        """Wait for it, or until soon after the group ends. An error is raised."""
        while not completion.wait(LONGEST_SLEEP_SECONDS):
            if self.context.interrupted.is_set():
                raise Interrupted
        if isinstance(completion.outcome, Exception):
            raise completion.outcome
        return completion.outcome


class CompletingEngine(BlockingEngine):
    """Wraps a `Backend` that takes CUDA buffers but knows no streams.

    `launch` waits for the stream and then the calls, so none overlap.
    """

    def __init__(self, context: Context, inner: Backend) -> None:
        super().__init__(context)
        self._inner = inner
        self.operations = inner.operations  # type: ignore[misc]
        self.reduces = inner.reduces  # type: ignore[method-assign]

    def launch(self, calls: Sequence[Call]) -> None:
        self._memory.drain()
        for completion in [self._start(call) for call in calls]:
            self._outcome(completion)

    def close(self, *, abort: bool) -> None:
        self._inner.close()

    def _start(self, call: Call) -> Completion:
        completion = Completion()
        _unfinished.add(call)
        call.finish = partial(_finish, call, completion)
        try:
            self._inner.start(call)
        except Exception as error:
            call.finish(error)
            raise
        return completion


def _finish(call: Call, completion: Completion, outcome: Outcome = DONE, /) -> None:
    call.finish = completion  # Ends the cycle, which would keep the buffers until a collection.
    _unfinished.discard(call)
    completion(outcome)
