"""One array, from any library, in any layout.

Of a tensor it uses ``is_cpu``, ``is_cuda``, ``device``, ``layout``, ``is_nested``,
``is_quantized``, ``dtype``, ``shape``, ``nbytes``, ``requires_grad``, ``numel``, ``stride``,
``is_contiguous``, ``data_ptr``, ``untyped_storage``, ``is_conj`` and ``is_neg``.
"""

import functools
import math
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from msgspec import Struct, structs

from aiocoll._arrays.dtypes import identify, numpy_dtype, storage_of
from aiocoll._arrays.jax_arrays import is_jax, require_readable
from aiocoll._arrays.libraries import FOREIGN, ON_CUDA
from aiocoll.backend import Buffer

_NUMPY = (np.ndarray, np.generic)
# "on cuda" comes first, so that what a receive into a host array asks for is no prefix of it.
_DESCRIPTION = re.compile(r"(?:on cuda )?(.+)\[([\d,]*)\] from ([\w.]+)")
_DLPACK_CUDA = (2, 13)  # plain and managed
_DLPACK_HOST = (1, 3, 11)  # plain, and pinned by CUDA or ROCm


class NotAnArray(TypeError):
    """The value is no array at all, as opposed to one that cannot be used."""


NotAnArray.__name__ = TypeError.__name__  # As the other ranks are told.


