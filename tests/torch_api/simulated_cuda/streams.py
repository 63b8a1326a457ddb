"""What device.cpp calls, and the compiled parts of ``torch.cuda``."""

import atexit
import ctypes
import traceback

import torch
from simulator import arrays, runtime
from simulator.machine import machine

_events = [None]
_storages = {}
allocations = 0
# A free counts as a write. With a dict here only the block's next use does, as in torch's cache.
# FSDP2 relies on that: it frees gradients that another stream still reads, and orders that use.
cached = None


class _Calls:
    device = runtime.get_device
    set_device = runtime.set_device

    def restore_device(index):
        """As in torch, this starts no context."""
        if index in machine.contexts:
            runtime.set_device(index)

    def has_context(index):
        return index in machine.contexts

    def new_stream(index):
        with machine.lock:
            return machine.new_stream(index, False, "a stream of torch's").handle

    def synchronize_stream(handle, index):
        runtime.wait(runtime.enqueue(machine.stream_of(handle, index), "a synchronize"))

    def record(handle, index):
        with machine.lock:
            _events.append(runtime.enqueue(machine.stream_of(handle, index), "torch's event"))
            return len(_events) - 1

    def block(handle, index, event):
        runtime.enqueue(machine.stream_of(handle, index), "torch's wait", after=[_events[event]])

    def query_event(event):
        with machine.lock:
            return machine.observe(_events[event])

    def synchronize_event(event):
        runtime.wait(_events[event])

    def allocate(handle, index, nbytes):
        global allocations
        allocations += 1
        stream = machine.stream_of(handle, index)
        if cached:
            cached.pop((stream, nbytes), None)
        storage = arrays.Storage(nbytes, stream)
        _storages[storage.address] = storage
        return storage.address

    def free(address):
        if (storage := _storages.pop(address, None)) and cached is not None:
            cached.setdefault((storage.stream, storage.size), []).append(storage)

    def record_stream(handle, index, address):
        stream = machine.stream_of(handle, index)
        if address and stream is not _storages[address].stream:
            _storages[address].also_used_on.add(stream)


record_stream = _Calls.record_stream


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_int64] * 3)
def _answer(name, *arguments):
    function = getattr(_Calls, name.decode())
    try:
        return function(*arguments[: function.__code__.co_argcount]) or 0
    except Exception:
        machine.violate(f"{name} crashed: {traceback.format_exc()}")
        return 0


class Stream(torch.Stream):
    cuda_stream = _handle = property(lambda self: self.stream_id)

    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index))


def _exchange(change):
    def exchange(index):
        before = runtime.get_device()
        if index >= 0:
            change(index)
        return before if index >= 0 else -1

    return exchange


def install(native):
    native.connect_python(_answer)
    atexit.register(native.connect_python, None)
    native.current_streams.restype = ctypes.POINTER(ctypes.c_int64)

    def set_stream(stream_id, device_index, device_type):
        if device_index != runtime.get_device():
            runtime.set_device(device_index)
        native.current_streams()[device_index] = stream_id

    def external(handle, device):
        return Stream(stream_id=handle, device_index=device, device_type=1)

    # DDP's timer for CUDA is only in a CUDA build.
    torch.distributed.Logger.set_runtime_stats_and_log = lambda logger: None
    vars(torch._C).update(
        _cuda_getDevice=runtime.get_device,
        _cuda_setDevice=runtime.set_device,
        _cuda_hasPrimaryContext=_Calls.has_context,
        _cuda_getCurrentStream=lambda index: (native.current_streams()[index], index, 1),
        _cuda_getDefaultStream=lambda index: (0, index, 1),
        _cuda_setStream=set_stream,
    )
    vars(torch.cuda).update(
        Stream=Stream,
        ExternalStream=external,
        Event=torch.Event,
        _initialized=True,
        default_generators=(torch.Generator(), torch.Generator()),
        _exchange_device=_exchange(runtime.set_device),
        _maybe_exchange_device=_exchange(_Calls.restore_device),
        is_available=lambda: True,
        device_count=lambda: 2,
        get_device_capability=lambda device=None: (9, 0),
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: runtime.synchronize_device(runtime.get_device()),
    )
