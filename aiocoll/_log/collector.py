"""`Collector`: the thread that calls Python for the logs of a group and of its subgroups."""

import itertools
import threading
from collections.abc import Callable

from aiocoll import _native


class Collector:
    """The progress thread never takes the GIL; this one does, on its behalf.

    It runs while it has a log. Logs take turns, so that a busy one holds up no other.
    """

    def __init__(self) -> None:
        self.queue = _native.work_queue()
        self.new_number = itertools.count().__next__
        self._turns: dict[int, Callable[[], bool]] = {}
        self._lock = threading.Lock()

    def add(self, number: int, take_turn: Callable[[], bool]) -> None:
        """``take_turn`` is called whenever that endpoint has work, until it gives False."""
        with self._lock:
            if not self._turns:
                threading.Thread(target=self._run, name="aiocoll-collector", daemon=True).start()
            self._turns[number] = take_turn

    def _run(self) -> None:
        while True:
            number = _native.await_work(self.queue)
            # The endpoint of a log that failed to open posts its number too, as it closes.
            if number in self._turns and not self._turns[number]():
                with self._lock:
                    del self._turns[number]
                    if not self._turns:
                        return
