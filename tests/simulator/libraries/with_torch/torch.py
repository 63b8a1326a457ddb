"""A stand-in for a CUDA build of torch, on the simulator."""

import builtins
import sys
import threading
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import numpy as np
from simulator import arrays, runtime
from simulator.machine import machine
from simulator.memory import dtype_named

__version__ = "2.11.0+cu130"
version = SimpleNamespace(cuda="13.0", hip=None)
strided, contiguous_format = object(), object()


class dtype:
    _numpy = property(lambda self: dtype_named(self._name))
    itemsize = property(lambda self: self._numpy.itemsize)

    def __init__(self, name):
        self._name = name

    def __repr__(self):
        return f"torch.{self._name}"


_NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e5m2"
)
_DTYPES = {name: dtype(name) for name in _NAMES.split()}
globals().update(_DTYPES)


class device:
    def __init__(self, type, index=None):
        kind, _, number = (f"cuda:{type}" if isinstance(type, int) else str(type)).partition(":")
        self.type, self.index = kind, int(number) if number else index

    def __str__(self):
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __eq__(self, other):
        return isinstance(other, device) and str(self) == str(other)


def _ordinal(where, default="cuda"):
    where = device(default if where is None else where)
    if where.type == "cpu":
        return None
    _state.initialized = True
    return runtime.get_device() if where.index is None else where.index


_state = SimpleNamespace(initialized=False)
_grad = threading.local()


def is_grad_enabled():
    return getattr(_grad, "enabled", True)


@contextmanager
def no_grad():
    before, _grad.enabled = is_grad_enabled(), False
    try:
        yield
    finally:
        _grad.enabled = before


inference_mode = no_grad


def _increment_version(tensor):
    tensor._version = getattr(tensor, "_version", 0) + 1


autograd = SimpleNamespace(graph=SimpleNamespace(increment_version=_increment_version))


class OutOfMemoryError(RuntimeError):
    pass


class _OnDevice(runtime.OnDevice):
    """Unlike a stream's context, it starts no context on the device that it goes back to."""

    def __exit__(self, *_):
        if self._before.stack[-1] in machine.contexts:
            super().__exit__()
        else:
            self._before.stack.pop()
            machine.thread.contexts.pop()


