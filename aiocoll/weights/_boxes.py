"""Rectangular parts of a tensor: cutting them, and finding those that meet."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from operator import add, sub
from types import EllipsisType
from typing import NamedTuple, TypeAlias

Ints: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[slice | EllipsisType, ...]


class Box(NamedTuple):
    """The elements from ``start`` up to ``stop`` in each dimension."""

    start: Ints
    stop: Ints

    @classmethod
    def of(cls, shape: Ints) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def shape(self) -> Ints:
        return tuple(map(sub, self.stop, self.start))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> Index:
        """The Ellipsis makes indexing give a view of a 0-d array too."""
        return (*map(slice, self.start, self.stop), ...)

    def moved(self, by: Ints) -> "Box":
        return Box(tuple(map(add, self.start, by)), tuple(map(add, self.stop, by)))

    def common(self, other: "Box") -> "Box | None":
        start, stop = map(max, self.start, other.start), map(min, self.stop, other.stop)
        box = Box(tuple(start), tuple(stop))
        return box if all(length > 0 for length in box.shape) else None

    def cut(self, limit: int) -> Iterator["Box"]:
        """Parts of at most ``limit`` elements and of about one size, consecutive in C order."""
        if self.size <= limit:
            yield self
            return
        start, stop, shape = self.start, self.stop, self.shape
        dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= limit)
        count = -(-shape[dim] // (limit // math.prod(shape[dim + 1 :])))
        edges = [start[dim] + shape[dim] * part // count for part in range(count + 1)]
        for outer in product(*map(range, start[:dim], stop[:dim])):
            for part in range(count):
                yield Box(
                    (*outer, edges[part], *start[dim + 1 :]),
                    (*(each + 1 for each in outer), edges[part + 1], *stop[dim + 1 :]),
                )

    def position_in(self, shape: Ints) -> int | None:
        """Where it starts in a flat C-ordered array, or None if it is not consecutive there."""
        first = last = 0
        for start, stop, length in zip(self.start, self.stop, shape, strict=True):
            first, last = first * length + start, last * length + stop - 1
        return first if last - first + 1 == self.size else None

    def __str__(self) -> str:
        return f"[{', '.join(map('{}:{}'.format, self.start, self.stop))}]"


class BoxTree:
    """A bounding-volume tree of distinct boxes, so that a search need not try them all."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        starts = list(zip(*(box.start for box in boxes), strict=True))
        stops = zip(*(box.stop for box in boxes), strict=True)
        self._bounds = Box(tuple(map(min, starts)), tuple(map(max, stops)))
        self._halves: tuple[BoxTree, ...] = ()
        if len(boxes) > 1:
            dim = max(range(len(starts)), key=lambda dim: len(set(starts[dim])))
            boxes, middle = sorted(boxes, key=lambda box: box.start[dim]), len(boxes) // 2
            self._halves = BoxTree(boxes[:middle]), BoxTree(boxes[middle:])

    def meeting(self, box: Box) -> Iterator[tuple[Box, Box]]:
        """Each box that shares elements with ``box``, and the part that they share."""
        if common := self._bounds.common(box):
            if not self._halves:
                yield self._bounds, common
            for half in self._halves:
                yield from half.meeting(box)
