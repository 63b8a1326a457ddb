"""Carries an update from states to ``like``s in one thread, with no group."""

import numpy as np

from aiocoll.weights._bucketing import BUCKET_BYTES, make_bucketing
from aiocoll.weights._packing import Snapshot
from aiocoll.weights._unpacking import Assembly, Template


class Resharding:
    """Each rank has an entry in ``states`` or ``likes``: a mapping, a Snapshot or a Template."""

    def __init__(self, states, likes, bucket_bytes=BUCKET_BYTES):
        self.snapshots = [s if isinstance(s, Snapshot) else Snapshot(s) for s in states]
        self.templates = [t if isinstance(t, Template) else Template(t) for t in likes]
        self.sources = [each.describe() for each in self.snapshots]
        self.targets = [each.layout for each in self.templates]
        self.bucketing = make_bucketing(self.sources, self.targets, bucket_bytes)
        self.buffer = np.full(bucket_bytes, 0xAB, np.uint8)

    def pack(self, bucket):
        data = self.snapshots[bucket.source].pack(bucket, self.buffer)
        assert (data.dtype, data.shape) == (np.uint8, (bucket.nbytes,))
        return data

    def _feed(self, assembly, rank, in_place):
        buckets = [each for each in self.bucketing.buckets if rank in each.destinations]
        places = {each.index: assembly.place(each) if in_place else None for each in buckets}
        # Last first, so that a place that is too large spoils what has already arrived.
        for bucket in reversed(buckets):
            if places[bucket.index] is not None:
                places[bucket.index][:] = self.pack(bucket)
        for bucket in buckets:
            place = places[bucket.index]
            yield from assembly.unpack(bucket, self.pack(bucket) if place is None else place)
        yield from assembly.finish()

    def stream(self, rank=0):
        return self._feed(
            Assembly(self.templates[rank], self.bucketing, rank, stream=True), rank, True
        )

    def update(self, rank=0, in_place=True):
        assembly = Assembly(self.templates[rank], self.bucketing, rank)
        list(self._feed(assembly, rank, in_place))
        return assembly.state()

    def sent(self, source=None):
        """Bytes, without padding."""
        buckets = [each for each in self.bucketing.buckets if source in (None, each.source)]
        return sum(piece.nbytes for each in buckets for piece in each.pieces)


def reshard(state, like):
    return Resharding([state], [like]).update()
