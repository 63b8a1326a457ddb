"""A list or a dict of arrays as one message: the arrays end to end, and then a manifest."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from aiocoll._arrays.abridging import abridge
from aiocoll._arrays.adapter import Array, Description, new_array
from aiocoll._arrays.dtypes import storage_of
from aiocoll._arrays.fusion import require_apart
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import NOTHING, Plan, Staged, copy
from aiocoll.backend import Call

PREFIX = "arrays"
"""Of the signature. A receive with no ``out`` asks for "array", which takes these too."""

_SIZE_MARK = " and a manifest of "
# Names are padded, so that a receive with ``out`` knows the manifest's size whatever was sent.
_LIBRARY_WIDTH = 12


class _Manifest(msgspec.Struct, array_like=True):
    """What the receiver needs to build the list or the dict, in the sender's order."""

    is_tuple: bool
    keys: list[int | str] | None
    descriptions: list[Description]

    def sorted_places(self) -> list[int]:
        """Ranks may have filled their dicts in different orders."""
        keys, places = self.keys, range(len(self.descriptions))
        return list(places) if keys is None else sorted(places, key=lambda at: repr(keys[at]))

    def wire_order(self) -> list[int]:
        """The most strictly aligned come first, so that none needs padding."""
        sizes = [storage_of(each.dtype).itemsize for each in self.descriptions]
        return sorted(self.sorted_places(), key=lambda at: -(sizes[at] & -sizes[at]))


_manifests = msgspec.msgpack.Decoder(_Manifest)


def is_array_list(given: object) -> bool:
    return type(given) is not np.ndarray and isinstance(given, list | tuple | Mapping)


class _ArrayList:
    """A user's list or dict of arrays."""

    def __init__(self, operands: Operands, given: Any, name: str) -> None:
        keys = list(given) if isinstance(given, Mapping) else None
        for key in keys or ():
            if type(key) not in (str, int):
                raise TypeError(
                    f"{name} has a key of type {type(key).__name__}, but those of a message are "
                    "str or int. Use send_object and recv_object"
                )
        places = range(len(given)) if keys is None else keys
        self.names = [f"{name}[{place!r}]" for place in places]
        self.arrays = list(map(operands.adapt, [given[place] for place in places], self.names))
        descriptions = [
            Description(each.dtype, each.shape, each.library.ljust(_LIBRARY_WIDTH))
            for each in self.arrays
        ]
        manifest = _Manifest(isinstance(given, tuple), keys, descriptions)
        encoded = bytearray(msgspec.msgpack.encode(manifest))
        self.manifest = Array(np.frombuffer(encoded, np.uint8), "uint8")
        self.in_wire_order = [self.arrays[at] for at in manifest.wire_order()]
        parts = [
            f"{self.arrays[at]}" if keys is None else f"{keys[at]!r}: {self.arrays[at]}"
            for at in manifest.sorted_places()
        ]
        text = abridge(", ".join(parts), len(parts)).join("[]" if keys is None else "{}")
        self.signature = f"{PREFIX}{operands.suffix} {text}{_SIZE_MARK}{len(encoded)} bytes"


def send(operands: Operands, t: object, dst: int) -> Plan[None]:
    given = _ArrayList(operands, t, "t")
    arrays = [*given.in_wire_order, given.manifest]
    staged = _in_one_block(operands, arrays) if operands.on_cuda else operands.stage(arrays)
    call = Call("send", peer=dst, signature=given.signature)
    yield from operands.run(call, staged, NOTHING, None)


def recv_into(operands: Operands, src: int | None, out: object) -> Plan[object]:
    given = _ArrayList(operands, out, "out")
    for array, name in zip(given.arrays, given.names, strict=True):
        array.prepare_write(name)
    require_apart(given.arrays, given.names)
    targets = given.in_wire_order
    staged = operands.stage(targets)
    yield from operands.claim()
    outputs = () if operands.on_cuda else [*staged.buffers, given.manifest.buffer()]
    received = yield Call("recv", (), outputs, peer=src, signature=given.signature)
    if received.data is None:
        yield from staged.store()
        return out
    # It came as one block: to a GPU, or for a receive that has been cancelled.
    parts = _parts(received.data, map(Array.describe, targets))
    if operands.on_cuda:
        pairs = zip(_plain(targets, staged), parts, strict=True)
        yield partial(operands.gpu.assign, [*pairs, *staged.stand_ins])
    else:
        yield from copy(list(zip(targets, parts, strict=True)))
    return out


def unpack(operands: Operands, signature: str, block: Any, library: str | None) -> Plan[object]:
    """Build the list or the dict that was received as this block of bytes."""
    nbytes = int(signature.rpartition(_SIZE_MARK)[2].split()[0])
    encoded = Array(block[len(block) - nbytes :], "uint8")
    if encoded.on_cuda:
        there, encoded = encoded, new_array("uint8", (nbytes,))
        yield partial(operands.gpu.assign, [(encoded, there)])
    manifest = _manifests.decode(encoded.data.data)
    order = manifest.wire_order()
    parts = _parts(block, [manifest.descriptions[at] for at in order])
    arrays = [part for _, part in sorted(zip(order, parts, strict=True))]
    made = yield from operands.deliver(arrays, [library or each.library for each in arrays])
    if manifest.keys is not None:
        return dict(zip(manifest.keys, made, strict=True))
    return tuple(made) if manifest.is_tuple else made


def view_as(data: Any, description: Description) -> Array:
    """See received bytes, on the host or a GPU, as an array."""
    storage = storage_of(description.dtype)
    if isinstance(data, np.ndarray):
        view = np.ndarray(description.shape, storage, data)
    else:
        view = data.view(storage).reshape(*description.shape)
    return Array(view, description.dtype, description.library)


def _in_one_block(operands: Operands, arrays: Sequence[Array]) -> Staged:
    """A GPU's engine pairs messages buffer by buffer, and the receiver has only one."""
    nbytes = sum(array.data.nbytes for array in arrays)
    block = operands.gpu.new("uint8", (nbytes,), arrays[0].library)
    staged = operands.stage(arrays)
    parts = _parts(block.data, map(Array.describe, arrays))
    staged.stand_ins += zip(_plain(arrays, staged), parts, strict=True)
    staged.buffers = [block.buffer()]
    return staged


def _plain(arrays: Sequence[Array], staged: Staged) -> list[Array]:
    """Each array, or its stand-in if it has one."""
    stand_ins = dict(staged.stand_ins)
    return [stand_ins.get(array, array) for array in arrays]


def _parts(block: Any, wanted: Iterable[Description]) -> list[Array]:
    """Views of such arrays, end to end in a block of bytes."""
    parts, begin = [], 0
    for each in wanted:
        unpadded = msgspec.structs.replace(each, library=each.library.rstrip())
        parts.append(view_as(block[begin : begin + each.nbytes], unpadded))
        begin += each.nbytes
    return parts
