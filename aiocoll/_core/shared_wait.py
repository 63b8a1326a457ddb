"""`SharedWait`: one caller's wait for an event that others may wait for too."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from aiocoll._core.errors import WithdrawnError
from aiocoll._core.future import PEEK, Future, Promise

T = TypeVar("T")


class SharedWait(Promise[T]):
    """A future that ends as ``event`` does, unless it is withdrawn first.

    The event refers to it only while it is waited for, so those that were given up do not pile up.

    Args:
        event: A future that several callers may wait for.
        label, rank: The wait's name and this rank, for the `WithdrawnError`.
    """

    def __init__(self, event: Future[T], label: str, rank: int) -> None:
        super().__init__()
        self._event, self._label, self._rank = event, label, rank

    def withdraw(self) -> None:
        """End this wait with `WithdrawnError`, and leave ``event`` as it is."""
        self._drive(PEEK)
        with suppress(RuntimeError):  # It has ended already.
            error = WithdrawnError(f"{self._label} was withdrawn", [self._rank])
            self.set_exception(error, expected=True)
        while self._event._unsubscribe(self._follow):
            pass

    def _drive(self, mode: int) -> None:
        if self._event.done():
            self._follow(self._event)

    def _follow(self, event: Future[T]) -> None:
        with suppress(RuntimeError):
            self._claim()
            self._value, self._failure = event._value, event._failure
            self._complete()

    def _subscribe(self, callback: Callable[[Any], object]) -> None:
        super()._subscribe(callback)
        if not self._done:
            self._event._subscribe(self._follow)

    def _unsubscribe(self, callback: Callable[[Any], object]) -> bool:
        if found := super()._unsubscribe(callback):
            self._event._unsubscribe(self._follow)
        return found
