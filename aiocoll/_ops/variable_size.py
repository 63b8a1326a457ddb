"""Collectives in which ranks first tell each other the sizes.

The first call takes the user's key and is the match. The calls after it take a key that rank 0
made up, so that they pair up however many operations are under way.
"""

import itertools
import struct
from collections.abc import Sequence

import msgspec
import numpy as np

from aiocoll._arrays import Array, Description, new_array
from aiocoll._core.future import Promise
from aiocoll._core.validation import check_rank, internal_key
from aiocoll._ops import codec
from aiocoll._ops.fixed_size import run, spread
from aiocoll._ops.operands import Fresh, Operands
from aiocoll._ops.steps import Disagreement, Plan, RankInfo, share_of
from aiocoll.backend import Buffer, Call

# A note's length and its sender's ticket, then as much of the note as fits.
_HEADER = struct.Struct("<QQ")
_INLINE_BYTES = 240
_tickets = itertools.count()


class _Blocks(msgspec.Struct, array_like=True):
    """What a rank has for each rank, and what it expects of each, if it knows."""

    offered: list[Description]
    expected: list[Description]


_blocks = msgspec.msgpack.Decoder(_Blocks)


def _bytes(data: bytes | bytearray) -> Buffer:
    return Buffer(np.frombuffer(data, np.uint8), "uint8")


def _room(nbytes: int) -> Buffer:
    return Buffer(np.empty(nbytes, np.uint8), "uint8")