class Stream(runtime.Stream):
    """The stream of any accelerator, which has neither ``cuda_stream`` nor ``__cuda_stream__``."""

    current = runtime.Current()
    native_handle = stream_id = property(lambda self: self._handle)
    device = property(lambda self: device(self._device))
    device_index = property(lambda self: self._device)
    query = runtime.Stream._idle

    def __init__(self, device=None, priority=0):
        self._open(_ordinal(device))

    def __enter__(self):
        self._on_device = runtime.OnDevice(self._device).__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        self._on_device.__exit__()

    def record_event(self, event=None):
        return (event or Event())._record(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class _CudaStream(Stream):
    cuda_stream = Stream.native_handle

    def __cuda_stream__(self):
        return 0, self._handle


class ExternalStream(_CudaStream):
    def __init__(self, stream_ptr, device=None):
        self._open(_ordinal(device), handle=stream_ptr)


class Event(runtime.Event):
    query = runtime.Event._done

    def record(self, stream=None):
        self._record(stream or cuda.current_stream())

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


def _current_stream(kind, device):
    current = Stream._current(_ordinal(device))
    return kind.__new__(kind)._open(current._device, handle=current._handle)


accelerator = SimpleNamespace(current_stream=lambda device=None: _current_stream(Stream, device))
cuda = sys.modules["torch.cuda"] = ModuleType("torch.cuda")
vars(cuda).update(
    Stream=_CudaStream,
    OutOfMemoryError=OutOfMemoryError,
    ExternalStream=ExternalStream,
    Event=Event,
    stream=lambda stream: stream,
    current_stream=lambda device=None: _current_stream(_CudaStream, device),
    default_stream=lambda device=None: ExternalStream(0, device),
    device=lambda device: _OnDevice(_ordinal(device)),
    set_device=lambda device: runtime.set_device(_ordinal(device)),
    current_device=lambda: _ordinal(None),
    device_count=lambda: machine.options.devices,
    is_available=lambda: machine.options.devices > 0,
    is_initialized=lambda: _state.initialized,
    synchronize=lambda device=None: runtime.synchronize_device(_ordinal(device)),
)


class Tensor(arrays.Array):
    _streams, _out_of_memory = Stream, OutOfMemoryError
    layout = strided
    is_meta = is_nested = is_quantized = is_sparse = requires_grad = _conj = False
    dtype = property(lambda self: _DTYPES[self._values.dtype.name])
    device = property(lambda self: device("cpu" if self.is_cpu else self._device))
    is_cpu = property(lambda self: self._storage is None)
    is_cuda = property(lambda self: self._storage is not None)

    @property
    def __cuda_array_interface__(self):
        """Version 2 names no stream, so trusting it races."""
        if self.is_cpu:
            raise AttributeError("Can't get __cuda_array_interface__ on non-CUDA tensor type")
        return {**self._interface(), "version": 2}

    def __dlpack__(self, *, stream=-1, max_version=None, dl_device=None, copy=None):
        if self.requires_grad or self._conj or stream in (0, 2):
            raise BufferError("Can't export this tensor, or not to this stream")
        return self._export(stream, max_version)

    def untyped_storage(self):
        values, storage = self._values, self._storage
        low, high = np.lib.array_utils.byte_bounds(values)
        address, size = (storage.address, storage.size) if storage else (low, high - low)
        return SimpleNamespace(data_ptr=lambda: address, nbytes=lambda: size, of=(values, storage))

    def record_stream(self, stream):
        if stream._stream is not self._storage.stream:
            self._storage.also_used_on.add(stream._stream)

    def data_ptr(self):
        return self._address if self._values.size else 0

    def storage_offset(self):
        return (self._address - self.untyped_storage().data_ptr()) // self.itemsize

    def stride(self):
        return tuple(each // self.itemsize for each in self._values.strides)

    def numel(self):
        return self._values.size

    def element_size(self):
        return self.itemsize

    def get_device(self):
        return -1 if self.is_cpu else self._device

    def is_contiguous(self):
        return self._values.flags.c_contiguous

    def is_conj(self):
        return self._conj

    def is_neg(self):
        return False

    def conj(self):
        view = self._view(self._values)
        view._conj = self._values.dtype.kind == "c" and not self._conj
        return view

    def resolve_conj(self):
        return self._derive(np.conjugate, self._view(self._values)) if self._conj else self

    def resolve_neg(self):
        return self

    def requires_grad_(self, requires_grad=True):
        self.requires_grad = requires_grad
        return self

    def detach(self):
        view = self._view(self._values)
        view._conj = self._conj
        return view

    def view(self, *form):
        if isinstance(form[0], dtype):
            return self._view(self._values.view(form[0]._numpy))
        return self._view(self._values.reshape(*form, copy=False))

    def as_strided(self, size, stride, storage_offset=None):
        offset = self.storage_offset() if storage_offset is None else storage_offset
        memory, unit = machine.memory.view(self._storage.address, self._storage.size), self.itemsize
        strides = [each * unit for each in stride]
        return self._view(np.ndarray(size, self._values.dtype, memory, offset * unit, strides))

    def expand(self, *size):
        strides = np.broadcast_to(self._values, size).strides
        return self._view(np.lib.stride_tricks.as_strided(self._values, size, strides))

    def t(self):
        return self.T

    def clone(self, memory_format=None):
        return self.resolve_conj()._copy()

    def contiguous(self):
        return self if self.is_contiguous() else self.clone()

    def copy_(self, source, non_blocking=False):
        return self._compute(np.conjugate if self._conj != source._conj else np.asarray, source)

    def fill_(self, value):
        return self._assign(value)

    def masked_fill_(self, mask, value):
        return self._compute(np.where, mask, value, self)

    def zero_(self):
        return self._assign(0)

    add_, mul_ = arrays.Array.__iadd__, arrays.Array.__imul__

    def to(self, target):
        if isinstance(target, dtype):
            return self if target is self.dtype else self._copy(target._numpy)
        if _ordinal(target) == self._device:
            return self
        return Tensor._upload(self.resolve_conj()._read(), _ordinal(target))

    def cpu(self):
        return self.to("cpu")

    def cuda(self, device=None):
        return self.to("cuda" if device is None else device)

    def numpy(self):
        return self.__array__()


def from_numpy(values):
    return Tensor._wrap(values, None)


def empty(*size, dtype=_DTYPES["float32"], device=None):
    size = size[0] if len(size) == 1 else size
    return Tensor._empty(size, dtype._numpy, _ordinal(device, "cpu"))


def empty_like(like, memory_format=None):
    return empty(like.shape, dtype=like.dtype, device=like.device)


def zeros(*size, requires_grad=False, **options):
    return empty(*size, **options).zero_().requires_grad_(requires_grad)


def ones(*size, requires_grad=False, **options):
    return empty(*size, **options).fill_(1).requires_grad_(requires_grad)


def tensor(data, dtype=None, device=None, requires_grad=False):
    values = np.asarray(data, dtype and dtype._numpy)
    if not (dtype or isinstance(data, np.ndarray)) and values.dtype.kind in "fc":
        values = values.astype("f4" if values.dtype.kind == "f" else "c8")
    return Tensor._upload(values, _ordinal(device, "cpu")).requires_grad_(requires_grad)


def full(size, fill_value, **options):
    return tensor(np.full(size, fill_value).tolist(), **options).reshape(size)


def arange(*bounds, **options):
    return tensor(np.arange(*bounds).tolist(), **options)


def as_tensor(data, device):
    """Of bytes that have the CUDA array interface."""
    interface = data.__cuda_array_interface__
    (address, _), (size,) = interface["data"], interface["shape"]
    storage = SimpleNamespace(address=address, size=size, device=_ordinal(device))
    return Tensor._wrap(machine.memory.view(address, size), storage)


def ne(a, b, out):
    return out._compute(np.not_equal, a, b)


def equal(a, b):
    return builtins.bool(np.array_equal(a._read(), b._read()))
