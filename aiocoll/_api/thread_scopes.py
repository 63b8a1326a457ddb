"""Thread scopes: the operations that a thread starts in one pair only with those of the same name.

Each gets the scope's name in its key or tag, so code that knows nothing of keys can run many times
at once, in a different order on each rank. Unlike a `Scope`, one spans whatever groups its
thread uses, which not every rank of those groups enters. So the matcher cannot count its exits.
"""

import hashlib
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any

from aiocoll._api.group import Group, open_groups
from aiocoll._core.call_keys import decode_key, encode_key
from aiocoll._core.errors import CollectiveTimeout, WithdrawnError
from aiocoll._core.future import Future, in_callback, unlogged
from aiocoll._core.limits import MAX_NAME_BYTES
from aiocoll._core.locks import new_lock
from aiocoll._ops import fixed_size
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Plan
from aiocoll._runtime.fast_path import scoped_threads

_REMEMBERED = 4096  # Withdrawn scopes.
# A thread may wait for other ranks in ways that no future shows.
_QUIET_SECONDS = 0.25


class ThreadScopes:
    """One rank's thread scopes of one kind, which are likely to use the same groups.

    Args:
        unique: Keys and tags that start with this pair as they are, whatever the scope.
        groups: Those that a withdrawal must reach even if no scope has used them yet.

    Example::

        scope = scopes.open(f"request {number}")
        with scope.entered():
            model(x)  # Its collectives pair only with those of the same request.
        scope.close()
    """

    def __init__(self, unique: str, groups: Iterable[Group] = ()) -> None:
        self._unique = encode_key(unique)
        self._lock = new_lock()
        self._groups: weakref.WeakSet[Group] = weakref.WeakSet(groups)
        self._withdrawn: deque[str] = deque(maxlen=_REMEMBERED)
        self._complete = False  # Whether a scope has run to its end, and so shown the groups.

    def open(self, name: str) -> "ThreadScope":
        """Make a scope, whose operations pair only with those of the other ranks' of that name.

        Args:
            name: It must be new, since a withdrawal is for good.
        """
        return ThreadScope(name, self)

    def _note(self, group: Group) -> None:
        if group not in self._groups:
            with self._lock:
                self._groups.add(group)
                missed = list(self._withdrawn)
            for name in missed:
                _ban(group, name)

    def _withdraw(self, name: str) -> None:
        with self._lock:
            self._withdrawn.append(name)
            groups = set(self._groups)
        if not self._complete:
            # The other ranks may wait in any group. But a process that has several ranks of a group
            # cannot tell which of its groups are this rank's.
            candidates = list(open_groups)
            if len({each.name for each in candidates}) == len(candidates):
                groups.update(candidates)
        for group in groups:
            _ban(group, name)


class ThreadScope:
    """A name under which a thread's operations pair, whatever groups they are in.

    Made by `ThreadScopes.open`. Work in it with `entered`, and end it with `close` or `withdraw`.
    """

    def __init__(self, name: str, scopes: ThreadScopes) -> None:
        self.name = name
        self._scopes = scopes
        self._futures: deque[Future[Any]] = deque()
        self._used_at: float | None = None
        self._has_communicated = self._withdrawn = False

    @staticmethod
    def current() -> "ThreadScope | None":
        """The one that this thread is in. A done callback is in none, as any thread may run it."""
        return None if in_callback() else scoped_threads.get(threading.get_ident())

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Put this thread's operations in the scope. One thread at a time may."""
        if self._has_communicated:  # It may now wait for what it started then.
            self.touch()
        with _switched_to(self):
            try:
                yield
            finally:
                self._used_at = None

    def touch(self) -> None:
        """Note that the thread communicates by other means than a group."""
        self._used_at, self._has_communicated = monotonic(), True

    def may_be_waiting(self) -> bool:
        """Whether the thread that is in it may be waiting for another rank. For any thread."""
        if (used_at := self._used_at) is None:
            return False
        unfinished = any(not each._done for each in self._futures.copy())
        return unfinished or monotonic() > used_at + _QUIET_SECONDS

    def close(self) -> None:
        """End it, once this rank has made all of its calls."""
        self._scopes._complete = True
        self._futures.clear()

    def withdraw(self) -> None:
        """Fail its unmatched operations and all later ones, and its collectives on every rank."""
        if not self._withdrawn:
            self._withdrawn = True
            self._scopes._withdraw(self.name)
            futures, self._futures = self._futures, deque()
            for future in futures.copy():
                future.withdraw()

    def _start(
        self,
        group: Group,
        kind: str,
        key: bytes,
        peer: int | None,
        plan: Plan[Any],
        timeout: object,
        operands: Operands | None,
    ) -> Future[Any]:
        """Start one of the group's operations in this scope, in place of its dispatcher."""
        start = group._dispatcher.start
        if in_callback() or kind == "split":
            return start(kind, key, peer, plan, timeout, operands)
        if self._withdrawn:
            raise WithdrawnError(f"group {group.name!r}: {self.name} was given up", [group.rank])
        self._scopes._note(group)
        self.touch()
        # A rank that withdraws cannot know the keys of the others, so each has a barrier with it.
        sentinel = None
        if key and group._dispatcher.counts_as(kind) == "barrier":
            sentinel = start(
                "barrier", _keyed(self.name), None, fixed_size.barrier(), timeout, None
            )
            unlogged(sentinel)
        if operands is not None:
            operands.scope = self
        future = start(kind, self._rename(key), peer, plan, timeout, operands)
        if sentinel is not None:
            sentinel.add_done_callback(partial(_withdraw_with, future))
        futures = self._futures
        while futures and futures[0]._done:
            futures.popleft()
        futures.append(future)
        if self._withdrawn:
            future.withdraw()
        if operands is not None and operands.other_scopes:
            # Both may have filled the array by now, and another rank may have them the other way.
            unlogged(future)
            for scope in self, *operands.other_scopes:
                scope.withdraw()
            raise ValueError(
                f"{kind} was given memory that {operands.other_scopes[0].name} is using at the "
                "same time. Give each call arrays of its own, or all calls one key"
            )
        return future

    def _rename(self, key: bytes) -> bytes:
        """An encoded key or tag, as the other ranks see it."""
        if in_callback() or key.startswith(self._scopes._unique):
            return key
        return _fit(f"{self.name}/{decode_key(key)!a}" if key else self.name)


@contextmanager
def unscoped() -> Iterator[None]:
    """Leave this thread's scope for a while, for operations that pair with ones outside it."""
    with _switched_to(None):
        yield


@contextmanager
def _switched_to(scope: ThreadScope | None) -> Iterator[None]:
    thread = threading.get_ident()
    outer = scoped_threads.pop(thread, None)
    if scope is not None:
        scoped_threads[thread] = scope
    try:
        yield
    finally:
        scoped_threads.pop(thread, None)
        if outer is not None:
            scoped_threads[thread] = outer


def _fit(text: str) -> bytes:
    data = text.encode()
    return encode_key(text if len(data) <= MAX_NAME_BYTES else hashlib.sha256(data).hexdigest())


def _keyed(name: str) -> bytes:
    return _fit(f"{name}/keyed")


def _ban(group: Group, name: str) -> None:
    if not group.closed:
        group._dispatcher.native.ban(_fit(name))
        group._dispatcher.native.ban(_keyed(name))


def _withdraw_with(future: Future[Any], sentinel: Future[Any]) -> None:
    error = sentinel.exception()
    if isinstance(error, WithdrawnError) and not isinstance(error, CollectiveTimeout):
        future.withdraw()
