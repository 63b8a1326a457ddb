"""A future whose result is computed from those of others."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from aiocoll._core.future import PEEK, Future, all_settled
from aiocoll._core.locks import interrupt_safe_lock

T = TypeVar("T")


def derive(futures: Sequence[Future[Any]], finish: Callable[[list[Any]], T]) -> Future[T]:
    """A future that is done when ``futures`` are, and whose result is ``finish(results)``.

    If any of them fails, so does this one, with the first failure in the list. Withdrawing it
    withdraws them all.

    Args:
        futures: aiocoll's futures.
        finish: Called once, with the list of their results, on the thread that first reads this.

    Example::

        mean = derive([group.allreduce(x)], lambda totals: totals[0] / group.world_size)
    """
    return _Derived(futures, finish)


class _Derived(Future[T]):
    """What `derive` returns. It subscribes to its parts only when somebody has to sleep."""

    _subscribed = False

    def __init__(self, futures: Sequence[Future[Any]], finish: Callable[[list[Any]], T]) -> None:
        super().__init__()
        self._parts = tuple(futures)
        self._finish: Callable[[list[Any]], T] | None = finish
        self._finishing = interrupt_safe_lock()

    @property
    def source(self) -> int | None:
        return next((part.source for part in self._parts if part.source is not None), None)

    def withdraw(self) -> None:
        for part in self._parts:
            part.withdraw()

    def _wait_cancelled(self) -> None:
        for part in self._parts:
            part._wait_cancelled()

    def _drive(self, mode: int) -> None:
        # Only the last, which tends to end last: a spin for each part would hold the loop.
        if mode != PEEK and self._parts and not self._parts[-1]._done:
            self._parts[-1]._drive(mode)
        if all(part.done() for part in self._parts):
            self._complete()
        elif mode != PEEK and not self._subscribed:
            all_settled(self._parts).add_done_callback(lambda _: self._complete())
            self._subscribed = True

    def _prepare_outcome(self) -> None:
        super()._prepare_outcome()
        with self._finishing:
            if self._finish is None:
                return
            # Reading every failure keeps the later ones, which follow from the first, unlogged.
            errors = [error for part in self._parts if (error := part.exception()) is not None]
            if errors:
                self._fail(errors[0], expected=True)
            else:
                try:
                    results = [part.result() for part in self._parts]
                    finish, self._finish = self._finish, _was_interrupted
                    self._value = finish(results)
                except Exception as error:
                    self._fail(error, expected=True)
            self._finish = None


def _was_interrupted(_: object) -> NoReturn:
    """Takes the place of ``finish``, whose effects must not be repeated after Ctrl-C."""
    raise RuntimeError("the result is lost, because computing it was interrupted")
