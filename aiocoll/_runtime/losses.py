"""`Losses`: the ranks that a group has lost, and the wait for the first."""

from collections.abc import Iterable

from aiocoll._core import reactor
from aiocoll._core.errors import GroupClosedError
from aiocoll._core.future import Future, Promise


class Losses:
    """For any thread. Waiters are woken from the reactor, where no lock of the group is held."""

    def __init__(self, name: str, rank: int) -> None:
        self._closed_text = f"group {name!r} was closed on rank {rank} before it lost a rank"
        self._ranks: set[int] = set()
        self._closed = False
        # All waits share it, so one that is cancelled leaves nothing.
        self._first: Promise[list[int]] = Promise()
        self._loop = reactor.loop()

    @property
    def ranks(self) -> list[int]:
        return sorted(self._ranks.copy())

    def add(self, ranks: Iterable[int]) -> None:
        if not self._closed:
            self._ranks.update(ranks)
            self._settle_soon()

    def close(self) -> None:
        self._closed = True
        self._settle_soon()

    def wait(self) -> Future[list[int]]:
        if not self._ranks:
            return self._first
        known: Promise[list[int]] = Promise()
        known.set_result(self.ranks)
        return known

    def _settle_soon(self) -> None:
        if not self._first.done():
            self._loop.call_soon_threadsafe(self._settle)

    def _settle(self) -> None:
        if self._first.done():
            return
        if self._ranks:
            self._first.set_result(self.ranks)
        elif self._closed:
            self._first.set_exception(GroupClosedError(self._closed_text), expected=True)
