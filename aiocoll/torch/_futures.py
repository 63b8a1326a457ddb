"""A future made of other futures."""

import itertools
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Self, TypeVar

from .. import Future

T = TypeVar("T")


def derive(futures: Sequence[Future[Any]], finish: Callable[[list[Any]], T]) -> Future[T]:
    """A future that is done when ``futures`` are, and whose result is ``finish(results)``.

    That is computed once, on the thread that first reads it. If any of them fails, so does this
    one, with the first failure in the list.
    """
    return _Derived(futures, finish)


def behind(gate: Future[Any], futures: Sequence[Future[Any]]) -> Future[None]:
    """A future that fails as soon as ``gate`` does, and otherwise also waits for ``futures``."""
    return _Behind([gate, *futures], lambda _: None)


class _Derived(Future[T]):
    def __init__(self, futures: Sequence[Future[Any]], finish: Callable[[list[Any]], T]) -> None:
        super().__init__()
        self._parts = tuple(futures)
        self._finish: Callable[[list[Any]], T] | None = finish
        self._finishing = threading.Lock()
        self._error: BaseException | None = None
        self._answer: T

    @property
    def source(self) -> int | None:
        return next((part.source for part in self._parts if part.source is not None), None)

    def done(self) -> bool:
        return all(part.done() for part in self._parts)

    def result(self) -> T:
        if (error := self.exception()) is not None:
            raise error
        return self._answer

    def exception(self) -> BaseException | None:
        # Reading every failure keeps the later ones, which follow from the first, out of the log.
        errors = [error for part in self._parts if (error := part.exception()) is not None]
        with self._finishing:
            if self._finish is not None:
                if errors:
                    self._error = errors[0]
                else:
                    try:
                        self._answer = self._finish([part.result() for part in self._parts])
                    except Exception as error:
                        self._error = error
                self._finish = None
        return self._error

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        if not callable(callback):
            raise TypeError(f"a callback must be callable, not {type(callback).__name__}")
        countdown = itertools.count(len(self._parts), -1)

        def count(_: object = None) -> None:
            if not next(countdown):
                callback(self)

        for part in self._parts:
            part.add_done_callback(count)
        count()

    def withdraw(self) -> None:
        for part in self._parts:
            part.withdraw()

    def on_stream(self, stream: Any) -> Any:
        # ``finish`` may read the data, so this waits for the end, which serves every stream.
        return self

    def wait(self, timeout: float | None = None) -> T:
        deadline = None if timeout is None else monotonic() + timeout
        for part in self._parts:
            try:
                part.wait(None if deadline is None else max(0, deadline - monotonic()))
            except Exception as error:
                if part.done():
                    continue
                if isinstance(error, TimeoutError):
                    raise TimeoutError(
                        f"not done after {timeout} s; the operation goes on"
                    ) from None
                raise
        return self.result()

    def __await__(self) -> Generator[Any, None, T]:
        for part in self._parts:
            with suppress(Exception):  # result() raises the first, once all are done.
                yield from part.__await__()
        return self.result()


class _Behind(_Derived[None]):
    def done(self) -> bool:
        self._look_at_gate()
        return super().done()

    def exception(self) -> BaseException | None:
        self._look_at_gate()
        return super().exception()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        def opened(_: object) -> None:
            self._look_at_gate()
            _Derived.add_done_callback(self, callback)

        self._parts[0].add_done_callback(opened)

    def wait(self, timeout: float | None = None) -> None:
        start = monotonic()
        self._parts[0].wait(timeout)
        return super().wait(None if timeout is None else max(0, start + timeout - monotonic()))

    def _look_at_gate(self) -> None:
        gate = self._parts[0]
        if gate.done() and gate.exception() is not None:
            self._parts = (gate,)
