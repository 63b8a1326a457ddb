"""What a subscriber hands over: an update that is whole, or one that is still arriving."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from aiocoll import Future
from aiocoll.lowlevel import Promise, interrupt_safe_lock

# How much of a stream, as it was sent, may wait for its consumer.
_QUEUED_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Update:
    """One whole version of the weights, as a `Subscriber` gives it."""

    version: int
    """What the publisher gave to `Publisher.publish`."""
    state: dict[str, Any] = field(repr=False)
    """The arrays by name, each with the dtype, device and sharding that it has in ``like``.

    They stay untouched at least until the next update has been handed over.
    """


class StreamedUpdate:
    """One version of the weights as it arrives: an async or plain iterator of ``(name, array)``.

    Each array is laid out as in ``like``, and is the consumer's to keep. The version is whole only
    if the iteration ends without an error.

    Attributes:
        version: What the publisher gave to `Publisher.publish`.

    Raises:
        CollectiveError: From the iteration, if the update is cut short. The subscriber goes on
            with the next one.
    """

    def __init__(self, version: int) -> None:
        self.version = version
        self._lock = interrupt_safe_lock(reentrant=True)
        self._items: deque[tuple[tuple[str, Any], int]] = deque()  # Each with the bytes it frees.
        self._queued = 0
        self._unowned = 0  # The bytes of tensors that are not complete.
        self._ended = False
        self._error: Exception | None = None
        self._has_lost_items = False
        self._changed: Promise[None] = Promise()

    def __repr__(self) -> str:
        return f"StreamedUpdate(version={self.version})"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        while isinstance(item := self._take(), Future):
            await item
        if item is None:
            raise StopAsyncIteration
        return item

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Any]:
        while isinstance(item := self._take(), Future):
            item.wait()
        if item is None:
            raise StopIteration
        return item

    def _take(self) -> tuple[str, Any] | Future[None] | None:
        """The next item, or what to wait for, or None at the end."""
        with self._lock:
            if self._error is not None:
                raise self._error
            if not self._items:
                return None if self._ended else self._changed
            item, nbytes = self._items.popleft()
            self._queued -= nbytes
            self._notify()
            return item

    def _put(self, items: Sequence[tuple[str, Any]], nbytes: int = 0) -> None:
        """Add the tensors that a bucket of that size has completed."""
        with self._lock:
            self._unowned += nbytes
            if items and self._error is not None:
                self._has_lost_items = True
            elif items:
                self._items.extend((item, 0) for item in items[:-1])
                self._items.append((items[-1], self._unowned))
                self._queued += self._unowned
                self._unowned = 0
                self._notify()

    def _unread(self) -> int:
        with self._lock:
            return len(self._items)

    def _room(self) -> Future[None] | None:
        """What to wait for before more is put, if anything."""
        with self._lock:
            return self._changed if self._queued > _QUEUED_BYTES else None

    def _end(self, error: Exception | None = None) -> None:
        """Only the first end counts. After an error, the items are thrown away."""
        with self._lock:
            if self._ended:
                return
            self._ended, self._error = True, error
            if error is not None:
                self._has_lost_items = bool(self._items)
                self._items.clear()
                self._queued = 0
            self._notify()

    def _notify(self) -> None:
        changed, self._changed = self._changed, Promise()
        changed.set_result(None)
