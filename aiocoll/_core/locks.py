"""Locks that a signal handler cannot deadlock on.

A handler runs between any two steps of the main thread, so it may find that thread holding a lock
that the threads which finish its operation need. So a blocking wait gives them up meanwhile.
"""

import _thread
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_locks: set[weakref.ref[Any]] = set()


class _InterruptibleLock(_thread.RLock):  # type: ignore[misc]
    """An RLock that `with` does not leave held when a signal handler raises.

    Python 3.14 runs handlers between a compiled ``__enter__`` and the block, and then skips
    ``__exit__``. It runs none after an ``__enter__`` that is written in Python.
    """

    def __enter__(self: Any) -> bool:  # type: ignore[override]
        depth = self._recursion_count()
        try:
            self.acquire()
        except BaseException:
            if self._recursion_count() > depth:
                self.release()
            raise
        return True


def new_lock() -> threading.RLock:
    lock = _InterruptibleLock() if sys.version_info >= (3, 14) else threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


@contextmanager
def locks_released() -> Iterator[None]:
    """Release those that this thread holds, as `threading.Condition.wait` does with its own."""
    held = [lock for each in _locks.copy() if (lock := each()) is not None and lock._is_owned()]
    states = [lock._release_save() for lock in held]
    try:
        yield
    finally:
        for lock, state in zip(held, states, strict=True):
            lock._acquire_restore(state)
