"""Checks that the ranks of a publisher agree on the values that several of them hold.

Each part of those is sent by any one rank, so an update would otherwise mix them.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from aiocoll import MismatchError
from aiocoll.weights._boxes import Box, Ints
from aiocoll.weights._casting import TEMPORARY_ELEMENTS
from aiocoll.weights._layout import Tensor
from aiocoll.weights._packing import Snapshot
from aiocoll.weights._side import Side
from aiocoll.weights._tasks import in_thread

_Block: TypeAlias = tuple[str, str, Box, dict[int, Ints]]
"""A tensor's name and dtype, a box of it, and the ranks that hold that, with their shifts."""

# Of the floats that are held as integers and have two zeros: the bits of the lowest NaN.
_FIRST_NAN = {"bfloat16": 0x7F81, "float8_e4m3fn": 0x7F, "float8_e5m2": 0x7D}


class Replicated:
    """The blocks of a publisher's tensors that several ranks hold."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        untied: dict[Hashable, str] = {}
        for name, tensor in tensors.items():
            untied.setdefault(tensor.identity, name)
        self._blocks: list[_Block] = [
            (name, tensors[name].dtype, box, holders)
            for name in untied.values()
            for box, holders in tensors[name].holders.items()
            if len(holders) > 1
        ]

    async def compare(self, title: str, side: Side, snapshot: Snapshot) -> None:
        """Raise `MismatchError` on every rank for the first block whose values differ."""
        blocks = self._blocks
        # Digests are quicker to compare. Those of equal values differ only if their bits do, or if
        # one rank has them on a GPU and another on the host.
        for by_value in False, True:
            if not blocks:
                return
            work = partial(_checksums, blocks, snapshot, side.rank, by_value)
            differing = _differing(blocks, await side.each(partial(in_thread, work)))
            blocks = [block for block, _ in differing]
        for (name, *_), found in differing:
            first = min(found)
            other = next(rank for rank in found if found[rank] != found[first])
            raise MismatchError(
                f"{title}: its ranks {first} and {other} hold different values of {name!r}. Make "
                "them equal, or leave it out on all ranks but one. Different parts of a model need "
                "different names",
                {rank: f"{name!r} with checksum {each:016x}" for rank, each in found.items()},
            )


def _checksums(
    blocks: Sequence[_Block], snapshot: Snapshot, rank: int, by_value: bool
) -> list[int]:
    """One for each block that this rank holds. For a worker thread."""
    checksums = []
    for name, dtype, box, holders in blocks:
        if rank in holders:
            checksum, own = xxhash.xxh3_64(), box.moved(holders[rank])
            parts = _values(snapshot, name, dtype, own) if by_value else snapshot.digest(name, own)
            for part in parts:
                checksum.update(part.data)
            checksums.append(checksum.intdigest())
    return checksums


def _values(snapshot: Snapshot, name: str, dtype: str, box: Box) -> Iterator[NDArray[Any]]:
    for part in box.cut(TEMPORARY_ELEMENTS):
        yield _canonical(snapshot.read(name, part).reshape(-1), dtype)


def _differing(
    blocks: Sequence[_Block], checksums: Sequence[list[int]]
) -> list[tuple[_Block, dict[int, int]]]:
    """Given every rank's `_checksums`, the blocks in which they differ, each with its own."""
    unread = list(map(iter, checksums))
    found = [(block, {rank: next(unread[rank]) for rank in block[-1]}) for block in blocks]
    return [(block, by_rank) for block, by_rank in found if len(set(by_rank.values())) > 1]


@np.errstate(all="ignore")
def _canonical(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """A flat array's values in a form with one zero, one NaN and no padding."""
    if nan := _FIRST_NAN.get(dtype):
        magnitude = values & (np.iinfo(values.dtype).max >> 1)
        return np.where((magnitude > 0) & (magnitude < nan), values, np.minimum(magnitude, nan))
    if values.dtype.kind not in "fc":
        return values
    values = values.view(values.real.dtype)
    if values.itemsize > 8:  # A long double may not fill its bytes.
        fraction, exponent = np.frexp(values)
        high = fraction.astype(np.float64)
        values = np.concatenate([high, fraction - high, exponent], dtype=np.float64)
    return np.where(np.isnan(values), np.nan, values + 0)
