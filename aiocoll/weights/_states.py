"""Reads a mapping of names to arrays, Shards and DTensors. It never imports an array library."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aiocoll.lowlevel import storage_of
from aiocoll.weights._boxes import Box, Ints
from aiocoll.weights._dtensors import blocks_of, maker_of
from aiocoll.weights._gpus import CupyCopier, GpuCopier, TorchCopier
from aiocoll.weights._layout import Block, Entry
from aiocoll.weights._shard import Shard

Value: TypeAlias = tuple[Any, Any, GpuCopier | None]
"""A value of a state, this rank's own array of it (a Shard or a DTensor holds one), and its GPU."""


def values_of(state: Mapping[str, Any], what: str) -> dict[str, Value]:
    """Note the values, and the current stream of each GPU among them. It is quick."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"{what} must map names to arrays, as model.state_dict() does, and is of type "
            f"{type(state).__name__}"
        )
    tensor, dtensor, cupy_array = _classes()
    gpus: dict[tuple[type[GpuCopier], int], GpuCopier] = {}
    values: dict[str, Value] = {}
    for name, given in state.items():
        array = given.array if isinstance(given, Shard) else given
        where: tuple[type[GpuCopier], int] | None = None
        if isinstance(given, dtensor):
            array = given._local_tensor
            if array.is_meta and given.device_mesh.device_type == "cuda":
                where = TorchCopier, sys.modules["torch"].cuda.current_device()
        if isinstance(array, tensor) and array.is_cuda:
            array, where = _awaited(array), (TorchCopier, array.get_device())
        elif isinstance(array, cupy_array):
            where = CupyCopier, array.device.id
        if where and where not in gpus:
            gpus[where] = where[0](where[1])
        values[name] = given, array, gpus[where] if where else None
    for gpu in gpus.values():
        gpu.mark()
    return values


def _classes() -> list[Any]:
    """Tensor, DTensor and CuPy's array. For one that is not loaded, what matches nothing."""
    names = ("torch", "Tensor"), ("torch.distributed.tensor", "DTensor"), ("cupy", "ndarray")
    return [getattr(sys.modules.get(module), name, ()) for module, name in names]


def _awaited(array: Any) -> Any:
    """The result of a collective, as redistribute() gives. On a GPU this only orders the stream."""
    return array.wait() if type(array).__name__ == "AsyncCollectiveTensor" else array


def describe(values: dict[str, Value], what: str, *, needs_data: bool) -> dict[str, Entry]:
    """Check and describe each value. Afterwards each has a plain array."""
    tensor, dtensor, _ = _classes()
    entries = {}
    first_names: dict[Hashable, str] = {}
    for name, (given, array, gpu) in values.items():
        try:
            if not isinstance(name, str):
                raise TypeError("a name must be a str")
            plain_name = name.encode().decode()  # A layout holds no subclass, and only UTF-8.
            if isinstance(array, tensor):
                array = _awaited(array)
                dtype, memory = _check_torch(array, needs_data)
            elif gpu:
                dtype, memory = _name_of(array.dtype), (array.data.ptr, array.strides)
            elif isinstance(array, np.ndarray | np.generic):
                array = np.asarray(array)
                dtype, memory = _name_of(array.dtype), (array.ctypes.data, array.strides)
            else:
                raise TypeError(
                    f"it is of type {type(array).__name__}, and not a NumPy array, a torch tensor, "
                    "a CuPy array, a DTensor or a Shard. Leave it out, or make it an array"
                )
            shape = tuple(array.shape)
            if is_dtensor := isinstance(given, dtensor):
                shape, blocks = tuple(given.shape), blocks_of(given, shape)
            elif isinstance(given, Shard):
                Shard(array, given.shape, given.offset)  # Its array may have been resized since.
                shape, blocks = given.shape, _single_block(shape, given.offset)
            else:
                blocks = _single_block(shape, (0,) * len(shape))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{name!r} in {what}: {error}") from None
        values[name] = given, array, gpu
        # Broadcast arrays, which may stand in for real ones in like, are not tied weights.
        key = name if 0 in memory[1] or not blocks else (memory, gpu, array.dtype, shape, blocks)
        tied_to = first_names.setdefault((key, isinstance(given, Shard), is_dtensor), plain_name)
        entries[name] = Entry(plain_name, dtype, shape, blocks, tied_to)
    return entries


def _check_torch(tensor: Any, needs_data: bool) -> tuple[str, tuple[Hashable, Ints]]:
    """Its dtype, and its address and strides."""
    if hasattr(tensor, "__tensor_flatten__") or hasattr(tensor, "local_shards"):
        raise TypeError(f"a {type(tensor).__name__} does not hold its own elements")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("it is a sparse, nested or quantized tensor")
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise TypeError(f"it is on {tensor.device}, and not on the host or a CUDA device")
    address: Hashable
    storage = tensor.untyped_storage()
    if not tensor.numel() or _has_memory(tensor, storage):
        address = tensor.data_ptr()
    elif needs_data:
        raise ValueError(
            "it has no data: it is a meta tensor or wraps others, or its storage has been freed"
        )
    else:
        address = storage._cdata, tensor.storage_offset()
    storage_of(dtype := str(tensor.dtype).removeprefix("torch."))
    return dtype, ((address, tensor.is_conj(), tensor.is_neg()), tensor.stride())


def _has_memory(tensor: Any, storage: Any) -> bool:
    """Whether all its elements exist. A wrapper subclass has a storage, but at address 0."""
    first, itemsize = tensor.storage_offset(), tensor.element_size()
    strides = tensor.stride()
    last = first + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    return bool(
        not tensor.is_meta
        and (last + 1) * itemsize <= storage.nbytes()
        and tensor.data_ptr() > first * itemsize
    )


@functools.lru_cache(maxsize=256)
def _name_of(dtype: np.dtype[Any]) -> str:
    if dtype.names or dtype.kind not in "biufcV" or dtype.type is np.void:
        raise TypeError(f"dtype {dtype} is not one of numbers")
    if not dtype.isnative:
        raise TypeError(f"dtype {dtype} does not have this machine's byte order")
    storage_of(dtype.name)
    return dtype.name


def wrapper_of(given: Any) -> Callable[[Any], Any] | None:
    """For a Shard or a DTensor, a function that makes another of its kind from a local array."""
    if isinstance(given, Shard):
        return functools.partial(Shard, shape=given.shape, offset=given.offset)
    return maker_of(given) if isinstance(given, _classes()[1]) else None


@functools.lru_cache(maxsize=1024)
def _single_block(shape: Ints, offset: Ints) -> tuple[Block, ...]:
    block = Block(Box.of(shape).moved(offset), tuple(-start for start in offset))
    return (block,) if math.prod(shape) else ()


class _Exported:
    """A host tensor's memory. Tensor.numpy() would forbid resizing its storage, as FSDP does."""

    def __init__(self, tensor: Any, dtype: np.dtype[Any]) -> None:
        self._storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": dtype.str,
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * dtype.itemsize for stride in tensor.stride()),
        }


def host_view(array: Any, dtype: str, box: Box) -> NDArray[Any]:
    """A box of a host array, as `storage_of` holds its dtype."""
    if isinstance(array, np.ndarray):
        return array[box.slices].view(storage_of(dtype))
    if array.is_conj() or array.is_neg():
        array, box = array[box.slices].resolve_conj().resolve_neg(), Box.of(box.shape)
    return np.asarray(_Exported(array, storage_of(dtype)))[box.slices]
