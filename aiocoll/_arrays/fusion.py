"""Several arrays that travel as one operation."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.lib.array_utils import byte_bounds

from aiocoll._arrays.abridging import abridge
from aiocoll._arrays.adapter import Array
from aiocoll._arrays.nesting import Leaves, is_container

_NUMBER = "number"
_ADDRESSES = 2**64
_MAX_PERIODS = 4

_Adapt = Callable[[object, str], Array | None]


class _Span(Struct, gc=False):
    """The addresses between which an array lies, and its place in the call."""

    begin: int
    end: int
    index: int
    layout: Any


class Bundle(Struct):
    """The arrays of one operation."""

    arrays: list[Array]
    """No two share memory."""
    text: str
    """Equal on ranks whose arrays correspond."""


def bundle(given: object, adapt: _Adapt, *, writable: bool) -> Bundle:
    """Take one array, or lists and dicts of them. ``adapt`` gives None for a Python number."""
    if is_container(given):
        return _fuse(Leaves(given, "t"), adapt, writable)
    if (array := adapt(given, "t")) is None:
        return Bundle([], _NUMBER)
    if writable:
        array.prepare_write("t")
    return Bundle([array], str(array))


def require_apart(arrays: Sequence[Array], names: Sequence[str]) -> None:
    """Refuse outputs that share memory."""
    for index, (owner, _) in _find_ties(arrays, names).items():
        raise _overlap(names[index], names[owner])


def _fuse(leaves: Leaves, adapt: _Adapt, writable: bool) -> Bundle:
    adapted = list(map(adapt, leaves.values, leaves.names))
    parts = [_NUMBER if array is None else str(array) for array in adapted]
    places = [index for index, array in enumerate(adapted) if array is not None]
    arrays = [array for array in adapted if array is not None]
    names = [leaves.names[index] for index in places]
    if writable:
        for array, name in zip(arrays, names, strict=True):
            array.prepare_write(name)
    # Ties are part of the text, since a rank without one would have more data than the others.
    ties = _find_ties(arrays, names)
    for index, (owner, place) in ties.items():
        parts[places[index]] += f" tied to {names[owner]}{place}"
    if ties:
        arrays = [array for index, array in enumerate(arrays) if index not in ties]
    text = leaves.spell(parts)
    return Bundle(arrays, text[0] + abridge(text[1:-1], len(parts)) + text[-1])


def _find_ties(arrays: Sequence[Array], names: Sequence[str]) -> dict[int, tuple[int, str]]:
    """Map each array that lies wholly inside another to that one, and to where in it."""
    owners = {id(array.data) for array in arrays if array.data.flags.owndata}
    if len(owners) == len(arrays):
        return {}
    layouts = [array.layout for array in arrays]
    spans = [
        _Span(*byte_bounds(layout), index, layout)
        for index, layout in enumerate(layouts)
        if layout.size
    ]
    ties = {}
    for group in _separate(spans):
        reaching: list[_Span] = []
        for span in sorted(group, key=lambda it: (it.begin, -it.end, -it.layout.size, it.index)):
            reaching = [other for other in reaching if other.end > span.begin]
            for other in reaching:
                if np.shares_memory(other.layout, span.layout):
                    place = _place_within(arrays[span.index], arrays[other.index])
                    if place is None or other.end < span.end:
                        raise _overlap(names[span.index], names[other.index])
                    ties[span.index] = other.index, place
                    break
            else:
                reaching.append(span)
    return ties


def _separate(spans: list[_Span]) -> Iterator[list[_Span]]:
    """Divide arrays into groups that share no memory, so that few pairs need comparing.

    The columns of a matrix all cover the same addresses, but not modulo the stride of its rows.
    """
    pending = [spans]
    while pending:
        if len(group := pending.pop()) < 2:
            continue
        for period in _periods(group):
            if len(parts := _split(group, period)) > 1:
                pending += parts
                break
        else:
            yield group


def _periods(spans: list[_Span]) -> Iterator[int]:
    yield _ADDRESSES
    strides = Counter(abs(stride) for span in spans for stride in span.layout.strides if stride)
    common = [stride for stride, _ in strides.most_common(_MAX_PERIODS)]
    yield from {*common, *itertools.starmap(math.gcd, itertools.combinations(common, 2))}


def _split(spans: list[_Span], period: int) -> list[list[_Span]]:
    """Group the arrays whose addresses, modulo ``period``, lie in ranges that overlap."""
    ranges = []
    for span in spans:
        layout, width = span.layout, span.layout.itemsize
        for length, stride in zip(layout.shape, layout.strides, strict=True):
            width += (length - 1) * (abs(stride) % period)
        if width >= period:
            return [spans]
        ranges.append((span.begin % period, width, span))
    ranges.sort(key=lambda each: each[0])
    # Ranges that pass the period go on from 0, so the first group is joined to the last.
    reach = max(begin + width for begin, width, _ in ranges) - period
    groups: list[list[_Span]] = [[]]
    for begin, width, span in ranges:
        if begin >= reach:
            groups.append([])
        groups[-1].append(span)
        reach = max(reach, begin + width)
    return [*groups[1:-1], groups[-1] + groups[0]] if len(groups) > 1 else groups


def _place_within(part: Array, whole: Array) -> str | None:
    inner, outer = part.layout, whole.layout
    offset = inner.ctypes.data - outer.ctypes.data
    if (part.dtype, inner.dtype, part.flips) != (whole.dtype, outer.dtype, whole.flips):
        return None
    if not offset and (inner.shape, inner.strides) == (outer.shape, outer.strides):
        return ""
    begin, end = byte_bounds(outer)
    if end - begin != outer.nbytes or any(n % outer.itemsize for n in (offset, *inner.strides)):
        return None
    return f" at byte {offset}, strides {inner.strides} in {outer.strides}"


def _overlap(first: str, second: str) -> ValueError:
    return ValueError(f"{first} and {second} overlap in memory. Pass a copy of one of them")
