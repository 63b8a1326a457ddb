"""Puts the work of concurrent calls in one order on all ranks of a group."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from aiocoll import CollectiveError, Group
from aiocoll.lowlevel import ThreadScope, ThreadScopes, interrupt_safe_lock


class Turns:
    """One rank's part. The ranks meet in a call's scope, and then take a number from rank 0."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._scopes = ThreadScopes(name)
        self._numbers = itertools.count()
        self._lock = interrupt_safe_lock(reentrant=True)
        self._changed = threading.Condition(self._lock)
        self._ended = 0
        self._error: CollectiveError | None = None

    @contextmanager
    def taken(self, ranks: Group, scope: ThreadScope) -> Iterator[None]:
        """For a thread that is in ``scope``. No other thread's block runs beside this one."""
        ranks.barrier().wait()
        # Every rank passes the barrier or none does, so each must now go on even if it gives up.
        number = np.array(next(self._numbers))
        try:
            with self._scopes.open(f"{scope.name}/{self._name}").entered():
                ranks.broadcast(number, timeout=float("inf")).wait()
        except CollectiveError as error:
            self._error = error
        with self._lock:
            self._changed.wait_for(lambda: self._error or self._ended == number)
            if self._error:
                self._changed.notify_all()
                raise self._error
        try:
            yield
        finally:
            with self._lock:
                self._ended += 1
                self._changed.notify_all()
