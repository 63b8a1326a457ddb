"""A stand-in for CuPy, on the simulator."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np
from simulator import arrays, runtime
from simulator.machine import machine

__version__ = "14.2.0"


def __getattr__(name):
    """The dtypes are NumPy's."""
    if name in np.sctypeDict or name in ("dtype", "nan", "inf"):
        return getattr(np, name)
    raise AttributeError(f"the stand-in for cupy has no {name}")


class Device(runtime.OnDevice):
    def __init__(self, device=None):
        super().__init__(runtime.get_device() if device is None else int(device))

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def use(self):
        runtime.set_device(self.id)
        return self

    def synchronize(self):
        runtime.synchronize_device(self.id)


class Stream(runtime.Stream):
    current = runtime.Current()
    ptr = property(lambda self: self._handle)
    device_id = property(lambda self: self._device if self._handle > 2 else -1)
    done = property(runtime.Stream._idle)

    def __init__(self, null=False, non_blocking=False, ptds=False):
        if null or ptds:
            self._open(None, handle=2 * ptds)
        else:
            self._open(runtime.get_device(), blocking=not non_blocking)

    def __cuda_stream__(self):
        return 0, self._handle

    @staticmethod
    def from_external(stream):
        return ExternalStream(stream.__cuda_stream__()[1])

    def use(self):
        self.current.streams[self._ordinal] = self
        return self

    def record(self, event=None):
        return (event or Event())._record(self)


class ExternalStream(Stream):
    def __init__(self, ptr, device_id=-1):
        self._open(machine.streams[ptr].device if ptr > 2 else None, handle=ptr)


class Event(runtime.Event):
    done = property(runtime.Event._done)

    def record(self, stream=None):
        self._record(stream or get_current_stream())


def get_current_stream(device_id=-1):
    return Stream._current(runtime.get_device() if device_id == -1 else device_id)


class OutOfMemoryError(MemoryError):
    pass


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.address, self.size, self.owner = ptr, size, owner
        self.device = machine.memory.find(ptr).device if device_id < 0 else device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.address + offset, mem.device

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.address + offset)


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)
cuda = sys.modules["cupy.cuda"] = ModuleType("cupy.cuda")
vars(cuda).update(
    {each.__name__: each for each in (Device, Stream, ExternalStream, Event, get_current_stream)},
    UnownedMemory=UnownedMemory,
    MemoryPointer=MemoryPointer,
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    is_available=lambda: machine.options.devices > 0,
    runtime=SimpleNamespace(
        getDeviceCount=lambda: machine.options.devices,
        getDevice=runtime.get_device,
        setDevice=runtime.set_device,
        deviceSynchronize=lambda: Device().synchronize(),
    ),
)


class ndarray(arrays.Array):
    _streams, _out_of_memory = Stream, OutOfMemoryError
    dtype = property(lambda self: self._values.dtype)
    size = property(lambda self: self._values.size)
    strides = property(lambda self: self._values.strides)
    flags = property(lambda self: self._values.flags)
    device = property(lambda self: Device(self._device))
    data = property(
        lambda self: MemoryPointer(self._storage, self._address - self._storage.address)
    )

    def __new__(cls, shape, dtype=float, memptr=None, strides=None, order="C"):
        if memptr is None:
            return empty(shape, dtype, order)
        memory = machine.memory.view(memptr.mem.address, memptr.mem.size)
        offset = memptr.ptr - memptr.mem.address
        return cls._wrap(np.ndarray(shape, dtype, memory, offset, strides, order), memptr.mem)

    @property
    def __cuda_array_interface__(self):
        stream = get_current_stream(self._device).ptr or 1
        return {**self._interface(), "descr": self.dtype.descr, "stream": stream, "version": 3}

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return self._export(stream, max_version)

    def get(self):
        return self._read()

    def set(self, values):
        self._assign(values)

    fill = set

    def copy(self, order="C"):
        return empty(self.shape, self.dtype, order)._assign(self)

    def astype(self, dtype):
        return self._copy(dtype)

    def view(self, dtype=None):
        return self._view(self._values.view(self.dtype if dtype is None else dtype))

    def transpose(self, *axes):
        return self._view(self._values.transpose(*axes))


def empty(shape, dtype=float, order="C"):
    if np.dtype(dtype).kind in "OSU":
        raise ValueError(f"Unsupported dtype {dtype}")
    return ndarray._empty(shape, dtype, runtime.get_device(), order)


def empty_like(a):
    return empty(a.shape, a.dtype)


def zeros_like(a):
    return empty_like(a)._assign(0)


def array(a, dtype=None):
    if isinstance(a, arrays.Array):
        return empty(a.shape, dtype or a._values.dtype)._assign(a)
    return ndarray._upload(np.asarray(a, dtype), runtime.get_device())


def asarray(a, dtype=None):
    if isinstance(a, arrays.Array) and dtype in (None, a._values.dtype):
        return a if isinstance(a, ndarray) else ndarray._wrap(a._values, a._storage)
    return array(a, dtype)


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else a.copy()


def copyto(dst, src, where=None):
    if where is None:
        dst._assign(src)
    else:
        dst._compute(np.where, where, src, dst)


def isnan(a, out):
    return out._compute(np.isnan, a)


def broadcast_to(a, shape):
    values = np.broadcast_to(a._values, shape)
    return a._view(np.lib.stride_tricks.as_strided(a._values, values.shape, values.strides))


def _uploading(make):
    return lambda *arguments, **options: array(make(*arguments, **options))


zeros, ones, full, arange = map(_uploading, (np.zeros, np.ones, np.full, np.arange))