@functools.lru_cache(maxsize=1024)
def _spell(dtype: str, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


class Description(Struct, frozen=True, array_like=True, gc=False):
    """What another rank needs to make an array like this one."""

    dtype: str
    shape: tuple[int, ...]
    library: str

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def parse(text: str) -> "Description":
        """The reverse of `spell`."""
        if (match := _DESCRIPTION.fullmatch(text)) is None:
            raise ValueError(f"another rank sent {text!r}, which describes no array")
        dtype, lengths, library = match.groups()
        return Description(dtype, tuple(map(int, lengths.split(","))) if lengths else (), library)

    def spell(self) -> str:
        """As it travels, such as ``float32[2,3] from numpy``. Native code reads it too."""
        place = "on cuda " if self.on_cuda else ""
        return f"{place}{_spell(self.dtype, self.shape)} from {self.library}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * storage_of(self.dtype).itemsize

    @property
    def on_cuda(self) -> bool:
        return self.library in ON_CUDA

    def __str__(self) -> str:
        return _spell(self.dtype, self.shape) + (" on cuda" if self.on_cuda else "")


class Array(Struct, eq=False, gc=False):
    """A user's array. ``data`` shares its memory and keeps it alive."""

    data: Any
    """A NumPy array, or for CUDA memory a `DeviceView`."""
    dtype: str
    library: str = "numpy"
    # torch conjugates and negates lazily; these turn what is stored into what is meant, and back.
    flips: tuple[np.ufunc, ...] = ()
    tracked: bool = False
    native: Any = None
    """For CUDA memory of torch or CuPy, that library's array."""
    tensor: Any = None
    """The user's torch tensor, whose version a write must increment."""
    written: bool = False

    @property
    def on_cuda(self) -> bool:
        return not isinstance(self.data, np.ndarray)

    @property
    def layout(self) -> npt.NDArray[Any]:
        """For arithmetic on addresses. Its elements must not be read."""
        data = self.data
        return data if isinstance(data, np.ndarray) else data.layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape  # type: ignore[no-any-return]

    @property
    def plain(self) -> bool:
        """Whether a backend can use the memory as it is."""
        flags = self.data.flags
        return flags.c_contiguous and flags.aligned and self.data.dtype.isnative and not self.flips

    def rows(self, begin: int, end: int) -> "Array":
        native = None if self.native is None else self.native[begin:end]
        return structs.replace(self, data=self.data[begin:end], native=native)

    def describe(self) -> Description:
        return Description(self.dtype, self.data.shape, self.library)

    def __str__(self) -> str:
        return _spell(self.dtype, self.data.shape)

    def buffer(self) -> Buffer:
        flat = self.data.ravel()
        if flat.dtype.kind == "V":  # Backends know only numbers.
            return Buffer(flat.view(np.uint8), "uint8")
        return Buffer(flat, self.dtype)

    def blank(self) -> "Array":
        """A plain array of the same shape and dtype, with nothing in it yet."""
        return Array(np.empty(self.data.shape, storage_of(self.dtype)), self.dtype)

    def assign(self, other: "Array") -> None:
        np.copyto(self.data, other.data, casting="equiv")
        for flip in self.flips + other.flips:
            flip(self.data, out=self.data)

    def prepare_write(self, name: str) -> None:
        """Refuse an array that cannot be written, and tell autograd of one that will be."""
        if self.tracked:
            raise ValueError(
                f"{name} is tracked by autograd, which would not see it change. Use the "
                "differentiable collectives in aiocoll.torch, or call this under torch.no_grad()"
            )
        flags = self.data.flags
        if not flags.c_contiguous and _overlaps_itself(self.layout):
            raise ValueError(f"{name} cannot be written: its elements share memory. Pass a copy")
        if not flags.writeable:
            raise ValueError(f"{name} is read-only, and the result goes there. Pass a copy")
        self.written = True
        if self.tensor is not None:
            sys.modules["torch"].autograd.graph.increment_version(self.tensor)


def adapt(given: object, name: str, library: str) -> Array:
    """View a host array of that `library_of`. ``name`` is the argument's, for errors."""
    if type(given) is np.ndarray:
        return _from_numpy(given, name)
    if library == "torch":
        return from_torch(given, name)
    if isinstance(given, np.ndarray):
        if hasattr(given, "mask"):
            raise TypeError(f"{name} is a masked array, whose mask would be lost. Pass its .data")
        return _from_numpy(np.asarray(given), name)
    if isinstance(given, np.generic):
        scalar = np.asarray(given)
        scalar.flags.writeable = False
        return _from_numpy(scalar, name)
    try:
        return _from_numpy(np.asarray(memoryview(given)), name)  # type: ignore[arg-type]
    except (BufferError, TypeError):
        if is_jax(given):  # Such as one of bfloat16, or on several devices.
            require_readable(given, name)
            return _from_numpy(np.asarray(given), name)
        if not hasattr(given, "__dlpack__"):
            raise NotAnArray(
                f"{name} must be an array (NumPy, torch, CuPy, buffer protocol, DLPack or CUDA "
                f"array interface), not {type(given).__name__}. Other values travel by "
                "send_object, broadcast_object and allgather_object"
            ) from None
    return _from_dlpack(given, name)


def library_of(given: Any) -> str:
    """The library that new arrays come from when this one is the input."""
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(given, tensor):
        return "torch.cuda" if given.is_cuda else "torch"
    if isinstance(given, _NUMPY):
        return "numpy"
    if isinstance(given, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return "cupy"
    foreign = dlpack_gpu(given) is not None or hasattr(given, "__cuda_array_interface__")
    return FOREIGN if foreign else "numpy"


def dlpack_gpu(given: Any) -> int | None:
    """The ordinal of the GPU on which DLPack says that it is."""
    if not (hasattr(given, "__dlpack__") and hasattr(given, "__dlpack_device__")):
        return None
    try:
        kind, ordinal = given.__dlpack_device__()
    except BufferError:  # It is on several devices.
        return None
    return int(ordinal) if kind in _DLPACK_CUDA else None


def new_array(dtype: str, shape: tuple[int, ...]) -> Array:
    return Array(np.empty(shape, storage_of(dtype)), dtype)


def present(array: Array, library: str) -> Any:
    """Hand a new array to the user, in ``library`` if that is loaded and has the dtype."""
    if library == "torch" and (torch := sys.modules.get("torch")):
        try:
            return torch.from_numpy(array.data).view(getattr(torch, array.dtype))
        except (AttributeError, TypeError):
            pass
    dtype = numpy_dtype(array.dtype)
    return array.data if dtype is array.data.dtype else array.data.view(dtype)


def _from_numpy(data: npt.NDArray[Any], name: str) -> Array:
    try:
        dtype, carrier = identify(data.dtype)
    except TypeError as error:
        raise TypeError(f"{name} is an array whose {error}") from None
    return Array(data if carrier is None else data.view(carrier), dtype)


def _from_dlpack(given: Any, name: str) -> Array:
    if hasattr(given, "__dlpack_device__") and given.__dlpack_device__()[0] not in _DLPACK_HOST:
        raise _out_of_reach(name, "an accelerator")
    try:
        return _from_numpy(np.from_dlpack(given), name)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read through DLPack: {error}") from error


class _TensorMemory:
    # Tensor.numpy() lacks bfloat16, and forbids resizing the storage ever after, which FSDP does.
    __slots__ = ("__array_interface__", "backed", "storage")

    def __init__(self, tensor: Any, dtype: np.dtype[Any]) -> None:
        # The storage, because assigning to tensor.data would let go of this memory.
        self.storage = tensor.untyped_storage()
        shape, strides, reach = tuple(tensor.shape), None, tensor.nbytes
        if not tensor.is_contiguous():
            strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
            reach = dtype.itemsize + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
        # A storage can be shrunk under its tensors.
        begin, address = self.storage.data_ptr(), tensor.data_ptr()
        self.backed = begin and address + reach <= begin + self.storage.nbytes()
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": dtype.str,
        }


def from_torch(tensor: Any, name: str, layout_at: Callable[..., Any] | None = None) -> Array:
    """For a CUDA tensor, ``layout_at`` makes ``data``, which does not keep the memory alive."""
    torch = sys.modules["torch"]
    if not (tensor.is_cpu or tensor.is_cuda):
        raise _out_of_reach(name, str(tensor.device))
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} is a sparse, nested or quantized tensor. Pass a dense one")
    dtype, storage = _torch_dtype(tensor.dtype)
    if not tensor.numel():
        data = np.empty(tuple(tensor.shape), storage)
    else:
        try:
            memory = _TensorMemory(tensor, storage)
            usable = memory.backed
        except RuntimeError:
            usable = False
        if not usable:
            raise TypeError(f"{name} is a {type(tensor).__name__} that lacks memory of its own")
        if layout_at is None:
            data = np.asarray(memory)
        else:
            fields = memory.__array_interface__
            data = layout_at(fields["data"][0], fields["shape"], fields["strides"], storage)
    flips = (np.conjugate,) * tensor.is_conj() + (np.negative,) * tensor.is_neg()
    if flips and storage.kind == "u":
        raise TypeError(f"{name} needs resolve_conj() and resolve_neg() first")
    tracked = tensor.requires_grad and torch.is_grad_enabled()
    return Array(data, dtype, "torch", flips, tracked, tensor=tensor)


@functools.cache
def _torch_dtype(dtype: object) -> tuple[str, np.dtype[Any]]:
    name = str(dtype).removeprefix("torch.")
    return name, storage_of(name)


def _out_of_reach(name: str, place: str) -> TypeError:
    return TypeError(f"{name} is on {place}, not the host or a CUDA GPU. Copy it to the CPU")


def _overlaps_itself(data: npt.NDArray[Any]) -> bool:
    axes = sorted((abs(step), n) for step, n in zip(data.strides, data.shape, strict=True) if n > 1)
    reach = data.itemsize
    for step, length in axes:
        if step < reach:
            return True
        reach += step * (length - 1)
    return False
