"""Sends and receives. A send's signature tells the receiver all that it needs to know."""

import functools
from typing import Any

import numpy as np

from aiocoll._arrays.adapter import Array, Description
from aiocoll._arrays.dtypes import numpy_dtype
from aiocoll._core.outcomes import Received
from aiocoll._ops import array_lists, codec
from aiocoll._ops.array_lists import is_array_list, view_as
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import NOTHING, Plan, copy
from aiocoll.backend import Buffer, Call

_ARRAY = "array "
# An object's arrays arrive in one block of memory, and each has to start at a sound address.
_PADDING = np.zeros(64, np.uint8)


def send(operands: Operands, t: object, dst: int) -> Plan[None]:
    if is_array_list(t):
        return (yield from array_lists.send(operands, t, dst))
    array = operands.adapt(t, "t")
    call = Call("send", peer=dst, signature=_ARRAY + array.describe().spell())
    yield from operands.run(call, operands.stage([array]), NOTHING, None)


def recv(operands: Operands, src: int | None, out: object, like: object) -> Plan[object]:
    library = operands.expect(like)
    if out is None:
        received = yield open_receive("recv", src)
        return (yield from unpack_arrays(operands, received, library))
    if is_array_list(out):
        return (yield from array_lists.recv_into(operands, src, out))

    target = operands.adapt(out, "out")
    target.prepare_write("out")
    staged = operands.stage([target])
    call = Call("recv", (), staged.buffers, peer=src, signature=f"array{operands.suffix} {target}")
    if operands.on_cuda:
        return (yield from operands.run(call, NOTHING, staged, out))
    yield from operands.claim()
    received = yield call
    if received.data is None:
        yield from staged.store()
    else:  # It was meant for a receive that has been cancelled.
        yield from copy([(target, _array_in(received))])
    return out


def open_receive(kind: str, src: int | None) -> Call:
    """The call of a `recv` with no output, or of a `recv_object`."""
    if kind == "recv":
        return Call("recv", peer=src, signature="array")
    return Call("recv", peer=src, signature="object", encrypted=True)


def unpack_arrays(operands: Operands, received: Received, library: str | None) -> Plan[object]:
    """What `send` was given, from a receive that had no output."""
    if received.signature.startswith(array_lists.PREFIX):
        return (yield from array_lists.unpack(operands, received.signature, received.data, library))
    if library is None and (plain := numpy_array_in(received)) is not None:
        return plain
    array = _array_in(received)
    return (yield from operands.deliver([array], [library or array.library]))[0]


def numpy_array_in(received: Received) -> object:
    """The array if a single one of NumPy's was sent, which needs no plan. Otherwise None."""
    form = _numpy_form(received.signature)
    return form and np.ndarray(*form, received.data)


def send_object(operands: Operands, o: object, dst: int) -> Plan[None]:
    yield (yield from pack_object(operands, o, dst))


def pack_object(operands: Operands, o: object, dst: int) -> Plan[Call]:
    """Returns the call that sends it."""
    operands.expect(None)
    encoded, arrays = codec.encode(operands, o)
    buffers = [Buffer(np.frombuffer(encoded, np.uint8), "uint8")]
    if arrays:
        staged = operands.stage((yield from operands.to_host(arrays)))
        yield from staged.load()
        for buffer in staged.buffers:
            buffers += Buffer(_PADDING[: -buffers[-1].nbytes % len(_PADDING)], "uint8"), buffer
    signature = f"object of {len(encoded)} bytes"
    return Call("send", buffers, peer=dst, signature=signature, encrypted=True)


def recv_object(operands: Operands, src: int | None, like: object) -> Plan[object]:
    library = operands.expect(like)
    received = yield open_receive("recv_object", src)
    return (yield from unpack_object(operands, received, library))


def unpack_object(operands: Operands, received: Received, library: str | None) -> Plan[object]:
    end = int(received.signature.removeprefix("object of ").removesuffix(" bytes"))
    parcel = codec.Parcel(received.data[:end].data)
    arrays = []
    for description in parcel.descriptions:
        begin = end + -end % len(_PADDING)
        end = begin + description.nbytes
        arrays.append(view_as(received.data[begin:end], description))
    return (yield from parcel.open(operands, arrays, library))


def _array_in(received: Received) -> Array:
    return view_as(received.data, Description.parse(received.signature.removeprefix(_ARRAY)))


@functools.lru_cache(maxsize=256)
def _numpy_form(signature: str) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
    if not (signature.startswith(_ARRAY) and signature.endswith("] from numpy")):
        return None
    description = Description.parse(signature.removeprefix(_ARRAY))
    return description.shape, numpy_dtype(description.dtype)
