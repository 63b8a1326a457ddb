"""Collectives in which ranks first tell each other the sizes.

The first call takes the user's key and is the match. The calls after it take a key that rank 0
made up, so that they pair up however many operations are under way.
native/python/variable_size.hpp makes the same calls for the fast path.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from aiocoll._arrays.abridging import abridge
from aiocoll._arrays.adapter import Array, Description, new_array
from aiocoll._core.validation import check_rank
from aiocoll._ops import codec
from aiocoll._ops.fixed_size import spread
from aiocoll._ops.notes import Note, share_notes
from aiocoll._ops.operands import EarlyResult, Operands
from aiocoll._ops.steps import NOTHING, Disagreement, Plan, RankInfo, Staged, share_of
from aiocoll.backend import Call

# UTF-8 has neither byte.
_END_OF_DESCRIPTION, _END_OF_OFFERED = b"\xff", b"\xfe"


class _Blocks(NamedTuple):
    """What a rank has for each rank, and what it expects of each, if it knows."""

    offered: list[Description]
    expected: list[Description]


def _write_note(arrays: list[Array]) -> bytes:
    return b"".join(each.describe().spell().encode() + _END_OF_DESCRIPTION for each in arrays)


def _read_note(note: bytes) -> list[Description]:
    return [Description.parse(each.decode()) for each in note.split(_END_OF_DESCRIPTION)[:-1]]


def _agree(
    info: RankInfo, call: Call, parts: list[Array], targets: list[Array]
) -> Plan[list[Description]]:
    """Match, and give the call its key. Returns what each sender has for this rank."""
    note = _write_note(parts) + _END_OF_OFFERED + _write_note(targets)
    notes, call.key = yield from share_notes(info, note, call.signature)
    return _coming(info, call, notes)


def _coming(info: RankInfo, call: Call, notes: Sequence[Note]) -> list[Description]:
    """What each sender has for this rank, if every rank's outputs suit the senders."""
    blocks = [_Blocks(*map(_read_note, bytes(note).split(_END_OF_OFFERED))) for note in notes]
    senders = range(info.size) if call.peer is None else [call.peer]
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
    notes, key = yield from share_notes(operands.info, _write_note([array]), signature)
    coming = [_read_note(bytes(note))[0] for note in notes]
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
    (coming,) = yield from _agree(info, call, parts, targets)
    if out is None:
        return (yield from _scatter_to_new(operands, call, inputs, coming, library))
    call.signature += operands.suffix
    return (yield from operands.run(call, inputs, outputs, out))


def _scatter_to_new(
    operands: Operands, call: Call, inputs: Staged, coming: Description, library: str | None
) -> Plan[object]:
    fresh = yield from operands.blanks([coming], [library or coming.library], call.key)
    fresh.single = True
    call.signature += operands.suffix
    return (yield from operands.run(call, inputs, operands.stage(fresh.arrays), fresh))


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
    coming = yield from _agree(info, call, parts, targets)
    if out is None:
        out = yield from operands.blanks(coming, [part.library for part in parts], call.key)
        outputs = operands.stage(out.arrays)
    return (yield from operands.run(call, inputs, outputs, out))


def broadcast_object(operands: Operands, o: object, root: object, like: object) -> Plan[object]:
    root = check_rank(root, "root", operands.info.size)
    return (yield from _share_objects(operands, o, root, like, f"broadcast_object(root={root})"))


def allgather_object(operands: Operands, o: object, like: object) -> Plan[object]:
    return _share_objects(operands, o, None, like, "allgather_object()")


def _share_objects(
    operands: Operands, o: object, root: int | None, like: object, signature: str
) -> Plan[object]:
    """With no ``root``, every rank has an object."""
    library = operands.expect(like)
    note, arrays = codec.encode(operands, o) if root in (None, operands.info.rank) else (b"", [])
    if arrays:
        arrays = yield from operands.to_host(arrays)
    notes, key = yield from share_notes(operands.info, note, signature)
    call = Call("broadcast", peer=root, key=key, signature=signature, encrypted=True)
    return (yield from _open_objects(operands, call, notes, o, arrays, library))


def _open_objects(
    operands: Operands,
    call: Call,
    notes: Sequence[Note],
    o: object,
    own_arrays: list[Array],
    library: str | None,
) -> Plan[object]:
    """Spread each sender's arrays with a call like that one, and build the objects."""
    rank, root = operands.info.rank, call.peer
    senders = range(operands.info.size) if root is None else [root]
    parcels = {each: codec.Parcel(memoryview(notes[each])) for each in senders if each != rank}
    arrays = {rank: own_arrays}
    for sender, parcel in parcels.items():
        arrays[sender] = [new_array(each.dtype, each.shape) for each in parcel.descriptions]
    for sender in senders:
        if arrays[sender]:
            yield from spread(operands, replace(call, peer=sender), arrays[sender], None)
    # Only now, so that a rank which cannot open a parcel leaves no other waiting.
    objects = {rank: o}
    for sender, parcel in parcels.items():
        objects[sender] = yield from parcel.open(operands, arrays[sender], library)
    return list(map(objects.get, senders)) if root is None else objects[root]


def resume(operands: Operands, call: Call, notes: Sequence[Note], o: object) -> Plan[object]:
    """The rest of an operation whose notes the fast path has shared, and has not found plain.

    ``call`` has its name, root, key and signature. Ranks may disagree. If they do not, this
    rank's own arguments hold no arrays: the fast path finishes any call that has some.
    """
    if call.kind.endswith("_object"):
        call = replace(call, kind="broadcast", encrypted=True)
        return (yield from _open_objects(operands, call, notes, o, [], None))
    (coming,) = _coming(operands.info, call, notes)
    return (yield from _scatter_to_new(operands, call, NOTHING, coming, None))
