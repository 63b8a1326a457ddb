"""Encodes objects. Decoding builds only the types here and in `object_types`.

The caller may change an object once the call returns, so it is encoded in the call, by native code.
That knows the common built-in types, and asks here for a plain form of any other value. Arrays are
left out, and travel beside the rest.
"""

import functools
import inspect
import reprlib
import struct
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from aiocoll import _native
from aiocoll._arrays.adapter import Array, Description, NotAnArray
from aiocoll._arrays.dtypes import identify, numpy_dtype
from aiocoll._core.errors import ResultError
from aiocoll._core.limits import MAX_OBJECT_BYTES, MAX_OBJECT_DEPTH
from aiocoll._ops.object_types import STATE_DICT, ObjectType, build, by_class, default_functions
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Plan

# The first byte of an extension, which is a value that the native code carries as bytes.
_ARRAY, _BIG_INT, _COMPLEX, _BYTEARRAY, _NUMPY_SCALAR, _SURROGATES = (bytes([n]) for n in range(6))
_PAIR = struct.Struct("<dd")
# An encoded object ends with the descriptions of its arrays, if any, and then where those begin.
_FOOTER = struct.Struct("<I")
_INLINE_BYTES = 16_384

_descriptions = msgspec.msgpack.Decoder(list[Description])
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 100

_Form = bytearray | tuple[bytes | None, object]
"""An extension; or a type's name and the state; or None and the value as its built-in base type."""


def encode(operands: Operands, value: object, name: str = "o") -> tuple[bytearray, list[Array]]:
    """``name`` is the argument's, for errors."""
    converter = _Converter(operands)
    path: list[tuple[Any, Any]] = []
    try:
        encoded = _native.encode_object(
            value, converter.convert, by_class, path, MAX_OBJECT_BYTES, MAX_OBJECT_DEPTH
        )
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name}{converter.spell(path)} cannot be sent: {error}") from error.__cause__
    footer = _FOOTER.pack(len(encoded))
    if converter.arrays:
        encoded += msgspec.msgpack.encode([array.describe() for array in converter.arrays])
    encoded += footer
    return encoded, converter.arrays


class _Converter:
    """Finds plain forms for the values of one object, and collects its arrays."""

    __slots__ = ("_known", "_operands", "_scalars", "arrays")

    def __init__(self, operands: Operands) -> None:
        self._operands = operands
        self.arrays: list[Array] = []
        self._known: dict[int, tuple[_Form, object]] = {}
        self._scalars: dict[object, bytearray] = {}

    def convert(self, value: object, in_key: bool) -> _Form:
        registered = by_class.get(type(value))
        if registered is None:
            if type(value) is not np.ndarray and (form := self._atom(value)) is not None:
                return form
            if in_key:
                raise TypeError(
                    f"it is a key or a member of a set, which a {type(value).__name__} can be only "
                    "if its type is registered with aiocoll.register_type"
                )
        # Each is converted once, so that one which recurs is known as the same.
        if (known := self._known.get(id(value))) is None:
            form = self._compound(value) if registered is None else _instance(registered, value)
            known = self._known[id(value)] = form, value
        return known[0]

    def spell(self, path: list[tuple[Any, Any]]) -> str:
        """The way to a value, from each container around it and its key there, innermost first."""
        owners = {id(f[1]): value for f, value in self._known.values() if isinstance(f, tuple)}
        steps = []
        for container, key in reversed(path):
            registered = by_class.get(type(owners.get(id(container))))
            is_field = registered is not None and registered.has_fields
            steps.append(f".{key}" if is_field else f"[{_short.repr(key)}]")
        return "".join(steps if len(steps) <= 16 else [*steps[:8], "...", *steps[-4:]])

    def _atom(self, value: object) -> _Form | None:
        if isinstance(value, str):
            try:
                return None, str.encode(value).decode()
            except UnicodeEncodeError:  # Such as a file name that is not UTF-8.
                return bytearray(_SURROGATES) + str.encode(value, errors="surrogatepass")
        if isinstance(value, bytes):
            return None, bytes(memoryview(value))
        if isinstance(value, np.generic):
            if (start := self._scalars.get(value.dtype)) is None:
                name = identify(value.dtype)[0].encode()
                start = self._scalars[value.dtype] = bytearray(_NUMPY_SCALAR) + name + b"\0"
            return start + value.tobytes()
        if isinstance(value, int):
            bits = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            return bytearray(_BIG_INT) + bits
        if isinstance(value, float):
            return None, float(value)
        if isinstance(value, complex):
            return bytearray(_COMPLEX) + _PAIR.pack(value.real, value.imag)
        return None

    def _compound(self, value: object) -> _Form:
        if type(value) is not np.ndarray:
            if isinstance(value, bytearray):
                return bytearray(_BYTEARRAY) + value
            if isinstance(value, OrderedDict) and "_metadata" in vars(value):
                return _instance(STATE_DICT, value)
            if isinstance(value, Mapping):
                return None, dict(value.items())
        try:
            self.arrays.append(self._operands.adapt_freely(value, "it"))
        except NotAnArray:
            name = type(value).__name__
            if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
                raise TypeError(
                    f"it is a {name}, and code never travels. Send its name instead"
                ) from None
            arguments = name if default_functions(type(value)) else f"{name}, encode, decode"
            raise TypeError(
                f"its type, {name}, is not registered. Call aiocoll.register_type({arguments}) on "
                "every rank, or send plain values and arrays in its place"
            ) from None
        return bytearray(_ARRAY + b"%d" % (len(self.arrays) - 1))


def _instance(registered: ObjectType, value: object) -> _Form:
    try:
        return registered.name, registered.encode(value)
    except Exception as error:
        raise TypeError(
            f"encoding a {type(value).__name__} raised {type(error).__name__}: {error}"
        ) from error


class Parcel:
    """An encoded object that still lacks the arrays in ``descriptions``."""

    def __init__(self, encoded: memoryview) -> None:
        (end,) = _FOOTER.unpack(encoded[-_FOOTER.size :])
        self._tokens = encoded[:end]
        described = encoded[end : -_FOOTER.size]
        self.descriptions = _descriptions.decode(described) if described else []

    def open(
        self, operands: Operands, arrays: Sequence[Array], library: str | None
    ) -> Plan[object]:
        """Build the object. That may raise `ResultError`, so a plan makes all its calls first."""
        presented: Sequence[object] = ()
        if arrays:
            libraries = [library or description.library for description in self.descriptions]
            presented = yield from operands.deliver(arrays, libraries)
        if len(self._tokens) > _INLINE_BYTES:
            return (yield functools.partial(self.decode, presented))
        return self.decode(presented)

    def decode(self, arrays: Sequence[object] = ()) -> Any:
        """Build it on this thread, around arrays that are as the user is to have them."""
        rest, restore = self._tokens, functools.partial(_restore, arrays)
        stack: list[object] = []
        try:
            # In pieces, between which the event loop can have the GIL.
            while (used := _native.decode_some(rest, stack, restore, build)) < len(rest):
                rest = rest[used:]
            (value,) = stack
        except ResultError:
            raise
        except Exception as error:  # Such as a key whose type has no hash here.
            raise ResultError(f"the object that arrived cannot be built: {error}") from error
        return value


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
    dtype, _, bits = data.partition(b"\0")
    return np.frombuffer(bytearray(bits), numpy_dtype(dtype.decode()))[0]
