"""Collectives in which ranks first tell each other the sizes.

The first call takes the user's key and is the match. The calls after it take a key that rank 0
made up, so that they pair up however many operations are under way.
"""

import itertools
import struct
from collections.abc import Sequence

import msgspec
import numpy as np

from .._arguments import check_rank, internal_key
from .._arrays import Array, Description, new_array
from .._future import Promise
from ..backend import Buffer, Call
from . import codec
from .even import run, spread
from .site import Fresh, Site
from .steps import Disagreement, Plan, Seat, share_of

# A note's length and its sender's ticket, then as much of the note as fits.
_HEADER = struct.Struct("<QQ")
_INLINE_BYTES = 240
_tickets = itertools.count()


class _Blocks(msgspec.Struct, array_like=True):
    """What a rank has for each rank, and what it expects of each, if it knows."""

    offered: list[Description]
    expected: list[Description]


_blocks = msgspec.msgpack.Decoder(_Blocks)


def _bytes(data: bytes) -> Buffer:
    return Buffer(np.frombuffer(data, np.uint8), "uint8")


def _room(nbytes: int) -> Buffer:
    return Buffer(np.empty(nbytes, np.uint8), "uint8")


def _share_notes(seat: Seat, note: bytes, signature: str) -> Plan[tuple[list[memoryview], bytes]]:
    """Gather a note of any length from every rank. Also returns the key for further calls."""
    width = _HEADER.size + _INLINE_BYTES
    header = (_HEADER.pack(len(note), next(_tickets)) + note[:_INLINE_BYTES]).ljust(width, b"\0")
    table = _room(seat.size * width)
    yield Call("allgather", [_bytes(header)], [table], signature=signature)
    rows = table.array.data
    key = internal_key(_HEADER.unpack_from(rows)[1])
    starts = range(0, len(rows), width)
    lengths = [_HEADER.unpack_from(rows, at)[0] for at in starts]
    if max(lengths) <= _INLINE_BYTES:
        return [rows[at + _HEADER.size :][:n] for at, n in zip(starts, lengths, strict=True)], key
    notes = list(map(_room, lengths))
    yield Call("allgatherv", [_bytes(note)], notes, key=key, signature=signature)
    return [each.array.data for each in notes], key


def _share_blocks(seat: Seat, mine: _Blocks, signature: str) -> Plan[tuple[list[_Blocks], bytes]]:
    notes, key = yield from _share_notes(seat, msgspec.msgpack.encode(mine), signature)
    return list(map(_blocks.decode, notes)), key


def _blank(description: Description) -> Array:
    return new_array(description.dtype, description.shape)


def _listed(descriptions: Sequence[Description]) -> str:
    return f"[{', '.join(map(str, descriptions))}]"


def _differ(first: Description, second: Description) -> bool:
    return (first.dtype, first.shape, first.on_cuda) != (second.dtype, second.shape, second.on_cuda)


def allgatherv(site: Site, t: object) -> Plan[object]:
    array = site.adapt(t, "t")
    if not array.shape:
        raise ValueError(f"t is {array}, which has no dimension 0. Use allgather")
    dimensions = ",".join(["*", *map(str, array.shape[1:])])
    signature = f"allgatherv({array.dtype}[{dimensions}]{site.suffix})"
    inputs = site.stage([array])
    mine = _Blocks([array.describe()], [])
    blocks, key = yield from site.before(_share_blocks(site.seat, mine, signature), inputs)
    libraries = [array.library] * len(blocks)
    targets = yield from site.blanks([each.offered[0] for each in blocks], libraries)
    call = Call("allgatherv", key=key, signature=signature)
    return (yield from run(site, call, inputs, site.stage(targets), Fresh(targets, libraries)))


