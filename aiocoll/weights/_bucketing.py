"""Which bytes go from which rank of a publisher to which ranks of a replica."""

import heapq
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocoll import MismatchError
from aiocoll.lowlevel import storage_of
from aiocoll.weights._boxes import Box, Ints
from aiocoll.weights._casting import can_cast
from aiocoll.weights._layout import Layout, Tensor, combine, tree_of

BUCKET_BYTES = 4 << 20
_ALIGNMENT = 64
# A bucket takes no more pieces once a destination has had this many buckets' bytes since its first.
# That bounds the tensors that a stream has begun and not completed.
_WINDOW = 4
# The buffers of torch's batch and instance norms. Each rank updates them from its own batches.
_STATISTICS = "running_mean", "running_var", "num_batches_tracked"


class Item(NamedTuple):
    """A tensor that travels once."""

    names: tuple[str, ...]
    """The replica's names for it: several if they are tied."""
    source: str
    """The publisher's name for it."""
    dtype: str
    """The dtype in which it travels."""


class Piece(NamedTuple):
    """A box of an item, in C order in a bucket."""

    item: Item
    source: Box
    """Where it lies in the source rank's own array."""
    target: Box
    """Where it lies in each destination's own array."""
    start: int
    nbytes: int

    def within(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        """Its elements, among its bucket's bytes."""
        return np.ndarray(self.source.shape, storage_of(self.item.dtype), data, self.start)


@dataclass(frozen=True, slots=True)
class Bucket:
    """Flat bytes that one rank of the publisher packs, and some ranks of a replica all need."""

    index: int
    """Its place in `Bucketing.buckets`."""
    source: int
    destinations: tuple[int, ...]
    """Ranks of the replica, in rising order."""
    nbytes: int
    """At least 1, and at most the bucketing's ``bucket_bytes``."""
    pieces: tuple[Piece, ...] = field(repr=False, hash=False)


@dataclass(frozen=True, slots=True)
class Bucketing:
    """The buckets of one update, in the order in which to send them. Sources take turns."""

    buckets: tuple[Bucket, ...]
    items: tuple[Item, ...] = field(default=(), repr=False)
    """In the replica's order."""


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def check_sources(sources: Sequence[Layout]) -> dict[str, Tensor]:
    """The tensors that a publisher's layouts, by rank, make. Each must be whole.

    A norm's statistics count as held by the lowest rank alone, as DDP and checkpoints take them.

    Raises:
        ValueError: Its ranks disagree about a tensor, or shards overlap or leave a hole.
    """
    tensors = combine(sources, "publisher", whole=True)
    statistics = {
        each.identity for name, each in tensors.items() if name.rpartition(".")[2] in _STATISTICS
    }
    for tensor in tensors.values():
        if statistics and tensor.identity in statistics:
            tensor.holders = {box: dict([min(by.items())]) for box, by in tensor.holders.items()}
    return tensors


def check_targets(targets: Sequence[Layout]) -> dict[str, Tensor]:
    """As `check_sources`, for a replica. One of a single rank may keep any part of a tensor."""
    return combine(targets, "subscriber", whole=len(targets) > 1)


def make_bucketing(
    sources: Sequence[Layout], targets: Sequence[Layout], bucket_bytes: int = BUCKET_BYTES
) -> Bucketing:
    """Cut an update into buckets, alike in every process. Slow: keep the result.

    Names that only the publisher has are left out.

    Raises:
        ValueError: As `check_sources` and `check_targets`.
        MismatchError: A name, shape or dtype of the replica does not fit: the replica's fault.
    """
    published, wanted = check_sources(sources), check_targets(targets)
    items = _items(published, wanted)
    filler = _BucketFiller(bucket_bytes, len(targets))
    for item in items:
        filler.add(item, published[item.source], wanted[item.names[0]])
    return Bucketing(filler.buckets(), items)


def _items(published: dict[str, Tensor], wanted: dict[str, Tensor]) -> tuple[Item, ...]:
    """Pair the two sides' names. Those that only the replica ties stay apart: they may differ."""
    tied_sources = _tied_sources(published, wanted)
    sources = {
        name: name if name in published else tied_sources.get(target.identity, name)
        for name, target in wanted.items()
    }
    if missing := [name for name, source in sources.items() if source not in published]:
        spare = [name for name in published if name not in wanted]
        raise MismatchError(
            f"the subscriber's like has {_some(missing)}, which the publisher's state lacks"
            + (f". Only the publisher has {_some(spare)}" if spare else "")
        )
    tied: dict[Hashable, list[str]] = {}
    for name, target in wanted.items():
        source = published[sources[name]]
        _check_fit(name, source, target)
        tied.setdefault((source.identity, target.identity), []).append(name)
    items = []
    for names in tied.values():
        dtypes = wanted[names[0]].dtype, published[sources[names[0]]].dtype
        narrower = min(dtypes, key=lambda dtype: storage_of(dtype).itemsize)
        items.append(Item(tuple(names), sources[names[0]], narrower))
    return tuple(items)


def _tied_sources(published: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[Hashable, str]:
    """The publisher's name for each of the replica's tensors, if it has just one tensor for that.

    Checkpoints often hold only one of the names that are tied.
    """
    if wanted.keys() <= published.keys():
        return {}
    found: dict[Hashable, dict[Hashable, str]] = {}
    for name, target in wanted.items():
        if name in published:
            found.setdefault(target.identity, {}).setdefault(published[name].identity, name)
    return {tie: names.popitem()[1] for tie, names in found.items() if len(names) == 1}


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")


def _check_fit(name: str, source: Tensor, target: Tensor) -> None:
    if source.shape != target.shape:
        raise MismatchError(
            f"{name!r} has shape {target.shape} in the subscriber's like, and {source.shape} in "
            "the publisher's state"
        )
    if not can_cast(source.dtype, target.dtype):
        raise MismatchError(
            f"{name!r} has dtype {target.dtype} in the subscriber's like, and {source.dtype} in "
            "the publisher's state. Only floats of 16 bits or more are cast to one another, and "
            "integers to a type that holds all their values"
        )


class _Route(NamedTuple):
    source: int
    destinations: Ints


@dataclass(slots=True)
class _Draft:
    """A bucket that may still take pieces."""

    route: _Route
    begun: list[int]
    """The bytes that had been assigned to each destination before it."""
    pieces: list[Piece] = field(default_factory=list)
    nbytes: int = 0


class _BucketFiller:
    """Fills buckets, and orders them by their first pieces."""

    def __init__(self, bucket_bytes: int, targets: int) -> None:
        self._capacity = bucket_bytes
        self._assigned = [0] * targets
        self._drafts: list[_Draft] = []
        self._open: dict[_Route, _Draft] = {}
        self._loads: dict[Ints, list[tuple[int, int, int]]] = {}

    def buckets(self) -> tuple[Bucket, ...]:
        return tuple(
            Bucket(index, *draft.route, draft.nbytes, tuple(draft.pieces))
            for index, draft in enumerate(self._drafts)
        )

    def add(self, item: Item, source: Tensor, target: Tensor) -> None:
        # Routes take turns, so that every rank's link is busy throughout a large tensor.
        turns: Counter[_Route] = Counter()
        queue = []
        for route, piece in self._pieces(item, source, target):
            queue.append((turns[route], route, piece))
            turns[route] += 1
        for _, route, piece in sorted(queue, key=lambda each: each[0]):
            draft = self._draft_for(route, piece.nbytes)
            draft.pieces.append(piece := piece._replace(start=aligned(draft.nbytes)))
            draft.nbytes = piece.start + piece.nbytes
            for rank in route.destinations:
                self._assigned[rank] += piece.nbytes

    def _pieces(self, item: Item, source: Tensor, target: Tensor) -> Iterator[tuple[_Route, Piece]]:
        if not target.holders:
            return
        itemsize, tree = storage_of(item.dtype).itemsize, tree_of(tuple(source.holders))
        holders = {box: self._heap(tuple(ranks)) for box, ranks in source.holders.items()}
        for wanted, shifts in target.holders.items():
            alike: dict[Ints, list[int]] = {}
            for rank, shift in shifts.items():
                alike.setdefault(shift, []).append(rank)
            for shift, ranks in alike.items():
                for held, common in tree.meeting(wanted):
                    for box in common.cut(max(1, self._capacity // itemsize)):
                        nbytes = box.size * itemsize
                        rank = self._least_loaded(holders[held], nbytes)
                        there = box.moved(source.holders[held][rank])
                        piece = Piece(item, there, box.moved(shift), 0, nbytes)
                        yield _Route(rank, tuple(ranks)), piece

    def _heap(self, ranks: Ints) -> list[tuple[int, int, int]]:
        """For each of the ranks that hold the same boxes: (load in buckets, rank, in bytes)."""
        if ranks not in self._loads:
            self._loads[ranks] = [(0, rank, 0) for rank in ranks]
        return self._loads[ranks]

    def _least_loaded(self, heap: list[tuple[int, int, int]], nbytes: int) -> int:
        """Loads count in whole buckets, so that a run of small tensors stays together."""
        _, rank, load = heap[0]
        heapq.heapreplace(heap, ((load + nbytes) // self._capacity, rank, load + nbytes))
        return rank

    def _draft_for(self, route: _Route, nbytes: int) -> _Draft:
        assigned = [self._assigned[rank] for rank in route.destinations]
        # A large piece travels alone, so that it can be sent and received where it lies.
        shares = 2 * nbytes <= self._capacity
        if shares and (draft := self._open.get(route)):
            age = max(now - then for now, then in zip(assigned, draft.begun, strict=True))
            if aligned(draft.nbytes) + nbytes <= self._capacity and age < _WINDOW * self._capacity:
                return draft
        self._drafts.append(draft := _Draft(route, assigned))
        if shares:
            self._open[route] = draft
        return draft
