"""`Future.on_stream`: a stream waits for the operation, so that its caller need not."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from aiocoll._cuda.streams import handle_of, refuse_capture

if TYPE_CHECKING:
    from aiocoll._core.future import Future

T = TypeVar("T")


class OnStream(Generic[T]):
    """Await it, or call `wait`. The thread that does so is the one that makes the stream wait."""

    __slots__ = ("_future", "_handle", "_handoff", "_stream")

    def __init__(self, future: "Future[T]", stream: object) -> None:
        self._future = future
        self._handle = handle_of(stream)
        self._stream = stream  # It may be all that keeps the handle valid.
        self._handoff = future._handoff

    def wait(self, timeout: float | None = None) -> T:
        """Block this thread instead. A TimeoutError from ``timeout`` withdraws nothing."""
        if self._handoff is None:
            return self._future.wait(timeout)
        self._future._launched().wait(timeout)
        return self._result()

    def __await__(self) -> Generator[Any, None, T]:
        future = self._future
        if self._handoff is None:
            return (yield from future.__await__())
        try:
            yield from future._launched().__await__()
        except GeneratorExit:
            raise
        except BaseException:
            future._wait_cancelled()
            raise
        return self._result()

    def _result(self) -> T:
        if self._future.done():
            return self._future.result()
        assert self._handoff is not None
        device, event, result = self._handoff.result()
        refuse_capture(device, self._handle)
        event.precede(self._handle)
        return result  # type: ignore[no-any-return]
