"""Notes: a few bytes from every rank, with which an operation of several calls begins."""

import itertools
import struct

import numpy as np

from aiocoll._core.call_keys import internal_key
from aiocoll._ops.steps import Plan, RankInfo
from aiocoll.backend import Buffer, Call

# A note's length and its sender's ticket, then as much of the note as fits.
_HEADER = struct.Struct("<QQ")
_INLINE_BYTES = 240
_tickets = itertools.count()

Note = bytes | memoryview


def _bytes(data: bytes | bytearray) -> Buffer:
    return Buffer(np.frombuffer(data, np.uint8), "uint8")


def _room(nbytes: int) -> Buffer:
    return Buffer(np.empty(nbytes, np.uint8), "uint8")


def share_notes(
    info: RankInfo, note: bytes | bytearray, signature: str
) -> Plan[tuple[list[memoryview], bytes]]:
    """Gather a note of any length from every rank. Also returns the key for further calls."""
    width = _HEADER.size + _INLINE_BYTES
    header = (_HEADER.pack(len(note), next(_tickets)) + note[:_INLINE_BYTES]).ljust(width, b"\0")
    table = _room(info.size * width)
    yield Call("allgather", [_bytes(header)], [table], signature=signature, encrypted=True)
    rows = table.array.data
    key = internal_key(_HEADER.unpack_from(rows)[1])
    starts = range(0, len(rows), width)
    lengths = [_HEADER.unpack_from(rows, at)[0] for at in starts]
    if max(lengths) <= _INLINE_BYTES:
        return [rows[at + _HEADER.size :][:n] for at, n in zip(starts, lengths, strict=True)], key
    notes = list(map(_room, lengths))
    yield Call("allgatherv", [_bytes(note)], notes, key=key, signature=signature, encrypted=True)
    return [each.array.data for each in notes], key
