"""Each CUDA kernel is torch's CPU kernel, queued on the simulator's current stream."""

import ctypes

import numpy as np
import torch
from simulator import runtime
from simulator.machine import machine
from torch.utils._pytree import tree_leaves, tree_map_only

from . import streams

_aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_libraries = []
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def _memory(tensor):
    storage = tensor.untyped_storage()
    return machine.memory.view(storage.data_ptr(), storage.nbytes())


def _accessed(tensors):
    """Their bytes, as the simulator tracks them."""
    return [
        np.ndarray(
            t.shape,
            f"V{t.itemsize}",
            _memory(t),
            t.storage_offset() * t.itemsize,
            [step * t.itemsize for step in t.stride()],
        )
        for t in tensors
        if isinstance(t, torch.Tensor) and t.is_cuda and t.numel()
    ]


def _on_host(tensor):
    """For a kernel. It keeps no allocation alive."""
    if not tensor.is_cuda:
        return tensor.clone()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = _memory(tensor)
    whole = torch.from_numpy(memory[: len(memory) - len(memory) % tensor.itemsize])
    return whole.view(tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def _queue(label, run, read, written):
    index = next(t for t in (*written, *read) if isinstance(t, torch.Tensor) and t.is_cuda).device
    stream = machine.stream_of(torch.cuda.current_stream(index).stream_id, index.index)

    def kernel():
        with torch.inference_mode():
            run()

    return runtime.enqueue(stream, label, kernel, reads=_accessed(read), writes=_accessed(written))


def _copy(target, source, non_blocking=False):
    to, values = _on_host(target) if target.is_cuda else target.data, _on_host(source)
    work = _queue("a copy", lambda: to.copy_(values), [source], [target])
    if not target.is_cuda:
        runtime.wait(work)
    return target


def _any_kernel(op, *arguments, **named):
    if op.is_view:
        return op.redispatch(_CPU, *arguments, **named)
    given = dict(zip((each.name for each in op._schema.arguments), arguments, strict=False)) | named
    written = [given[each.name] for each in op._schema.arguments if each.is_write]
    there, named_there = tree_map_only(torch.Tensor, _on_host, (arguments, named))
    read = tree_leaves(given)
    if written:
        _queue(str(op), lambda: op(*there, **named_there), read, tree_leaves(written))
        return (written[0] if len(written) == 1 else tuple(written)) if op._schema.returns else None
    device = next(each.device for each in read if isinstance(each, torch.Tensor) and each.is_cuda)
    forms, named_forms = tree_map_only(torch.Tensor, torch.ones_like, (there, named_there))
    result = tree_map_only(
        torch.Tensor, lambda t: torch.empty_like(t, device=device), op(*forms, **named_forms)
    )
    targets = list(map(_on_host, tree_leaves(result)))

    def run():
        for target, values in zip(targets, tree_leaves(op(*there, **named_there)), strict=True):
            target.copy_(values)

    _queue(str(op), run, read, tree_leaves(result))
    return result


def install(native):
    native.new_tensor.restype = ctypes.c_void_p

    def allocating(op):
        def allocate(*arguments, device, pin_memory=None, **named):
            like = op(*arguments, device="cpu", **named)
            index = torch.cuda._get_device_index(device, optional=True)
            address = native.new_tensor(ctypes.c_void_p(like._cdata), index)
            tensor = torch._C._wrap_tensor_impl(_capsule(address, None, None))
            native.drop_tensor(ctypes.c_void_p(address))
            return tensor

        return allocate

    def record_stream(tensor, stream):
        address = tensor.untyped_storage().data_ptr()
        streams.record_stream(stream.stream_id, stream.device_index, address)

    def resize(storage, nbytes, on_host=torch.UntypedStorage.resize_):
        if storage.device.type != "cuda":
            return on_host(storage, nbytes)
        native.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_int64(nbytes))
        return storage

    aten, every = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((aten, every))
    aten.impl("empty.memory_format", allocating(_aten.empty.memory_format), "CUDA")
    aten.impl("empty_strided", allocating(_aten.empty_strided.default), "CUDA")
    aten.impl("copy_", _copy, "CUDA")
    aten.impl("_local_scalar_dense", lambda tensor: tensor.cpu().item(), "CUDA")
    aten.impl("record_stream", record_stream, "CUDA")
    every.fallback(_any_kernel, "CUDA")
    torch.UntypedStorage.resize_ = resize
