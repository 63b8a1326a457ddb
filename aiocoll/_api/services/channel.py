"""`Channel`: a two-way stream of arrays and objects between two ranks."""

import asyncio
import math
from types import TracebackType
from typing import Any, NoReturn, cast

import anyio
from anyio.abc import ObjectStream
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from aiocoll._api.services.anyio_backend import anyio_loaded
from aiocoll._api.services.channel_end import ChannelEnd, cause_of, is_end, is_miss
from aiocoll._core.call_keys import encode_key
from aiocoll._core.errors import CollectiveError, GroupClosedError, MismatchError, PeerLostError
from aiocoll._core.future import Future
from aiocoll._core.limits import MAX_CHANNEL_CAPACITY
from aiocoll._core.outcomes import Withdrawn
from aiocoll._core.validation import check_integer, check_rank
from aiocoll._runtime.dispatcher import Dispatcher

# The asyncio tasks whose cancellation came too late for a send, and is yet to be made again.
_postponed: set[asyncio.Task[Any]] = set()


class ChannelPeerLost(PeerLostError, anyio.BrokenResourceError):
    """The peer has left the group without closing the channel, or the group is broken."""


class ChannelGroupClosed(GroupClosedError, anyio.ClosedResourceError):
    """The channel's group has been closed on this rank."""


class Channel(ObjectStream[Any]):
    """A two-way `anyio.abc.ObjectStream` of arrays and objects, made by `Group.channel`.

    Items arrive in order, and up to ``capacity`` of them travel while the reader is busy. Any
    number of tasks may send and receive. Close it with ``async with`` or `aclose`::

        async with group.channel(0) as source, group.channel(2) as sink:
            async for batch in source:
                await sink.send(layer(batch))

    If an exception or a cancellation ends the block, the peer's `receive` raises
    `anyio.BrokenResourceError` after the last item, so that it knows the stream to be incomplete.
    """

    def __init__(
        self, dispatcher: Dispatcher, peer: object, name: object, capacity: object
    ) -> None:
        peer = check_rank(peer, "peer", dispatcher.info.size)
        if peer == dispatcher.rank:
            raise ValueError(
                f"peer={peer} is this rank. Within one, use anyio.create_memory_object_stream()"
            )
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {type(name).__name__}")
        encode_key(name, "name")
        capacity = check_integer(capacity, "capacity", 1, MAX_CHANNEL_CAPACITY)
        self._end = ChannelEnd(dispatcher, peer, name, capacity)
        self._sends: set[Future[Any]] = set()
        self._is_open = False

    def __repr__(self) -> str:
        return f"<aiocoll.Channel, {self._end.label}{', closed' if self._end.closed else ''}>"

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close("" if kind is None else kind.__name__)

    async def send(self, item: Any) -> None:
        """Send an array or an object, once the peer has room for it.

        When this returns, the item has left, and its arrays may be changed. If it is cancelled,
        the item does not arrive. One that has begun to move is finished first, so the call
        returns, and the cancellation takes effect at the task's next wait. If the peer freezes
        just then, that lasts until it goes on or counts as lost, after ``heartbeat_timeout``.

        Args:
            item: An array, or an object as for `Group.send_object`.

        Raises:
            anyio.BrokenResourceError: The peer has closed its end. If it was lost, or the group is
                broken, this is also a `PeerLostError`.
            anyio.ClosedResourceError: This end or its group is closed, or `send_eof` was called.
            MismatchError: The two ends were given different capacities.
            TypeError: The item cannot be sent. The channel stays usable.
        """
        if not self._is_open:
            await anyio_loaded()
        await (checkpoint() if _postponed else checkpoint_if_cancelled())
        end = self._end
        if not (self._is_open or end.sent_end):
            await self._until_open()
        if end.sent_end:
            raise self._closed()
        try:
            sending = end.send(item)
            self._sends.add(sending)
            try:
                await sending
            except anyio.get_cancelled_exc_class():
                if not await _has_left(sending):
                    raise
            finally:
                self._sends.discard(sending)
        except MismatchError:
            raise anyio.BrokenResourceError(f"{end.label} was closed by that rank") from None
        except CollectiveError as error:
            self._raise_for(error)

    async def receive(self) -> Any:
        """Take the next item. If this is cancelled, the item goes to the next call.

        Raises:
            anyio.EndOfStream: The peer has closed its end or called `send_eof`, and all that it
                sent has been taken.
            anyio.BrokenResourceError: All that had arrived has been taken, and the peer's
                ``async with`` block has failed. Or the peer was lost, or the group is broken, and
                then this is also a `PeerLostError`.
            anyio.ClosedResourceError: This end or its group is closed.
            MismatchError: The two ends were given different capacities.
        """
        if not self._is_open:
            await anyio_loaded()
        await checkpoint_if_cancelled()
        end = self._end
        if not self._is_open:
            await self._until_open()
        while not end.closed:
            receive = None
            try:
                item = await (receive := end.next_receive())
            except (PeerLostError, GroupClosedError) as error:
                self._raise_for(error)
            except Exception:  # Of this item alone, such as one that cannot be decoded.
                if receive is None or end.take(receive):
                    raise
                continue
            if not is_miss(item):
                if end.take(receive):
                    return item
            elif is_end(item) and not end.closed:
                if cause := cause_of(cast(Withdrawn, item)):
                    raise anyio.BrokenResourceError(f"{end.label} was cut short there by {cause}")
                raise anyio.EndOfStream
            else:
                end.take(receive)
        raise self._closed()

    async def send_eof(self) -> None:
        """End the peer's ``async for`` after the items sent so far. This end can still receive."""
        self._end.send_end()

    async def aclose(self) -> None:
        """Close this end, without waiting for the peer.

        What has been sent still arrives, and what has not been read is dropped. The peer's sends
        raise `anyio.BrokenResourceError`, and this end's calls `anyio.ClosedResourceError`.
        """
        self._close("")

    def _close(self, cause: str) -> None:
        for sending in self._sends.copy():
            sending.withdraw()
        self._end.close(cause)

    async def _until_open(self) -> None:
        try:
            await self._end.opened
        except CollectiveError as error:
            self._raise_for(error)
        self._is_open = True

    def _closed(self) -> anyio.ClosedResourceError:
        state = "is closed" if self._end.closed else "cannot send after send_eof()"
        return anyio.ClosedResourceError(f"{self._end.label} {state}")

    def _raise_for(self, error: CollectiveError) -> NoReturn:
        if self._end.closed:
            raise self._closed() from None
        if isinstance(error, PeerLostError):
            raise ChannelPeerLost(str(error), error.ranks) from None
        if isinstance(error, GroupClosedError):
            raise ChannelGroupClosed(str(error)) from None
        raise error


async def _has_left(sending: Future[Any]) -> bool:
    """Call off a send whose task was cancelled. True if that came too late."""
    sending.withdraw()
    # A cancel scope goes on cancelling, but asyncio cancels a task only once.
    by_scope = anyio.current_effective_deadline() == -math.inf
    with anyio.CancelScope(shield=True):
        while not sending.done():
            try:
                await sending._settled()
            except asyncio.CancelledError:
                by_scope = False
    if sending.exception() is not None:
        return False
    if not by_scope and (task := asyncio.current_task()) is not None:
        _postponed.add(task)
        task.get_loop().call_soon(_cancel_again, task, task.cancelling())
    return True


def _cancel_again(task: asyncio.Task[Any], requests: int) -> None:
    """Unless the task has left the `asyncio.timeout` block that cancelled it."""
    _postponed.discard(task)
    if task.cancelling() >= requests:
        task.uncancel()
        task.cancel()
