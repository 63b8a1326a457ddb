"""Spells each call as a function of NCCL and its arguments."""

from aiocoll.backend import Call

from ._library import DTYPES, OPS

_BYTES = DTYPES["uint8"]
_ON_INTEGERS = "sum", "prod", "min", "max"
_ON_FLOATS = "sum", "prod", "avg", "fmin", "fmax"  # Its min and max drop a NaN.
# A sum of bytes would go past 1.
_ON_BOOLS = {"sum": "max", "or": "max", "max": "max", "prod": "min", "and": "min", "min": "min"}


def reduction(dtype: str, op: str) -> tuple[int, int] | None:
    """NCCL's codes for the pair, if its result is right."""
    if dtype == "bool":
        return (_BYTES, OPS[_ON_BOOLS[op]]) if op in _ON_BOOLS else None
    right = _ON_FLOATS if "float" in dtype else _ON_INTEGERS
    return (DTYPES[dtype], OPS[op.removeprefix("f")]) if dtype in DTYPES and op in right else None


def step_for(call: Call, rank: int) -> tuple[str, tuple[int | None, ...]]:
    """A function, and its arguments up to the communicator."""
    first = (call.inputs or call.outputs)[0]
    here = first.address
    codes = reduction(first.dtype, call.op)
    match call.kind:
        case "send" | "recv":
            return f"nccl{call.kind.title()}", (here, first.nbytes, _BYTES, call.peer)
        case "broadcast":
            return "ncclBroadcast", (here, here, first.nbytes, _BYTES, call.peer)
        case "allgather":
            return "ncclAllGather", (here, call.outputs[0].address, first.nbytes, _BYTES)
        case "allreduce" if codes:
            return "ncclAllReduce", (here, here, first.count, *codes)
        case "reduce" if codes:
            target = here if rank == call.peer else None
            return "ncclReduce", (here, target, first.count, *codes, call.peer)
        case "reduce_scatter" if codes:
            share = call.outputs[0]
            return "ncclReduceScatter", (here, share.address, share.count, *codes)
    raise ValueError(f"NCCL has no {call.kind}({first.dtype}, {call.op})")
