"""Encodes plain objects. Decoding builds only the types here, and runs no code.

The caller may change an object once the call returns, so it is encoded in the call, by native code.
That knows the common built-in types, and asks here for a plain form of any other value. Arrays are
left out, and travel beside the rest.
"""

import functools
import struct
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from aiocoll import _native
from aiocoll._arrays.adapter import Array, Description
from aiocoll._arrays.dtypes import numpy_dtype
from aiocoll._core.limits import MAX_OBJECT_BYTES, MAX_OBJECT_DEPTH
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Plan

# The first byte of an extension, which is a value that the native code carries as bytes.
_ARRAY, _BIG_INT, _COMPLEX, _BYTEARRAY, _NUMPY_SCALAR, _SURROGATES = (bytes([n]) for n in range(6))
_PAIR = struct.Struct("<dd")
# An encoded object ends with the descriptions of its arrays, and then where those begin.
_FOOTER = struct.Struct("<I")
_INLINE_BYTES = 16_384

_descriptions = msgspec.msgpack.Decoder(list[Description])


def encode(operands: Operands, value: object) -> tuple[bytearray, list[Array]]:
    converter = _Converter(operands)
    encoded = _native.encode_object(value, converter.convert, MAX_OBJECT_BYTES, MAX_OBJECT_DEPTH)
    described = msgspec.msgpack.encode([array.describe() for array in converter.arrays])
    encoded += described + _FOOTER.pack(len(encoded))
    return encoded, converter.arrays


class _Converter:
    """Finds plain forms for the values of one object, and collects its arrays."""

    def __init__(self, operands: Operands) -> None:
        self._adapt = operands.adapt_freely
        self.arrays: list[Array] = []
        self._known: dict[int, tuple[object, object]] = {}
        self._scalars: dict[object, bytearray] = {}

    def convert(self, value: object, in_key: bool) -> object:
        """The value as its built-in base type, or else an extension, which is a bytearray."""
        if isinstance(value, str):
            try:
                return str.encode(value).decode()
            except UnicodeEncodeError:  # Such as a file name that is not UTF-8.
                return bytearray(_SURROGATES) + str.encode(value, errors="surrogatepass")
        if isinstance(value, bytes):
            return bytes(memoryview(value))
        if isinstance(value, np.generic):
            if (start := self._scalars.get(value.dtype)) is None:
                name = f"{self._adapt(value, 'a number').dtype} ".encode()
                start = self._scalars[value.dtype] = bytearray(_NUMPY_SCALAR) + name
            return start + value.tobytes()
        if isinstance(value, int):
            bits = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            return bytearray(_BIG_INT) + bits
        if isinstance(value, float):
            return float(value)
        if isinstance(value, complex):
            return bytearray(_COMPLEX) + _PAIR.pack(value.real, value.imag)
        if in_key:
            raise TypeError("a dict key must be None, a number, str, bytes or a tuple of those")
        if isinstance(value, bytearray):
            return bytearray(_BYTEARRAY) + value
        # Each is converted once, so that one which recurs is known as the same.
        if id(value) not in self._known:
            plain = dict(value.items()) if isinstance(value, Mapping) else self._array(value)
            self._known[id(value)] = plain, value
        return self._known[id(value)][0]

    def _array(self, value: object) -> bytearray:
        try:
            self.arrays.append(self._adapt(value, "it"))
        except TypeError as error:
            raise TypeError(
                f"a value of type {type(value).__name__} cannot be sent. Objects hold None, "
                f"bool, numbers, str, bytes, list, tuple, dict and arrays; as an array, {error}"
            ) from None
        return bytearray(_ARRAY) + b"%d" % (len(self.arrays) - 1)


class Parcel:
    """An encoded object that still lacks the arrays in ``descriptions``."""

    def __init__(self, encoded: memoryview) -> None:
        (end,) = _FOOTER.unpack(encoded[-_FOOTER.size :])
        self._tokens = encoded[:end]
        self.descriptions = _descriptions.decode(encoded[end : -_FOOTER.size])

    def open(
        self, operands: Operands, arrays: Sequence[Array], library: str | None
    ) -> Plan[object]:
        libraries = [library or description.library for description in self.descriptions]
        presented = yield from operands.deliver(arrays, libraries)

        def work() -> object:
            rest, restore = self._tokens, functools.partial(_restore, presented)
            stack: list[object] = []
            while rest:  # In pieces, between which the event loop can have the GIL.
                rest = rest[_native.decode_some(rest, stack, restore) :]
            (value,) = stack
            return value

        return (yield work) if len(self._tokens) > _INLINE_BYTES else work()


def _restore(arrays: Sequence[object], extension: bytes) -> object:
    code, data = extension[:1], extension[1:]
    if code == _ARRAY:
        return arrays[int(data)]
    if code == _BIG_INT:
        return int.from_bytes(data, "little", signed=True)
    if code == _COMPLEX:
        return complex(*_PAIR.unpack(data))
    if code == _BYTEARRAY:
        return bytearray(data)
    if code == _SURROGATES:
        return data.decode(errors="surrogatepass")
    dtype, _, bits = data.partition(b" ")
    return np.frombuffer(bits, numpy_dtype(dtype.decode()))[0]
