"""Locks that a signal handler cannot deadlock on.

A handler runs between any two steps of the main thread. If it raises, as at Ctrl-C, no lock may
stay held. If it waits for an operation, the threads which finish that may need a lock of its own.
"""

import _thread
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_locks: set[weakref.ref[Any]] = set()


class _InterruptSafeLock(_thread.RLock):  # type: ignore[misc]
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


def interrupt_safe_lock() -> threading.RLock:
    """A reentrant lock that ``with`` never leaves held, whenever Ctrl-C comes.

    Python 3.14's own locks can stay held, and so can any version's ``with condition:``. For a
    condition, make ``threading.Condition(lock)`` and write ``with lock:``.
    """
    return _InterruptSafeLock() if sys.version_info >= (3, 14) else threading.RLock()


class InterruptSafeEvent(threading.Event):
    """An event that the main thread may set. The usual `set` has a ``with condition:``."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = interrupt_safe_lock()
        self._cond = threading.Condition(self._lock)

    def set(self) -> None:
        with self._lock:
            self._flag = True
            self._cond.notify_all()


def new_lock() -> threading.RLock:
    """An `interrupt_safe_lock` that its holder gives up during a future's blocking ``wait``."""
    lock = interrupt_safe_lock()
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
