"""What the stand-in arrays share, and arrays that speak only one exchange protocol."""

import ctypes
import math

import numpy as np

from . import runtime
from .machine import machine

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_CUDA = 2
_DLPACK_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}


class Storage:
    """Freed with its last reference, on the stream that it was made on, whoever still uses it."""

    block = None

    def __init__(self, nbytes, stream):
        self.stream, self.device, self.address, self.size = stream, stream.device, 0, nbytes
        self.also_used_on = set()
        if nbytes:
            with machine.lock:
                self.block = machine.allocate(nbytes, stream)
            self.address = self.block.address

    def __del__(self, free=machine.free):
        if self.block:
            free(self.block, self.stream, self.also_used_on)


class _Exported:
    def __init__(self, interface, owner):
        self.__array_interface__, self._owner = interface, owner


class Array:
    """``_values`` is a NumPy view of the hidden bytes. Only queued work may read or write it."""

    _streams: type[runtime.Stream]
    _out_of_memory: type[Exception]
    __array_priority__ = 100

    @classmethod
    def _wrap(cls, values, storage):
        self = object.__new__(cls)
        self._values, self._storage = values, storage
        return self

    @classmethod
    def _empty(cls, shape, dtype, device, order="C"):
        shape, dtype = tuple(np.atleast_1d(shape).astype(int).tolist()), np.dtype(dtype)
        if device is None:
            return cls._wrap(np.empty(shape, dtype, order), None)
        nbytes = math.prod(shape) * dtype.itemsize
        try:
            storage = Storage(nbytes, cls._streams._current(device)._stream)
        except MemoryError as error:
            raise cls._out_of_memory(str(error)) from None
        memory = machine.memory.view(storage.address, nbytes)
        return cls._wrap(np.ndarray(shape, dtype, memory, order=order), storage)

    @classmethod
    def _upload(cls, values, device):
        values = np.asarray(values)
        order = "F" if values.flags.fnc else "C"
        return cls._empty(values.shape, values.dtype.newbyteorder("="), device, order)._assign(
            values
        )

    @property
    def _device(self):
        return self._storage and self._storage.device

    @property
    def _address(self):
        if not self._storage:
            return self._values.ctypes.data
        return self._storage.address and machine.memory.address_of(self._values)

    @property
    def _stream(self):
        return self._streams._current(self._device)._stream

    def _view(self, values):
        return self._wrap(values, self._storage)

    def _compute(self, function, *operands):
        """Queue ``self[...] = function(*operands)`` on the current stream."""
        target, values, reads = self._values, [], []
        for each in operands:
            if isinstance(each, Array) and each._storage and self._storage:
                reads.append(each._values)
                values.append(each._values)
            else:
                each = each._read() if isinstance(each, Array) else each
                values.append(each.copy() if isinstance(each, np.ndarray) else each)

        def run():
            with np.errstate(all="ignore"):
                target[...] = function(*values)

        if self._storage:
            runtime.enqueue(self._stream, "a user's kernel", run, reads=reads, writes=[target])
        else:
            run()
        return self

    def _assign(self, other):
        return self._compute(lambda values: values, other)

    def _derive(self, function, *operands):
        blanks = [np.zeros_like(e._values) if isinstance(e, Array) else e for e in operands]
        with np.errstate(all="ignore"):
            form = np.asarray(function(*blanks))
        return self._empty(form.shape, form.dtype, self._device)._compute(function, *operands)

    def _copy(self, dtype=None):
        dtype = self._values.dtype if dtype is None else dtype
        return self._empty(self._values.shape, dtype, self._device)._assign(self)

    def _read(self):
        values, result = self._values, np.empty(self._values.shape, self._values.dtype)
        if not self._storage:
            return values.copy()
        runtime.wait(
            runtime.enqueue(
                self._stream, "a user's read", lambda: np.copyto(result, values), reads=[values]
            )
        )
        return result

    def _interface(self):
        values = self._values
        return {
            "shape": values.shape,
            "typestr": values.dtype.str,
            "strides": None if values.flags.c_contiguous else values.strides,
            "data": (self._address if values.size else 0, False),
        }

    def _export(self, stream, max_version):
        """NumPy makes the capsule, whose owner is this array, and it is then moved to the GPU."""
        if stream != -1:
            work = runtime.enqueue(self._stream, "a DLPack export")
            consumer = machine.stream_of(stream, self._device)
            runtime.enqueue(consumer, "a wait for an export", after=[work])
        interface = {**self._interface(), "data": (self._address or 256, False), "version": 3}
        if code := _DLPACK_CODES.get(self._values.dtype.name):
            interface["typestr"] = f"<u{self._values.itemsize}"
        capsule = np.asarray(_Exported(interface, self)).__dlpack__(max_version=max_version)
        if max_version and max_version[0] >= 1:
            tensor = _capsule_pointer(capsule, b"dltensor_versioned") + 32
        else:
            tensor = _capsule_pointer(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = _DLPACK_CUDA, self._device
        if code:
            ctypes.c_uint8.from_address(tensor + 20).value = code
        return capsule

    def __dlpack_device__(self):
        return (_DLPACK_CUDA, self._device) if self._storage else (1, 0)

    def __array__(self, *_, **__):
        if self._storage:
            raise TypeError("Implicit conversion to a NumPy array is not allowed")
        return self._values

    shape = property(lambda self: self._values.shape)
    ndim = property(lambda self: self._values.ndim)
    nbytes = property(lambda self: self._values.nbytes)
    itemsize = property(lambda self: self._values.itemsize)
    T = property(lambda self: self._view(self._values.T))

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return self._view(self._values[index if ... in index else (*index, ...)])

    def __setitem__(self, index, value):
        self[index]._assign(value)

    def reshape(self, *shape):
        try:
            return self._view(self._values.reshape(*shape, copy=False))
        except ValueError:
            return self._copy().reshape(*shape)

    def ravel(self):
        return (self if self._values.flags.c_contiguous else self._copy()).reshape(-1)

    def tolist(self):
        return self._read().tolist()

    def item(self):
        return self._read().item()

    __float__ = lambda self: float(self.item())  # noqa: E731
    __int__ = lambda self: int(self.item())  # noqa: E731
    __bool__ = lambda self: bool(self.item())  # noqa: E731
    __hash__ = object.__hash__

    def __repr__(self):
        return f"<{self._values.dtype}{list(self.shape)} on {self._device}>"


def _define_arithmetic():
    binary = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide}
    for name, f in {**binary, "matmul": np.matmul, "eq": np.equal}.items():
        setattr(Array, f"__{name}__", lambda a, b, f=f: a._derive(f, a, b))
    for name, f in binary.items():
        setattr(Array, f"__r{name}__", lambda a, b, f=f: a._derive(f, b, a))
        setattr(Array, f"__i{name}__", lambda a, b, f=f: a._compute(f, a, b))
    for f in (np.sum, np.all, np.any, np.min, np.max):
        setattr(Array, f.__name__, lambda a, axis=None, f=f: a._derive(f, a, axis))


_define_arithmetic()


class DLPackOnly:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class InterfaceOnly:
    """``changes`` replace entries of the interface."""

    def __init__(self, array, **changes):
        self.array, self._changes = array, changes

    @property
    def __cuda_array_interface__(self):
        return {**self.array.__cuda_array_interface__, **self._changes}
