"""Reads a DLPack capsule of CUDA memory, which NumPy refuses to do.

The capsule is never marked as consumed, so dropping it is what lets go of the memory.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from ctypes import c_void_p as pointer
from typing import Any

from aiocoll._arrays.dtypes import storage_of
from aiocoll._cuda.device import Device
from aiocoll._cuda.driver import LEGACY_STREAM
from aiocoll._cuda.view import DeviceView

_READ_ONLY, _COPIED = 1, 2
_SIZED = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_ONE_BYTE = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


class _Tensor(ctypes.Structure):
    """DLPack's DLTensor."""

    _fields_ = (
        ("data", pointer),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLPack's DLManagedTensorVersioned."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", pointer),
        ("deleter", pointer),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since those on ctypes.pythonapi are shared with every other library.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read(given: Any, name: str, device: Device, stream: int) -> tuple[DeviceView, str]:
    """The memory and its dtype. The exporter makes ``stream`` wait for its work on it."""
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
        tensor, flags = _Tensor.from_address(_contents(capsule, b"dltensor")), _READ_ONLY
    elif _is_named(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            raise TypeError(f"{name} uses DLPack {managed.major}, not 1. Pass it through CuPy")
        tensor, flags = managed.tensor, managed.flags
    else:
        raise TypeError(f"{name} cannot be read through DLPack: it gave no unused capsule")

    dtype = _name_of(tensor, name)
    storage = storage_of(dtype)
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = None
    if tensor.strides:
        strides = tuple(tensor.strides[axis] * storage.itemsize for axis in range(tensor.ndim))
    address = (tensor.data or 0) + tensor.byte_offset
    view = DeviceView.at(address, shape, strides, storage, device, (capsule, given))
    if flags & (_READ_ONLY | _COPIED):
        view.flags.writeable = False
    return view, dtype


def _name_of(tensor: _Tensor, name: str) -> str:
    if tensor.lanes == 1 and tensor.code in _SIZED and tensor.bits % 8 == 0:
        return f"{_SIZED[tensor.code]}{tensor.bits}"
    if tensor.lanes == 1 and tensor.code in _ONE_BYTE and tensor.bits == 8:
        return _ONE_BYTE[tensor.code]
    raise TypeError(
        f"{name} has DLPack type {tensor.code}, of {tensor.lanes} x {tensor.bits} bits, which is "
        "not a number of whole bytes. View it as uint8"
    )
