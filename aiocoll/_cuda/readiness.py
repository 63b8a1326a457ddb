"""Tells when the work that a message follows has ended, without a thread for each message."""

import os
import queue
import threading
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from aiocoll._core.future import Promise
from aiocoll._core.locks import new_lock
from aiocoll._cuda.device import Device, Event, have_ended

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.00005, 0.002
_IDLE_SECONDS = 1.0

_Watch = tuple[Device, Sequence[Event], Promise[None]]


class _Poller:
    """A thread that runs while there are events to look at."""

    def __init__(self) -> None:
        self._new: queue.SimpleQueue[_Watch] = queue.SimpleQueue()
        self._lock = new_lock()
        self._running = False

    def add(self, device: Device, events: Sequence[Event], ended: Promise[None]) -> None:
        with self._lock:
            self._new.put((device, events, ended))
            if not self._running:
                threading.Thread(target=self._run, name="aiocoll-producers", daemon=True).start()
                self._running = True

    def _run(self) -> None:
        waiting: list[_Watch] = []
        since = monotonic()
        while True:
            pause = min(max((monotonic() - since) / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            with suppress(queue.Empty):
                waiting.append(self._new.get(timeout=pause if waiting else _IDLE_SECONDS))
                since = monotonic()
                while True:
                    waiting.append(self._new.get_nowait())
            with self._lock:
                if not waiting and self._new.empty():
                    self._running = False
                    return
            waiting = [each for each in waiting if not _resolve(*each)]


def _resolve(device: Device, events: Sequence[Event], ended: Promise[None]) -> bool:
    if not ended._done and have_ended(device, events):
        ended._succeed(None)
    return ended._done


_poller = _Poller()


def when_ended(device: Device, events: Sequence[Event]) -> Promise[None]:
    """Resolves once the events are done. Whoever resolves it sooner ends the watch."""
    ended: Promise[None] = Promise()
    _poller.add(device, events, ended)
    return ended


def _forget() -> None:
    global _poller
    _poller = _Poller()


os.register_at_fork(after_in_child=_forget)
