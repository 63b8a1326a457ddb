"""The collectives of a process group that a barrier has to wait for."""

from collections.abc import Iterable
from typing import Any

import aiocoll


class Outstanding:
    """The collectives that are under way, or have failed without the caller being told."""

    def __init__(self) -> None:
        self._futures: dict[aiocoll.Future[Any], None] = {}
        self._sweep_at = 1

    def add(self, future: aiocoll.Future[Any]) -> None:
        # A caller may drop a handle unread, and its tensors must not be kept for long.
        if len(self._futures) >= self._sweep_at:
            self.forget([f for f in self.futures() if f.done() and f.exception() is None])
            self._sweep_at = 2 * len(self._futures) or 1
        self._futures[future] = None

    def futures(self) -> list[aiocoll.Future[Any]]:
        return list(self._futures)

    def forget(self, futures: Iterable[aiocoll.Future[Any]]) -> None:
        """The caller has seen the outcome of those that are done."""
        for future in futures:
            if future.done():
                self._futures.pop(future, None)
        if not self._futures:
            self._sweep_at = 1
