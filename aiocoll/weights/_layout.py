"""What one rank holds of each tensor, and what all ranks of one side hold together."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import msgspec

from aiocoll.lowlevel import storage_of
from aiocoll.weights._boxes import Box, BoxTree, Ints

Layout: TypeAlias = bytes
"""One rank's names, dtypes, shapes, shards and ties. Equal layouts are equal bytes."""


class Block(NamedTuple):
    """A part of a tensor that a rank holds. It is never empty."""

    box: Box
    shift: Ints
    """What to add to an index of the tensor, to get that of the rank's own array."""


class Entry(NamedTuple):
    """One tensor of a layout."""

    name: str
    dtype: str
    shape: Ints
    blocks: tuple[Block, ...]
    tied_to: str
    """The first name on this rank for the same memory, which may be its own."""


def encode(entries: Iterable[Entry]) -> Layout:
    return msgspec.msgpack.encode(list(entries))


def _decode(layout: Layout, owner: str) -> list[Entry]:
    try:
        entries = msgspec.msgpack.decode(layout, type=list[Entry])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ValueError(f"the layout of {owner} is damaged: {error}") from None
    names = set()
    for name, dtype, shape, blocks, _ in entries:
        if name in names or not _is_possible(dtype, shape, blocks):
            raise ValueError(f"the layout of {owner} is damaged: no array is as it gives {name!r}")
        names.add(name)
    return entries


@functools.lru_cache(maxsize=1024)
def _is_possible(dtype: str, shape: Ints, blocks: tuple[Block, ...]) -> bool:
    """Indexing would take a block that lies outside its tensor for another, without an error."""
    try:
        storage_of(dtype)
        return all(length >= 0 for length in shape) and all(
            0 <= start < stop <= length and start + by >= 0
            for box, shift in blocks
            for start, stop, by, length in zip(*box, shift, shape, strict=True)
        )
    except (TypeError, ValueError):
        return False


@dataclass(slots=True)
class Tensor:
    """One tensor, over all ranks of a side."""

    dtype: str
    shape: Ints
    entries: dict[int, Entry] = field(default_factory=dict)
    holders: dict[Box, dict[int, Ints]] = field(default_factory=dict)
    """The ranks that hold each box, with their shifts."""

    @property
    def identity(self) -> Hashable:
        """Equal for names that are tied on every rank. An empty shard has no memory to tell by."""
        ties = tuple(
            (rank, entry.tied_to if entry.blocks or not self.holders else None)
            for rank, entry in self.entries.items()
        )
        return self.dtype, self.shape, ties


def combine(layouts: Sequence[Layout], side: str, *, whole: bool) -> dict[str, Tensor]:
    """The tensors of a side, in its ranks' order. With ``whole``, the shards must make up each."""
    tensors: dict[str, Tensor] = {}
    for rank, layout in enumerate(layouts):
        for entry in _decode(layout, f"the {side}'s rank {rank}"):
            if (tensor := tensors.get(entry.name)) is None:
                tensor = tensors[entry.name] = Tensor(entry.dtype, entry.shape)
            elif (tensor.dtype, tensor.shape) != (entry.dtype, entry.shape):
                raise ValueError(
                    f"the {side}'s ranks disagree about {entry.name!r}: it is {tensor.dtype} of "
                    f"shape {tensor.shape} on rank {min(tensor.entries)}, and {entry.dtype} of "
                    f"shape {entry.shape} on rank {rank}. Give a part of a tensor as a Shard or a "
                    "DTensor"
                )
            tensor.entries[rank] = entry
            for box, shift in entry.blocks:
                tensor.holders.setdefault(box, {})[rank] = shift
    if whole:
        for name, tensor in tensors.items():
            _check_whole(tensor, f"the {side}'s shards of {name!r}")
    return tensors


@functools.lru_cache(maxsize=64)
def tree_of(boxes: tuple[Box, ...]) -> BoxTree:
    """A model's layers repeat a few shardings."""
    return BoxTree(boxes)


@functools.lru_cache(maxsize=64)
def _overlapping(boxes: tuple[Box, ...]) -> tuple[Box, Box] | None:
    pairs = ((box, other) for box in boxes for other, _ in tree_of(boxes).meeting(box))
    return next(((box, other) for box, other in pairs if box != other), None)


def _check_whole(tensor: Tensor, shards: str) -> None:
    if pair := _overlapping(tuple(tensor.holders)):
        first, second = (f"rank {min(tensor.holders[box])} has {box}" for box in pair)
        raise ValueError(f"{shards} overlap: {first}, and {second}")
    held, size = sum(box.size for box in tensor.holders), math.prod(tensor.shape)
    if held < size:
        raise ValueError(
            f"{shards} leave a hole: they hold {held} of the {size} elements of shape "
            f"{tensor.shape}, and no rank has element {_hole(tensor)}"
        )


def _hole(tensor: Tensor) -> Ints:
    """The index of an element that no shard holds, by bisection. The shards do not overlap."""
    region, boxes = Box.of(tensor.shape), list(tensor.holders)
    while boxes:
        for part in region.cut((region.size + 1) // 2):
            inside = [common for box in boxes if (common := box.common(part))]
            if sum(box.size for box in inside) < part.size:
                region, boxes = part, inside
                break
    return region.start
