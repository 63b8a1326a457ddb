"""Collectives whose shapes every rank knows: the arrays of each move in one call."""

from aiocoll._arrays.adapter import Array
from aiocoll._arrays.dtypes import NativeOp, check_reduction
from aiocoll._core.validation import check_rank
from aiocoll._ops.in_place import InPlace
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import NOTHING, Plan, share_of
from aiocoll.backend import Call


def barrier(name: str = "barrier") -> Plan[None]:
    yield Call("barrier", signature=f"{name}()")


def allreduce(operands: Operands, t: object, op: object) -> Plan[object]:
    values = InPlace(operands, t, written=True)
    name = _reduction(operands, op, values.arrays)
    call = Call("allreduce", op=name, signature=f"allreduce({values.text}, {name})")
    return (yield from values.run(call, read=True))


def reduce(operands: Operands, t: object, root: object, op: object) -> Plan[object]:
    root = check_rank(root, "root", operands.info.size)
    values = InPlace(operands, t, written=operands.info.rank == root)
    name = _reduction(operands, op, values.arrays)
    signature = f"reduce({values.text}, {name}, root={root})"
    call = Call("reduce", op=name, peer=root, signature=signature)
    return (yield from values.run(call, read=True))


def broadcast(operands: Operands, t: object, root: object) -> Plan[object]:
    root = check_rank(root, "root", operands.info.size)
    is_root = operands.info.rank == root
    values = InPlace(operands, t, written=not is_root)
    call = Call("broadcast", peer=root, signature=f"broadcast({values.text}, root={root})")
    return (yield from values.run(call, read=is_root))


def spread(operands: Operands, call: Call, arrays: list[Array], result: object) -> Plan[object]:
    """Make a broadcast, which copies the root's arrays into those of the other ranks."""
    if operands.info.rank == call.peer:
        return operands.run(call, operands.stage(arrays), NOTHING, result)
    return operands.run(call, NOTHING, operands.stage(arrays), result)


def allgather(operands: Operands, t: object, out: object, concat: bool) -> Plan[object]:
    array = operands.adapt(t, "t")
    targets, result = _gathered(operands, array, out, concat)
    call = Call("allgather", signature=f"allgather({array}{operands.suffix})")
    apart_from = [] if _in_place(operands, array, targets) else targets
    inputs, outputs = operands.stage([array], apart_from), operands.stage(targets)
    return (yield from operands.run(call, inputs, outputs, result))


def gather(operands: Operands, t: object, root: object, out: object, concat: bool) -> Plan[object]:
    root = check_rank(root, "root", operands.info.size)
    is_root = operands.info.rank == root
    array = operands.adapt(t, "t")
    targets, result = _gathered(operands, array, out, concat) if is_root else ([], None)
    call = Call("gather", peer=root, signature=f"gather({array}{operands.suffix}, root={root})")
    inputs, outputs = operands.stage([array], apart_from=targets), operands.stage(targets)
    return (yield from operands.run(call, inputs, outputs, result))


def reduce_scatter(operands: Operands, t: object, op: object, out: object) -> Plan[object]:
    array = operands.adapt(t, "t")
    name = _reduction(operands, op, [array])
    target, result = operands.output(out, array, share_of(array, operands.info.size))
    signature = f"reduce_scatter({array}{operands.suffix}, {name})"
    call = Call("reduce_scatter", op=name, signature=signature)
    apart_from = [] if _in_place(operands, target, [array]) else [array]
    inputs, outputs = operands.stage([array]), operands.stage([target], apart_from)
    return (yield from operands.run(call, inputs, outputs, result))


def alltoall(operands: Operands, t: object, out: object) -> Plan[object]:
    array = operands.adapt(t, "t")
    share_of(array, operands.info.size)
    target, result = operands.output(out, array, array.shape)
    call = Call("alltoall", signature=f"alltoall({array}{operands.suffix})")
    inputs, outputs = operands.stage([array], apart_from=[target]), operands.stage([target])
    return (yield from operands.run(call, inputs, outputs, result))


def _reduction(operands: Operands, op: object, arrays: list[Array]) -> str:
    dtypes = {array.dtype for array in arrays}
    for dtype in dtypes or [None]:
        name = check_reduction(op, dtype)
    if type(op) is NativeOp and operands.on_cuda and any("float" in each for each in dtypes):
        return f"f{name}"
    return name


def _in_place(operands: Operands, block: Array, whole: list[Array]) -> bool:
    """Whether, on a GPU, ``block`` is this rank's part of a single array."""
    if not (operands.on_cuda and len(whole) == 1 and block.plain and whole[0].plain):
        return False
    return bool(block.data.is_block_of(whole[0].data, operands.info.rank))


def _gathered(
    operands: Operands, source: Array, out: object, concat: bool
) -> tuple[list[Array], object]:
    if isinstance(out, list | tuple):
        targets = operands.per_rank(out, "out", writable=True)
        for rank, target in enumerate(targets):
            if (target.dtype, target.shape) != (source.dtype, source.shape):
                raise ValueError(f"out[{rank}] is {target}, but t is {source}")
        return targets, out
    if concat and not source.shape:
        raise ValueError(f"t is {source}, which has no dimension 0 to concatenate on")
    size = operands.info.size
    shape = (size * source.shape[0], *source.shape[1:]) if concat else (size, *source.shape)
    target, result = operands.output(out, source, shape)
    return [target], result
