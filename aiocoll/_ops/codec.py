"""Encodes plain objects as MessagePack. Decoding builds only the types here, and runs no code.

Lists, tuples and dicts become MessagePack arrays that start with a tag, so that tuples and keys of
any kind come back as they were. Arrays are left out, and travel beside the rest.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from aiocoll._arrays import Array, Description, numpy_dtype
from aiocoll._core.limits import MAX_OBJECT_BYTES, MAX_OBJECT_DEPTH
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Plan

_LIST, _TUPLE, _DICT = range(3)
_ARRAY, _BIG_INT, _COMPLEX, _BYTEARRAY, _NUMPY_SCALAR, _SURROGATES = range(6)
_PAIR = struct.Struct("<dd")
_INLINE_BYTES = 16_384

_envelopes = msgspec.msgpack.Decoder(tuple[list[Description], msgspec.Raw])


def encode(operands: Operands, value: object) -> tuple[bytes, list[Array]]:
    flattener = _Flattener(operands)
    tree = flattener.flatten(value, 0)
    encoded = msgspec.msgpack.encode(([array.describe() for array in flattener.arrays], tree))
    if len(encoded) > MAX_OBJECT_BYTES:
        raise _too_large()
    return encoded, flattener.arrays


def _too_large() -> ValueError:
    return ValueError(
        f"an object takes at most {MAX_OBJECT_BYTES // 2**20} MiB, arrays apart. "
        "Send the bulk of it as arrays"
    )


class _Flattener:
    def __init__(self, operands: Operands) -> None:
        self._adapt = operands.adapt_freely
        self.arrays: list[Array] = []
        self._indices: dict[int, tuple[int, object]] = {}
        # A container that recurs is walked once a level, so that a huge object is refused quickly.
        self._walked: dict[tuple[int, int], tuple[list[object], int, object]] = {}
        self._least_bytes = 0

    def flatten(self, value: Any, depth: int) -> object:
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is float:
            self._least_bytes += 8
            return value
        if isinstance(value, np.generic) and not isinstance(value, str | bytes):
            return Ext(
                _NUMPY_SCALAR, f"{self._adapt(value, 'a number').dtype} ".encode() + value.tobytes()
            )
        if isinstance(value, int):
            if -(2**63) <= value < 2**64:
                return int(value)
            return Ext(_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
        if isinstance(value, str | bytes | bytearray):
            self._count(len(value))
            if isinstance(value, bytearray):
                return Ext(_BYTEARRAY, value)
            return _text(str.__str__(value)) if isinstance(value, str) else bytes(value)
        if isinstance(value, float):
            return float(value)
        if isinstance(value, complex):
            return Ext(_COMPLEX, _PAIR.pack(value.real, value.imag))
        if isinstance(value, list | tuple | Mapping):
            return self._container(value, depth)
        return self._array(value)

    def _container(
        self, value: Sequence[object] | Mapping[Any, object], depth: int
    ) -> list[object]:
        if depth >= MAX_OBJECT_DEPTH:
            raise ValueError(f"an object has at most {MAX_OBJECT_DEPTH} levels, and no cycles")
        if walked := self._walked.get((id(value), depth)):
            self._count(walked[1])
            return walked[0]
        items: Sequence[object]
        if isinstance(value, Mapping):
            tag, items = _DICT, [part for item in value.items() for part in item]
        else:
            tag, items = _LIST if isinstance(value, list) else _TUPLE, value
        before = self._least_bytes
        self._count(len(items))
        node = [tag, *(self.flatten(item, depth + 1) for item in items)]
        if tag == _DICT and not all(map(_stays_hashable, node[1::2])):
            raise TypeError("a dict key must be None, a number, str, bytes or a tuple of those")
        self._walked[id(value), depth] = node, self._least_bytes - before, value
        return node

    def _count(self, nbytes: int) -> None:
        self._least_bytes += nbytes
        if self._least_bytes > MAX_OBJECT_BYTES:
            raise _too_large()

    def _array(self, value: object) -> Ext:
        if id(value) not in self._indices:
            try:
                self.arrays.append(self._adapt(value, "it"))
            except TypeError as error:
                raise TypeError(
                    f"a value of type {type(value).__name__} cannot be sent. Objects hold None, "
                    f"bool, numbers, str, bytes, list, tuple, dict and arrays; as an array, {error}"
                ) from None
            self._indices[id(value)] = len(self.arrays) - 1, value
        return Ext(_ARRAY, b"%d" % self._indices[id(value)][0])


def _text(value: str) -> str | Ext:
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:  # Such as a file name that is not UTF-8.
            return Ext(_SURROGATES, value.encode(errors="surrogatepass"))
    return value


def _stays_hashable(node: object) -> bool:
    if isinstance(node, list):
        return node[0] == _TUPLE and all(map(_stays_hashable, node))
    return not (isinstance(node, Ext) and node.code in (_ARRAY, _BYTEARRAY))


class Parcel:
    """An encoded object that still lacks the arrays in ``descriptions``."""

    def __init__(self, encoded: memoryview) -> None:
        self.descriptions, self._tree = _envelopes.decode(encoded)

    def open(
        self, operands: Operands, arrays: Sequence[Array], library: str | None
    ) -> Plan[object]:
        libraries = [library or description.library for description in self.descriptions]
        presented = yield from operands.deliver(arrays, libraries)

        def work() -> object:
            return _rebuild(msgspec.msgpack.decode(self._tree), presented)

        return (yield work) if len(self._tree) > _INLINE_BYTES else work()


def _rebuild(node: object, arrays: Sequence[object]) -> object:
    if isinstance(node, list):
        items = [_rebuild(item, arrays) for item in node[1:]]
        if node[0] == _DICT:
            return dict(zip(items[::2], items[1::2], strict=True))
        return items if node[0] == _LIST else tuple(items)
    if not isinstance(node, Ext):
        return node
    data = bytes(node.data)
    if node.code == _ARRAY:
        return arrays[int(data)]
    if node.code == _BIG_INT:
        return int.from_bytes(data, "little", signed=True)
    if node.code == _COMPLEX:
        return complex(*_PAIR.unpack(data))
    if node.code == _BYTEARRAY:
        return bytearray(data)
    if node.code == _SURROGATES:
        return data.decode(errors="surrogatepass")
    dtype, _, bits = data.partition(b" ")
    return np.frombuffer(bits, numpy_dtype(dtype.decode()))[0]