def scatter(site: Site, t: object, root: object, out: object, like: object) -> Plan[object]:
    seat = site.seat
    root = check_rank(root, "root", seat.size)
    library = site.expect(like)
    parts = _parts(site, t) if seat.rank == root else []
    targets = [] if out is None else [site.adapt(out, "out")]
    for target in targets:
        target.prepare_write("out")
        if parts and _differ(target.describe(), parts[root].describe()):
            raise ValueError(f"out is {target}, but the result is {parts[root]}")
    if site.on_cuda is None:  # Only the root knows.
        site.handoff = Promise()

    signature = f"scatter(root={root})"
    mine = _Blocks([part.describe() for part in parts], [each.describe() for each in targets])
    inputs, outputs = site.stage(parts), site.stage(targets, apart_from=parts)

    def agree() -> Plan[tuple[Description, bytes]]:
        blocks, key = yield from _share_blocks(seat, mine, signature)
        offered = blocks[root].offered
        if any(_differ(want, offered[r]) for r, b in enumerate(blocks) for want in b.expected):
            raise Disagreement([_show("scatter", each, f", root={root}") for each in blocks])
        return offered[seat.rank], key

    share, key = yield from site.before(agree(), inputs)
    if out is None:
        libraries = [library or share.library]
        targets = yield from site.blanks([share], libraries)
        outputs, out = site.stage(targets), Fresh(targets, libraries, single=True)
    call = Call("scatter", peer=root, key=key, signature=signature + site.suffix)
    return (yield from run(site, call, inputs, outputs, out))


def _parts(site: Site, t: object) -> list[Array]:
    if isinstance(t, list | tuple):
        return site.per_rank(t, "t")
    whole = site.adapt(t, "t")
    rows = share_of(whole, site.seat.size)[0]
    return [whole.rows(rank * rows, (rank + 1) * rows) for rank in range(site.seat.size)]


def _show(kind: str, blocks: _Blocks, rest: str = "") -> str:
    out = f", out={_listed(blocks.expected)}" if blocks.expected else ""
    return f"{kind}({_listed(blocks.offered) if blocks.offered else None}{rest}{out})"


def alltoall(site: Site, t: object, out: object) -> Plan[object]:
    seat = site.seat
    parts = site.per_rank(t, "t")
    targets = [] if out is None else site.per_rank(out, "out", writable=True)
    if targets and _differ(targets[seat.rank].describe(), parts[seat.rank].describe()):
        raise ValueError(
            f"out[{seat.rank}] is {targets[seat.rank]}, but the result is {parts[seat.rank]}"
        )
    signature = (
        f"alltoall(list of {', '.join(sorted({part.dtype for part in parts}))}{site.suffix})"
    )
    mine = _Blocks([part.describe() for part in parts], [each.describe() for each in targets])
    inputs, outputs = site.stage(parts, apart_from=targets), site.stage(targets)

    def agree() -> Plan[tuple[list[Description], bytes]]:
        blocks, key = yield from _share_blocks(seat, mine, signature)
        for to, each in enumerate(blocks):
            if any(_differ(want, blocks[r].offered[to]) for r, want in enumerate(each.expected)):
                raise Disagreement([_show("alltoall", each) for each in blocks])
        return [each.offered[seat.rank] for each in blocks], key

    coming, key = yield from site.before(agree(), inputs)
    if out is None:
        libraries = [part.library for part in parts]
        targets = yield from site.blanks(coming, libraries)
        outputs, out = site.stage(targets), Fresh(targets, libraries)
    call = Call("alltoallv", key=key, signature=signature)
    return (yield from run(site, call, inputs, outputs, out))


def broadcast_object(site: Site, o: object, root: object, like: object) -> Plan[object]:
    root = check_rank(root, "root", site.seat.size)
    signature = f"broadcast_object(root={root})"
    return (yield from _share_objects(site, o, [root], like, signature))[0]


def allgather_object(site: Site, o: object, like: object) -> Plan[object]:
    return (yield from _share_objects(site, o, range(site.seat.size), like, "allgather_object()"))


def _share_objects(
    site: Site, o: object, senders: Sequence[int], like: object, signature: str
) -> Plan[list[object]]:
    seat = site.seat
    library = site.expect(like)
    note, own_arrays = codec.encode(site, o) if seat.rank in senders else (b"", [])
    own_arrays = yield from site.to_host(own_arrays)
    notes, key = yield from _share_notes(seat, note, signature)
    parcels = {sender: codec.Parcel(notes[sender]) for sender in senders if sender != seat.rank}
    arrays = {sender: list(map(_blank, each.descriptions)) for sender, each in parcels.items()}
    arrays[seat.rank] = own_arrays
    for sender in senders:
        if arrays[sender]:
            yield from spread(site, arrays[sender], sender, signature, key)
    # Only now, so that a rank which cannot open a parcel leaves no other waiting.
    objects = {seat.rank: o}
    for sender, parcel in parcels.items():
        objects[sender] = yield from parcel.open(site, arrays[sender], library)
    return [objects[sender] for sender in senders]
