"""Collectives in which ranks first tell each other the sizes.

The first call takes the user's key and is the match. The calls after it take a key that rank 0
made up, so that they pair up however many operations are under way.
"""

from collections.abc import Sequence

import msgspec

from aiocoll._arrays.abridging import abridge
from aiocoll._arrays.adapter import Array, Description, new_array
from aiocoll._core.validation import check_rank
from aiocoll._ops import codec
from aiocoll._ops.fixed_size import spread
from aiocoll._ops.notes import share_notes
from aiocoll._ops.operands import EarlyResult, Operands
from aiocoll._ops.steps import Disagreement, Plan, RankInfo, share_of
from aiocoll.backend import Call


class _Blocks(msgspec.Struct, array_like=True):
    """What a rank has for each rank, and what it expects of each, if it knows."""

    offered: list[Description]
    expected: list[Description]


_blocks = msgspec.msgpack.Decoder(_Blocks)
_description = msgspec.msgpack.Decoder(Description)


def _agree(
    info: RankInfo, call: Call, senders: Sequence[int], parts: list[Array], targets: list[Array]
) -> Plan[list[Description]]:
    """Match, check that every rank's outputs suit the senders, and give the call its key.

    Returns what each sender has for this rank.
    """
    mine = _Blocks([part.describe() for part in parts], [each.describe() for each in targets])
    notes, call.key = yield from share_notes(info, msgspec.msgpack.encode(mine), call.signature)
    blocks = list(map(_blocks.decode, notes))
    for to, each in enumerate(blocks):
        for sender, wanted in zip(senders, each.expected, strict=False):
            if _differ(wanted, sent := blocks[sender].offered[to]):
                raise Disagreement(
                    [_show(call, each) for each in blocks],
                    f"rank {sender} has {sent} for rank {to}, whose out for it is {wanted}",
                )
    return [blocks[sender].offered[info.rank] for sender in senders]


def _show(call: Call, blocks: _Blocks) -> str:
    offered, expected = (", ".join(map(str, each)) for each in (blocks.offered, blocks.expected))
    text = f"[{offered}]" if offered else "None"
    out = f", out=[{expected}]" if expected else ""
    root = "" if call.peer is None else f", root={call.peer}"
    return f"{call.kind.removesuffix('v')}({text}{root}{out})"


def _differ(first: Description, second: Description) -> bool:
    return (first.dtype, first.shape, first.on_cuda) != (second.dtype, second.shape, second.on_cuda)


def allgatherv(operands: Operands, t: object) -> Plan[object]:
    array = operands.adapt(t, "t")
    if not array.shape:
        raise ValueError(f"t is {array}, which has no dimension 0. Use allgather")
    dimensions = ",".join(["*", *map(str, array.shape[1:])])
    signature = f"allgatherv({array.dtype}[{dimensions}]{operands.suffix})"
    inputs = operands.stage([array])
    yield from operands.claim(inputs)
    note = msgspec.msgpack.encode(array.describe())
    notes, key = yield from share_notes(operands.info, note, signature)
    coming = list(map(_description.decode, notes))
    fresh = yield from operands.blanks(coming, [array.library] * len(coming), key)
    call = Call("allgatherv", key=key, signature=signature)
    return (yield from operands.run(call, inputs, operands.stage(fresh.arrays), fresh))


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
        operands.handoff = EarlyResult()
    inputs, outputs = operands.stage(parts), operands.stage(targets, apart_from=parts)
    yield from operands.claim(inputs)
    call = Call("scatter", peer=root, signature=f"scatter(root={root})")
    coming = yield from _agree(info, call, [root], parts, targets)
    if out is None:
        out = yield from operands.blanks(coming, [library or coming[0].library], call.key)
        outputs, out.single = operands.stage(out.arrays), True
    call.signature += operands.suffix
    return (yield from operands.run(call, inputs, outputs, out))


def _parts(operands: Operands, t: object) -> list[Array]:
    if isinstance(t, list | tuple):
        return operands.per_rank(t, "t")
    whole = operands.adapt(t, "t")
    rows = share_of(whole, operands.info.size)[0]
    return [whole.rows(rank * rows, (rank + 1) * rows) for rank in range(operands.info.size)]


def alltoall(operands: Operands, t: object, out: object) -> Plan[object]:
    info, rank = operands.info, operands.info.rank
    parts = operands.per_rank(t, "t")
    targets = [] if out is None else operands.per_rank(out, "out", writable=True)
    if targets and _differ(targets[rank].describe(), parts[rank].describe()):
        raise ValueError(f"out[{rank}] is {targets[rank]}, but the result is {parts[rank]}")
    inputs, outputs = operands.stage(parts, apart_from=targets), operands.stage(targets)
    yield from operands.claim(inputs)
    dtypes = abridge(", ".join(sorted({part.dtype for part in parts})), len(parts))
    call = Call("alltoallv", signature=f"alltoall(list of {dtypes}{operands.suffix})")
    coming = yield from _agree(info, call, range(info.size), parts, targets)
    if out is None:
        out = yield from operands.blanks(coming, [part.library for part in parts], call.key)
        outputs = operands.stage(out.arrays)
    return (yield from operands.run(call, inputs, outputs, out))


def broadcast_object(operands: Operands, o: object, root: object, like: object) -> Plan[object]:
    root = check_rank(root, "root", operands.info.size)
    signature = f"broadcast_object(root={root})"
    return (yield from _share_objects(operands, o, [root], like, signature))[0]


def allgather_object(operands: Operands, o: object, like: object) -> Plan[object]:
    return _share_objects(operands, o, range(operands.info.size), like, "allgather_object()")


def _share_objects(
    operands: Operands, o: object, senders: Sequence[int], like: object, signature: str
) -> Plan[list[object]]:
    info = operands.info
    library = operands.expect(like)
    note, own_arrays = codec.encode(operands, o) if info.rank in senders else (b"", [])
    arrays = {info.rank: (yield from operands.to_host(own_arrays)) if own_arrays else []}
    notes, key = yield from share_notes(info, note, signature)
    parcels = {sender: codec.Parcel(notes[sender]) for sender in senders if sender != info.rank}
    for sender, parcel in parcels.items():
        arrays[sender] = [new_array(each.dtype, each.shape) for each in parcel.descriptions]
    for sender in senders:
        if arrays[sender]:
            call = Call("broadcast", peer=sender, key=key, signature=signature, encrypted=True)
            yield from spread(operands, call, arrays[sender], None)
    # Only now, so that a rank which cannot open a parcel leaves no other waiting.
    objects = {info.rank: o}
    for sender, parcel in parcels.items():
        objects[sender] = yield from parcel.open(operands, arrays[sender], library)
    return [objects[sender] for sender in senders]
