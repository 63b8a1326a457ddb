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
    """A lock that `with` does not leave held when a signal handler raises.

    Python 3.14 runs handlers between a compiled ``__enter__`` and the block, and then skips
    ``__exit__``. It runs none after an ``__enter__`` that is written in Python.
    """

    reentrant: bool

    def __enter__(self: Any) -> bool:  # type: ignore[override]
        if (depth := self._recursion_count()) and not self.reentrant:
            raise RuntimeError("this thread holds the lock already, and would wait for itself")
        try:
            self.acquire()
        except BaseException:
            if self._recursion_count() > depth:
                self.release()
            raise
        return True


def interrupt_safe_lock(*, reentrant: bool = False) -> "threading.Lock | threading.RLock":
    """A lock that ``with`` never leaves held, whenever Ctrl-C comes.

    Python 3.14's own locks can stay held, and so can any version's ``with condition:``. For a
    condition, make ``threading.Condition(lock)`` and write ``with lock:``.

    Args:
        reentrant: Whether the thread that holds it may take it again.
    """
    if sys.version_info < (3, 14):
        return threading.RLock() if reentrant else threading.Lock()
    lock = _InterruptSafeLock()
    lock.reentrant = reentrant
    return lock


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


def new_lock() -> "threading.Lock | threading.RLock":
    """A reentrant `interrupt_safe_lock`, which its holder gives up during a future's ``wait``."""
    lock = interrupt_safe_lock(reentrant=True)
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
