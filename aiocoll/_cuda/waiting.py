"""The waits of a thread that runs CUDA calls. Each ends soon after its group does."""

import threading
from collections.abc import Callable
from time import monotonic

from aiocoll._cuda.device import Event
from aiocoll.backend import DONE, Outcome

_SHORTEST_SLEEP_SECONDS = 0.00002
_LONGEST_SLEEP_SECONDS = 0.02


class Interrupted(RuntimeError):
    """A wait was cut short by the group's end."""

    def __init__(self) -> None:
        super().__init__("the group ended while a CUDA operation was running")


def wait_for(event: Event, interrupted: threading.Event, check: Callable[[], None]) -> None:
    """Poll, since the driver's own wait could not be ended to abort a stuck kernel."""
    start = monotonic()
    while not event.done():
        check()
        seconds = max((monotonic() - start) / 8, _SHORTEST_SLEEP_SECONDS)
        if interrupted.wait(min(seconds, _LONGEST_SLEEP_SECONDS)):
            raise Interrupted


class Report:
    """A call's ``finish``, whose outcome a thread can wait for."""

    def __init__(self) -> None:
        self._outcome: Outcome = DONE
        self._made = threading.Event()

    def __call__(self, outcome: Outcome = DONE, /) -> None:
        self._outcome = outcome
        self._made.set()

    def wait(self, interrupted: threading.Event) -> Outcome:
        while not self._made.wait(_LONGEST_SLEEP_SECONDS):
            if interrupted.is_set():
                raise Interrupted
        return self._outcome
