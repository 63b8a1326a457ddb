"""Moves an update's buckets: out of a publisher's rank, and through a replica's."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aiocoll import CollectiveError, Future, Group
from aiocoll.weights._packing import Snapshot
from aiocoll.weights._plan import BUCKET_BYTES, Bucket
from aiocoll.weights._tasks import settle

Bytes: TypeAlias = NDArray[np.uint8]

# How many buckets a rank has on their way out, and how many on their way in.
_WINDOW = 3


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
                data = snapshot.pack(bucket, buffer := buffers.take())
                sends.append((group.send(data, first + _entry(bucket)), buffer))
        await keep_at_most(0)
    except BaseException:
        group.abort()
        await settle(sent for sent, _ in sends)
        raise


@dataclass
class _Passage:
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
    """

    rank: int
    size: int
    upstream: Group
    downstream: Group | None
    from_publisher: bool
    patience: float
    buffers: Buffers

    async def run(
        self,
        buckets: Sequence[Bucket],
        place: Callable[[Bucket], Bytes | None],
        take: Callable[[Bucket, Bytes], Awaitable[None]],
    ) -> None:
        """Call ``take`` for each bucket, in order. ``place`` may say where to receive one."""
        waiting = (bucket for bucket in buckets if self.rank in bucket.destinations)
        coming: deque[_Passage] = deque()
        going: deque[_Passage] = deque()
        try:
            while True:
                for bucket in islice(waiting, _WINDOW - len(coming)):
                    coming.append(self._receive(bucket, place(bucket)))
                while len(going) >= (_WINDOW if coming else 1):
                    await self._finish(going[0])
                    going.popleft()
                if not coming:
                    return
                await self._from_upstream(coming[0].received)
                going.append(passage := coming.popleft())
                self._pass_on(passage)
                await take(passage.bucket, passage.data)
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

    def _receive(self, bucket: Bucket, data: Bytes | None) -> _Passage:
        buffer = None
        if data is None:
            data = (buffer := self.buffers.take())[: bucket.nbytes]
        if (entry := _entry(bucket)) != self.rank:
            source = self.upstream.world_size - self.size + entry
        else:
            source = bucket.source if self.from_publisher else self.rank
        return _Passage(bucket, data, buffer, self.upstream.recv(source, out=data))

    def _pass_on(self, passage: _Passage) -> None:
        if _entry(passage.bucket) != self.rank:
            return
        first = self.upstream.world_size - self.size
        for rank in passage.bucket.destinations:
            if rank != self.rank:
                passage.shared.append(self.upstream.send(passage.data, first + rank))
        if self.downstream is not None:
            try:
                passage.passed_on = self.downstream.send(passage.data, self.size + self.rank)
            except CollectiveError:
                self._drop_downstream()

    async def _finish(self, passage: _Passage) -> None:
        for shared in passage.shared:
            await self._from_upstream(shared)
        if passage.passed_on is not None:
            try:
                await _within(self.patience, passage.passed_on)
            except (CollectiveError, TimeoutError):
                self._drop_downstream()
                await settle([passage.passed_on])
                return
        if passage.buffer is not None:
            self.buffers.give(passage.buffer)

    async def _from_upstream(self, future: Future[Any]) -> None:
        # Only the publisher is waited for without a limit: nobody else could take its place.
        await _within(None if self.from_publisher else self.patience, future)

    def _drop_downstream(self) -> None:
        if self.downstream is not None:
            self.downstream.abort()
            self.downstream = None


async def _within(seconds: float | None, future: Future[Any]) -> None:
    async with asyncio.timeout(None if future.done() else seconds):
        await future
