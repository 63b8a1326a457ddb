"""Several arrays that travel as one operation."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.lib.array_utils import byte_bounds

from aiocoll._arrays.adapter import Array

_LISTS = (list, tuple)
_MAX_TEXT_BYTES = 4000

_Adapt = Callable[[object, str], Array]


class Bundle(Struct):
    arrays: list[Array]
    """No two share memory."""
    text: str
    """Equal on ranks whose arrays correspond."""


def bundle(given: object, adapt: _Adapt, *, writable: bool) -> Bundle:
    """Take one array, or a list or dict of them."""
    if isinstance(given, _LISTS):
        names = [f"t[{index}]" for index in range(len(given))]
        return _fuse(list(map(adapt, given, names)), names, [""] * len(given), "[]", writable)
    if type(given) is not np.ndarray and isinstance(given, Mapping):  # The latter is slow.
        # Ranks may have filled their dicts in different orders.
        items = sorted(((repr(key), value) for key, value in given.items()), key=lambda kv: kv[0])
        names = [f"t[{key}]" for key, _ in items]
        for name, following in itertools.pairwise(names):
            if name == following:
                raise ValueError(f"two keys read as {name}, so ranks cannot pair them. Use names")
        labels = [f"{key}: " for key, _ in items]
        arrays = [adapt(value, name) for (_, value), name in zip(items, names, strict=True)]
        return _fuse(arrays, names, labels, "{}", writable)
    array = adapt(given, "t")
    if writable:
        array.prepare_write("t")
    return Bundle([array], str(array))


def abridge(text: str, count: int) -> str:
    """What stands between the brackets of a signature for ``count`` fused arrays."""
    encoded = text.encode(errors="replace")
    if len(encoded) <= _MAX_TEXT_BYTES:
        return text
    digest = hashlib.blake2b(encoded, digest_size=16).hexdigest()
    head = encoded[:_MAX_TEXT_BYTES].decode(errors="ignore")
    return f"{head}... {count} arrays, digest {digest}"


def require_apart(arrays: Sequence[Array], names: Sequence[str]) -> None:
    """Refuse outputs that share memory."""
    for index, (owner, _) in _find_ties(arrays, names).items():
        raise _overlap(names[index], names[owner])


def _fuse(
    arrays: list[Array], names: list[str], labels: list[str], brackets: str, writable: bool
) -> Bundle:
    if writable:
        for array, name in zip(arrays, names, strict=True):
            array.prepare_write(name)
    parts = [f"{label}{array}" for label, array in zip(labels, arrays, strict=True)]
    # Ties are part of the text, since a rank without one would have more data than the others.
    ties = _find_ties(arrays, names)
    for index, (owner, place) in ties.items():
        parts[index] += f" tied to {names[owner]}{place}"
    if ties:
        arrays = [array for index, array in enumerate(arrays) if index not in ties]
    return Bundle(arrays, brackets[0] + abridge(", ".join(parts), len(parts)) + brackets[1])


def _find_ties(arrays: Sequence[Array], names: Sequence[str]) -> dict[int, tuple[int, str]]:
    """Map each array that lies wholly inside another to that one, and to where in it."""
    owners = {id(array.data) for array in arrays if array.data.flags.owndata}
    if len(owners) == len(arrays):
        return {}
    layouts = [array.layout for array in arrays]
    spans = []
    for index, layout in enumerate(layouts):
        if layout.size:
            begin, end = byte_bounds(layout)
            spans.append((begin, -end, -layout.size, index))
    ties = {}
    reaching: list[tuple[int, int]] = []
    for begin, minus_end, _, index in sorted(spans):
        reaching = [(end, other) for end, other in reaching if end > begin]
        for end, other in reaching:
            if np.shares_memory(layouts[other], layouts[index]):
                place = _place_within(arrays[index], arrays[other]) if end >= -minus_end else None
                if place is None:
                    raise _overlap(names[index], names[other])
                ties[index] = other, place
                break
        else:
            reaching.append((-minus_end, index))
    return ties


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
