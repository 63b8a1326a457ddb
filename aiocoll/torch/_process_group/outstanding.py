"""The collectives of a process group that a barrier has to wait for."""

from collections.abc import Iterable, Sequence
from typing import Any

import aiocoll
from aiocoll.lowlevel import Promise, derive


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


def barrier_after(
    barrier: aiocoll.Future[None], earlier: Sequence[aiocoll.Future[Any]]
) -> aiocoll.Future[None]:
    """A future that fails as soon as ``barrier`` does, and otherwise also waits for ``earlier``."""
    if not earlier:
        return barrier
    rest = derive(earlier, lambda _: None)
    over: Promise[None] = Promise()

    def follow(_: object) -> None:
        (barrier if barrier.exception() else rest).add_done_callback(
            lambda _: over.set_result(None)
        )

    barrier.add_done_callback(follow)
    return derive([over, barrier], lambda _: rest.result())
