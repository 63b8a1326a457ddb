"""Checks that the ranks of a publisher agree on the values that several of them hold.

A plan takes each part of those from any one rank, so an update would otherwise mix them.
"""

import zlib
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice

from aiocoll import MismatchError
from aiocoll.weights._boxes import Box
from aiocoll.weights._casting import TEMPORARY_ELEMENTS
from aiocoll.weights._layout import Tensor
from aiocoll.weights._packing import Snapshot

# To read all of a GPU's arrays on every rank would take longer than to publish them.
_SAMPLE_EVERY = 16


class Replicated:
    """The blocks of a publisher's tensors that several ranks hold. False if there are none."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        untied: dict[Hashable, str] = {}
        for name, tensor in tensors.items():
            untied.setdefault(tensor.identity, name)
        self._blocks = [
            (name, box, holders)
            for name in untied.values()
            for box, holders in tensors[name].holders.items()
            if len(holders) > 1
        ]

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def checksums(self, snapshot: Snapshot, rank: int, *, sample: bool) -> list[int]:
        """One for each block that this rank holds. For a worker thread."""

        def checksum(name: str, box: Box) -> int:
            value = 0
            for part in islice(box.cut(TEMPORARY_ELEMENTS), 0, None, step):
                value = zlib.crc32(snapshot.read(name, part).data, value)
            return value

        step = _SAMPLE_EVERY if sample else 1
        return [
            checksum(name, box.moved(holders[rank]))
            for name, box, holders in self._blocks
            if rank in holders
        ]

    def require_equal(self, title: str, checksums: Sequence[list[int]]) -> None:
        """Given every rank's `checksums`, raise for the first block in which they differ."""
        unread = list(map(iter, checksums))
        for name, _, holders in self._blocks:
            found = {rank: next(unread[rank]) for rank in holders}
            first = min(found)
            if others := [rank for rank in found if found[rank] != found[first]]:
                raise MismatchError(
                    f"{title}: its ranks {first} and {others[0]} hold different values of "
                    f"{name!r}. Make them equal, or leave it out on all ranks but one, as for a "
                    "batch norm's statistics. Different parts of a model need different names",
                    {rank: f"{name!r} with checksum {each:08x}" for rank, each in found.items()},
                )
