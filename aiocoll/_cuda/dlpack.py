"""Reads a DLPack capsule of CUDA memory, which NumPy refuses to do.

The capsule is never marked as consumed, so dropping it is what lets go of the memory.
"""

import ctypes
import struct
from typing import Any

from aiocoll._arrays.adapter import Array
from aiocoll._arrays.dtypes import storage_of
from aiocoll._arrays.libraries import FOREIGN
from aiocoll._cuda.device import Device
from aiocoll._cuda.driver import LEGACY_STREAM
from aiocoll._cuda.view import DeviceView, layout_at

# DLTensor, and what precedes it in a DLManagedTensorVersioned, in the notation of `struct`.
_TENSOR, _HEADER = "PiiiBBHPPQ", "IIPPQ"
_READ_ONLY, _COPIED = 1, 2
_SIZED = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_FLOAT8 = "e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"
_ONE_BYTE = {6: "bool"} | {code: f"float8_{name}" for code, name in enumerate(_FLOAT8, 7)}

# Prototypes of our own, since those on ctypes.pythonapi are shared with every other library.
_NAMED = ctypes.py_object, ctypes.c_char_p
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, *_NAMED)(("PyCapsule_IsValid", ctypes.pythonapi))
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_NAMED)(("PyCapsule_GetPointer", ctypes.pythonapi))


def read(given: Any, name: str, device: Device, stream: int) -> Array:
    """The exporter makes ``stream`` wait for its work on it."""
    stream = stream or LEGACY_STREAM  # The protocol forbids 0.
    try:
        try:
            capsule = given.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:
            capsule = given.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read through DLPack: {error}") from error
    if _is_named(capsule, b"dltensor"):
        # As on the host: without flags, nothing says that it may be written.
        tensor, flags = _contents(capsule, b"dltensor"), _READ_ONLY
    elif _is_named(capsule, b"dltensor_versioned"):
        header = _contents(capsule, b"dltensor_versioned")
        major, *_, flags = _unpack(_HEADER, header)
        if major != 1:
            raise TypeError(f"{name} uses DLPack {major}, not 1. Pass it through CuPy")
        tensor = header + struct.calcsize(_HEADER)
    else:
        raise TypeError(f"{name} cannot be read through DLPack: it gave no unused capsule")

    data, _, _, ndim, code, bits, lanes, shape_at, strides_at, offset = _unpack(_TENSOR, tensor)
    if lanes == 1 and code in _SIZED and bits % 8 == 0:
        dtype = f"{_SIZED[code]}{bits}"
    elif lanes == 1 and code in _ONE_BYTE and bits == 8:
        dtype = _ONE_BYTE[code]
    else:
        raise TypeError(
            f"{name} has DLPack type {code}, of {lanes} x {bits} bits, which is not a number of "
            "whole bytes. View it as uint8"
        )
    storage, strides = storage_of(dtype), None
    if strides_at:
        strides = tuple(step * storage.itemsize for step in _unpack(f"{ndim}q", strides_at))
    layout = layout_at(data + offset, _unpack(f"{ndim}q", shape_at), strides, storage)
    if flags & (_READ_ONLY | _COPIED):
        layout.flags.writeable = False
    return Array(DeviceView(layout, device, (capsule, given)), dtype, FOREIGN)


def _unpack(form: str, address: int) -> tuple[Any, ...]:
    return struct.unpack(form, ctypes.string_at(address, struct.calcsize(form)))
