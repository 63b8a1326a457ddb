"""Turns any number of buffers into few contiguous ones, in bounded memory."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, TypeVar

from aiocoll._algorithms.memory import Array, Memory
from aiocoll.backend import Buffer

T = TypeVar("T")

CHUNK_BYTES: Final = 4 * 2**20
"""The size of a scratch buffer."""
# From this size, a copy costs more than a call of its own.
_ALONE_BYTES = 512 * 2**10
_PACE = 256


def paced(items: Iterable[T]) -> Iterator[T]:
    """Offer the GIL now and then. Left alone, a Python loop keeps it for 5 ms at a time."""
    for count, item in enumerate(items, 1):
        yield item
        if not count % _PACE:
            time.sleep(0)


def packs(buffers: Iterable[Buffer]) -> Iterator[list[Buffer]]:
    """Group small buffers by dtype, leaving large ones alone and empty ones out."""
    filling: dict[str, tuple[list[Buffer], int]] = {}
    for buffer in paced(buffers):
        if buffer.nbytes >= _ALONE_BYTES:
            yield [buffer]
        elif buffer.nbytes:
            pack, nbytes = filling.pop(buffer.dtype, ([], 0))
            pack.append(buffer)
            if nbytes + buffer.nbytes >= CHUNK_BYTES:
                yield pack
            else:
                filling[buffer.dtype] = pack, nbytes + buffer.nbytes
    for pack, _ in filling.values():
        yield pack


def room_for(pack: Sequence[Buffer], memory: Memory) -> Buffer:
    """One buffer that stands for them all: the only one itself, or else a blank."""
    if len(pack) == 1:
        return pack[0]
    count = sum(buffer.count for buffer in paced(pack))
    return Buffer(memory.empty(count, pack[0].array.dtype), pack[0].dtype)


def joined(pack: Sequence[Buffer], memory: Memory) -> Buffer:
    whole = room_for(pack, memory)
    for part, place in _places(pack, whole):
        memory.copy(place, part)
    return whole


def unpack(whole: Buffer, pack: Sequence[Buffer], memory: Memory) -> None:
    for part, place in _places(pack, whole):
        memory.copy(part, place)


def _places(pack: Sequence[Buffer], whole: Buffer) -> Iterator[tuple[Array, Array]]:
    if len(pack) > 1:
        at = 0
        for buffer in paced(pack):
            yield buffer.array, whole.array[at : at + buffer.count]
            at += buffer.count
