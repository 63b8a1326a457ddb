"""Moves an update's buckets: out of a publisher's rank, and through a replica's."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aiocoll import CollectiveError, Future, Group
from aiocoll.lowlevel import unlogged
from aiocoll.weights._bucketing import BUCKET_BYTES, Bucket
from aiocoll.weights._packing import Snapshot
from aiocoll.weights._tasks import settle, work_on_arrays

Bytes: TypeAlias = NDArray[np.uint8]

# How many buckets a rank has on their way out, and how many on their way in.
_WINDOW = 3
# How often, within `Relay.stall_seconds`, a rank that waits says so to the next replica.
_TICKS = 4


class Buffers:
    """Memory for buckets, which is kept because fresh pages are slow.

    One is given back only after its operations have succeeded: an aborted engine may still use it.
    """

    def __init__(self) -> None:
        self._free: list[Bytes] = []

    def take(self) -> Bytes:
        return self._free.pop() if self._free else np.empty(BUCKET_BYTES, np.uint8)

    def give(self, buffer: Bytes) -> None:
        self._free.append(buffer)

    def clear(self) -> None:
        self._free.clear()


def _entry(bucket: Bucket) -> int:
    """The rank through which a bucket enters a replica, so that it crosses to that only once."""
    return bucket.destinations[bucket.index % len(bucket.destinations)]


async def feed(
    group: Group, first: int, snapshot: Snapshot, buckets: Sequence[Bucket], buffers: Buffers
) -> None:
    """Send this rank's buckets to the replica whose ranks in ``group`` begin at ``first``.

    However it ends, nothing reads the snapshot's arrays afterwards. A failure aborts the group.
    """
    sends: deque[tuple[Future[None], Bytes]] = deque()

    async def keep_at_most(count: int) -> None:
        while len(sends) > count:
            await sends[0][0]
            buffers.give(sends.popleft()[1])

    rank = group.rank
    try:
        for bucket in buckets:
            if bucket.source == rank:
                await keep_at_most(_WINDOW - 1)
                buffer = buffers.take()
                data = await work_on_arrays(
                    partial(snapshot.pack, bucket, buffer), on_gpu=snapshot.on_gpu
                )
                sends.append((group.send(data, first + _entry(bucket)), buffer))
        await keep_at_most(0)
    except BaseException:
        group.abort()
        await settle(sent for sent, _ in sends)
        raise


@dataclass
class _InFlight:
    """One bucket, from the start of its receive to the end of its sends."""

    bucket: Bucket
    data: Bytes
    buffer: Bytes | None
    received: Future[Any]
    shared: list[Future[None]] = field(default_factory=list)  # With the replica's other ranks.
    passed_on: Future[None] | None = None


@dataclass
class Relay:
    """Receives one rank's buckets, and passes each on as it arrives.

    In a group of two parties, the one that sends has the lower ranks. If the next replica fails or
    stalls, its group is aborted and the rest goes on. Any other failure aborts both groups.

    The replica before this one is given up when it has sent nothing for ``stall_seconds``. So
    that it is not blamed for a wait further up, a rank that is waiting itself sends notes.
    """

    rank: int
    size: int
    upstream: Group
    downstream: Group | None
    from_publisher: bool
    stall_seconds: float
    buffers: Buffers
    _note_in: Future[Any] | None = None
    _note_out: Future[None] | None = None

    async def run(
        self,
        buckets: Sequence[Bucket],
        place: Callable[[Bucket], Bytes | None],
        take: Callable[[Bucket, Bytes], Awaitable[None]],
    ) -> None:
        """Call ``take`` for each bucket, in order. ``place`` may say where to receive one."""
        waiting = (bucket for bucket in buckets if self.rank in bucket.destinations)
        coming: deque[_InFlight] = deque()
        going: deque[_InFlight] = deque()
        try:
            if not self.from_publisher:
                self._expect_note()
            while True:
                for bucket in islice(waiting, _WINDOW - len(coming)):
                    coming.append(self._receive(bucket, place(bucket)))
                while len(going) >= (_WINDOW if coming else 1):
                    await self._finish(going[0])
                    going.popleft()
                if not coming:
                    return
                await self._from_upstream(coming[0].received)
                going.append(flight := coming.popleft())
                self._pass_on(flight)
                await take(flight.bucket, flight.data)
        except BaseException:
            self.upstream.abort()
            self._drop_downstream()
            await settle(
                future
                for each in (*coming, *going)
                for future in (each.received, *each.shared, each.passed_on)
                if future is not None
            )
            raise
        finally:
            for note in self._note_in, self._note_out:
                if note is not None:
                    note.withdraw()

    def _receive(self, bucket: Bucket, data: Bytes | None) -> _InFlight:
        buffer = None
        if data is None:
            data = (buffer := self.buffers.take())[: bucket.nbytes]
        if (entry := _entry(bucket)) != self.rank:
            source = self.upstream.world_size - self.size + entry
        else:
            source = bucket.source if self.from_publisher else self.rank
        return _InFlight(bucket, data, buffer, self.upstream.recv(source, out=data))

    def _pass_on(self, flight: _InFlight) -> None:
        if _entry(flight.bucket) != self.rank:
            return
        first = self.upstream.world_size - self.size
        for rank in flight.bucket.destinations:
            if rank != self.rank:
                flight.shared.append(self.upstream.send(flight.data, first + rank))
        if self.downstream is not None:
            try:
                flight.passed_on = self.downstream.send(flight.data, self.size + self.rank)
            except CollectiveError:
                self._drop_downstream()

    async def _finish(self, flight: _InFlight) -> None:
        for shared in flight.shared:
            await self._from_upstream(shared)
        if flight.passed_on is not None:
            try:
                async with asyncio.timeout(self.stall_seconds):
                    await flight.passed_on
            except (CollectiveError, TimeoutError):
                self._drop_downstream()
                await settle([flight.passed_on])
                return
        if flight.buffer is not None:
            self.buffers.give(flight.buffer)

    async def _from_upstream(self, future: Future[Any]) -> None:
        silent_ticks = 0
        while not future.done():
            _, pending = await asyncio.wait([future], timeout=self.stall_seconds / _TICKS)  # type: ignore[type-var]
            if not pending:
                break
            self._send_note()
            # The publisher is waited for without a limit: nobody else could take its place.
            if self._note_in is not None:
                if self._note_in.done():
                    self._expect_note()
                    silent_ticks = 0
                elif (silent_ticks := silent_ticks + 1) == _TICKS:
                    raise TimeoutError
                if self.upstream.lost_ranks:  # As when another rank of this replica has given up.
                    raise TimeoutError
        await future

    def _expect_note(self) -> None:
        self._note_in = unlogged(self.upstream.recv_object(self.rank, tag="waiting"))

    def _send_note(self) -> None:
        if self.downstream is not None and (self._note_out is None or self._note_out.done()):
            with suppress(CollectiveError):  # The next bucket's send fails too.
                note = self.downstream.send_object(None, self.size + self.rank, tag="waiting")
                self._note_out = unlogged(note)

    def _drop_downstream(self) -> None:
        if self.downstream is not None:
            self.downstream.abort()
            self.downstream = None