def _share_notes(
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


def _share_blocks(
    info: RankInfo, mine: _Blocks, signature: str
) -> Plan[tuple[list[_Blocks], bytes]]:
    notes, key = yield from _share_notes(info, msgspec.msgpack.encode(mine), signature)
    return list(map(_blocks.decode, notes)), key


def _blank(description: Description) -> Array:
    return new_array(description.dtype, description.shape)


def _listed(descriptions: Sequence[Description]) -> str:
    return f"[{', '.join(map(str, descriptions))}]"


def _differ(first: Description, second: Description) -> bool:
    return (first.dtype, first.shape, first.on_cuda) != (second.dtype, second.shape, second.on_cuda)


def allgatherv(operands: Operands, t: object) -> Plan[object]:
    array = operands.adapt(t, "t")
    if not array.shape:
        raise ValueError(f"t is {array}, which has no dimension 0. Use allgather")
    dimensions = ",".join(["*", *map(str, array.shape[1:])])
    signature = f"allgatherv({array.dtype}[{dimensions}]{operands.suffix})"
    inputs = operands.stage([array])
    mine = _Blocks([array.describe()], [])
    blocks, key = yield from operands.before(_share_blocks(operands.info, mine, signature), inputs)
    libraries = [array.library] * len(blocks)
    targets = yield from operands.blanks([each.offered[0] for each in blocks], libraries)
    call = Call("allgatherv", key=key, signature=signature)
    return (
        yield from run(operands, call, inputs, operands.stage(targets), Fresh(targets, libraries))
    )


def scatter(operands: Operands, t: object, root: object, out: object, like: object) -> Plan[object]:
    info = operands.info
    root = check_rank(root, "root", info.size)
    library = operands.expect(like)
    parts = _parts(operands, t) if info.rank == root else []
    targets = [] if out is None else [operands.adapt(out, "out")]
    for target in targets:
        target.prepare_write("out")
        if parts and _differ(target.describe(), parts[root].describe()):
            raise ValueError(f"out is {target}, but the result is {parts[root]}")
    if operands.on_cuda is None:  # Only the root knows.
        operands.handoff = Promise()

    signature = f"scatter(root={root})"
    mine = _Blocks([part.describe() for part in parts], [each.describe() for each in targets])
    inputs, outputs = operands.stage(parts), operands.stage(targets, apart_from=parts)

    def agree() -> Plan[tuple[Description, bytes]]:
        blocks, key = yield from _share_blocks(info, mine, signature)
        offered = blocks[root].offered
        if any(_differ(want, offered[r]) for r, b in enumerate(blocks) for want in b.expected):
            raise Disagreement([_show("scatter", each, f", root={root}") for each in blocks])
        return offered[info.rank], key

    share, key = yield from operands.before(agree(), inputs)
    if out is None:
        libraries = [library or share.library]
        targets = yield from operands.blanks([share], libraries)
        outputs, out = operands.stage(targets), Fresh(targets, libraries, single=True)
    call = Call("scatter", peer=root, key=key, signature=signature + operands.suffix)
    return (yield from run(operands, call, inputs, outputs, out))


def _parts(operands: Operands, t: object) -> list[Array]:
    if isinstance(t, list | tuple):
        return operands.per_rank(t, "t")
    whole = operands.adapt(t, "t")
    rows = share_of(whole, operands.info.size)[0]
    return [whole.rows(rank * rows, (rank + 1) * rows) for rank in range(operands.info.size)]


def _show(kind: str, blocks: _Blocks, rest: str = "") -> str:
    out = f", out={_listed(blocks.expected)}" if blocks.expected else ""
    return f"{kind}({_listed(blocks.offered) if blocks.offered else None}{rest}{out})"


def alltoall(operands: Operands, t: object, out: object) -> Plan[object]:
    info = operands.info
    parts = operands.per_rank(t, "t")
    targets = [] if out is None else operands.per_rank(out, "out", writable=True)
    if targets and _differ(targets[info.rank].describe(), parts[info.rank].describe()):
        raise ValueError(
            f"out[{info.rank}] is {targets[info.rank]}, but the result is {parts[info.rank]}"
        )
    signature = (
        f"alltoall(list of {', '.join(sorted({part.dtype for part in parts}))}{operands.suffix})"
    )
    mine = _Blocks([part.describe() for part in parts], [each.describe() for each in targets])
    inputs, outputs = operands.stage(parts, apart_from=targets), operands.stage(targets)

    def agree() -> Plan[tuple[list[Description], bytes]]:
        blocks, key = yield from _share_blocks(info, mine, signature)
        for to, each in enumerate(blocks):
            if any(_differ(want, blocks[r].offered[to]) for r, want in enumerate(each.expected)):
                raise Disagreement([_show("alltoall", each) for each in blocks])
        return [each.offered[info.rank] for each in blocks], key

    coming, key = yield from operands.before(agree(), inputs)
    if out is None:
        libraries = [part.library for part in parts]
        targets = yield from operands.blanks(coming, libraries)
        outputs, out = operands.stage(targets), Fresh(targets, libraries)
    call = Call("alltoallv", key=key, signature=signature)
    return (yield from run(operands, call, inputs, outputs, out))


def broadcast_object(operands: Operands, o: object, root: object, like: object) -> Plan[object]:
    root = check_rank(root, "root", operands.info.size)
    signature = f"broadcast_object(root={root})"
    return (yield from _share_objects(operands, o, [root], like, signature))[0]


def allgather_object(operands: Operands, o: object, like: object) -> Plan[object]:
    return (
        yield from _share_objects(
            operands, o, range(operands.info.size), like, "allgather_object()"
        )
    )


def _share_objects(
    operands: Operands, o: object, senders: Sequence[int], like: object, signature: str
) -> Plan[list[object]]:
    info = operands.info
    library = operands.expect(like)
    note, own_arrays = codec.encode(operands, o) if info.rank in senders else (b"", [])
    own_arrays = yield from operands.to_host(own_arrays)
    notes, key = yield from _share_notes(info, note, signature)
    parcels = {sender: codec.Parcel(notes[sender]) for sender in senders if sender != info.rank}
    arrays = {sender: list(map(_blank, each.descriptions)) for sender, each in parcels.items()}
    arrays[info.rank] = own_arrays
    for sender in senders:
        if arrays[sender]:
            yield from spread(operands, arrays[sender], sender, signature, key, encrypted=True)
    # Only now, so that a rank which cannot open a parcel leaves no other waiting.
    objects = {info.rank: o}
    for sender, parcel in parcels.items():
        objects[sender] = yield from parcel.open(operands, arrays[sender], library)
    return [objects[sender] for sender in senders]
