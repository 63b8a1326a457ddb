"""Locks that a signal handler cannot deadlock on.

A handler runs between any two steps of the main thread, so it may find that thread holding a lock
that the threads which finish its operation need. So a blocking wait gives them up meanwhile.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_locks: set[weakref.ref[Any]] = set()


def new_lock() -> threading.RLock:
    lock = threading.RLock()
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
