"""The calls of libcuda.so.1, with the types and codes of cuda.h."""

import ctypes
import os
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

from .library import Library, RefusalError, store, text_address
from .machine import machine

LIBRARY = Library("libcuda.so.1", 999)
export = LIBRARY.export

_CONTEXT = 0x7C00_0000_0000
_ERRORS = {
    1: "invalid argument",
    2: "out of memory",
    3: "initialization error",
    100: "no CUDA-capable device is detected",
    101: "invalid device ordinal",
    201: "invalid device context",
    400: "invalid resource handle",
    600: "device not ready",
    700: "an illegal memory access was encountered",
}


class _Event:
    def __init__(self, device, flags):
        self.device, self.sleeps, self.work = device, flags & 1, None


def uuid_of(ordinal):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    name = visible[ordinal] if ordinal < len(visible) and visible[ordinal] else str(ordinal)
    return f"gpu\0{name}".encode().ljust(16, b"\0")[:16]


def _healthy():
    if os.getpid() != machine.pid:
        raise RefusalError(3)
    if machine.sticky:
        raise RefusalError(machine.sticky)


def current_device():
    _healthy()
    if not machine.thread.contexts:
        raise RefusalError(201, "this thread has no current context")
    return machine.thread.contexts[-1]


def find_stream(handle):
    device = current_device() if (handle or 0) <= 2 else None
    _healthy()
    try:
        return machine.stream_of(handle, device)
    except KeyError:
        raise RefusalError(400, "the stream does not exist") from None


def _event(handle):
    _healthy()
    if handle not in machine.events:
        raise RefusalError(400, "the event does not exist")
    return machine.events[handle]


def _spare_captures(name):
    if not machine.thread.capture_mode and any(s.capturing for s in list(machine.streams.values())):
        machine.violate(f"{name} broke a graph capture, as its thread is in global capture mode")


@export(c_uint)
def cuInit(flags):
    _healthy()
    return 0 if machine.options.devices else 100


@export(c_int, c_void_p)
def cuGetErrorString(code, out):
    store(out, c_void_p, text_address(_ERRORS[code]) if code in _ERRORS else None)
    return code not in _ERRORS


@export(c_void_p)
def cuDeviceGetCount(out):
    store(out, c_int, machine.options.devices)


@export(c_void_p, c_int)
def cuDeviceGet(out, ordinal):
    store(out, c_int, ordinal)
    return 0 if 0 <= ordinal < machine.options.devices else 101


@export(c_void_p, c_int)
def cuDeviceGetUuid_v2(out, device):
    ctypes.memmove(out, uuid_of(device), 16)


@export(c_void_p, c_int)
def cuDevicePrimaryCtxRetain(out, device):
    machine.contexts.add(device)
    store(out, c_void_p, _CONTEXT + device)


def _device_of(context):
    if (context or 0) - _CONTEXT not in machine.contexts:
        raise RefusalError(201, "the context does not exist")
    return context - _CONTEXT


@export(c_void_p)
def cuCtxGetCurrent(out):
    contexts = machine.thread.contexts
    store(out, c_void_p, _CONTEXT + contexts[-1] if contexts else None)


@export(c_void_p)
def cuCtxSetCurrent(context):
    """It replaces the top of the thread's stack, and a null context pops it."""
    machine.thread.contexts[-1:] = [_device_of(context)] if context else []


@export(c_void_p)
def cuCtxPushCurrent_v2(context):
    machine.thread.contexts.append(_device_of(context))


@export(c_void_p)
def cuCtxPopCurrent_v2(out):
    if not machine.thread.contexts:
        raise RefusalError(201, "this thread has no current context")
    store(out, c_void_p, _CONTEXT + machine.thread.contexts.pop())


@export(c_void_p)
def cuThreadExchangeStreamCaptureMode(mode):
    cell = c_int.from_address(mode)
    cell.value, machine.thread.capture_mode = machine.thread.capture_mode, cell.value


@export(c_void_p, c_int, c_uint64)
def cuPointerGetAttribute(out, attribute, address):
    block = machine.memory.find(address)
    if block is None:
        return 1
    store(out, c_int, {2: 2, 9: block.device}[attribute])


@export(c_void_p, c_uint)
def cuStreamCreate(out, flags):
    with machine.lock:
        stream = machine.new_stream(current_device(), not flags & 1, "a stream of ours", True)
    store(out, c_void_p, stream.handle)


@export(c_void_p)
def cuStreamDestroy_v2(handle):
    del machine.streams[find_stream(handle).handle]


@export(c_void_p, c_void_p)
def cuStreamIsCapturing(handle, out):
    store(out, c_int, find_stream(handle).capturing)


@export(c_void_p, c_void_p, c_uint)
def cuStreamWaitEvent(handle, event, flags):
    with machine.lock:
        machine.enqueue(find_stream(handle), "a wait for an event", after=[_event(event).work])


@export(c_void_p, c_uint)
def cuEventCreate(out, flags):
    handle = next(machine.handles)
    machine.events[handle] = _Event(current_device(), flags)
    store(out, c_void_p, handle)


@export(c_void_p)
def cuEventDestroy_v2(handle):
    if machine.events.pop(handle, None) is None:
        raise RefusalError(400, "the event does not exist")


@export(c_void_p, c_void_p)
def cuEventRecord(handle, on):
    event, stream = _event(handle), find_stream(on)
    if event.device != stream.device:
        return 400
    with machine.lock:
        event.work = machine.enqueue(stream, f"an event on {stream.name}")


@export(c_void_p)
def cuEventQuery(handle):
    _spare_captures("cuEventQuery")
    with machine.lock:
        return 0 if machine.observe(_event(handle).work) else 600


@export(c_void_p)
def cuEventSynchronize(handle):
    machine.may_block("cuEventSynchronize")
    _spare_captures("cuEventSynchronize")
    event = _event(handle)
    if not event.sleeps:
        machine.violate("cuEventSynchronize spins on an event without the blocking-sync flag")
    with machine.lock:
        machine.wait(event.work)
    _healthy()


@export(c_void_p, c_size_t, c_void_p)
def cuMemAllocAsync(out, nbytes, handle):
    with machine.lock:
        try:
            store(out, c_uint64, machine.allocate(nbytes, find_stream(handle), True).address)
        except MemoryError:
            return 2


@export(c_uint64, c_void_p)
def cuMemFreeAsync(address, handle):
    block = machine.memory.find(address)
    if not (block and block.live and block.of_driver and block.address == address):
        raise RefusalError(1, "the memory is not allocated")
    machine.free(block, find_stream(handle))


@export(c_void_p, c_size_t, c_uint)
def cuMemHostAlloc(out, nbytes, flags):
    current_device()
    machine.may_block("cuMemHostAlloc")
    _spare_captures("cuMemHostAlloc")
    with machine.lock:
        store(out, c_void_p, machine.memory.pin(nbytes))


def _copy(target, source, handle, view):
    """``view`` gives the bytes of one side: it takes the address, and whether it is the target."""
    memory, stream = machine.memory, find_stream(handle)
    if not (target and source):
        raise RefusalError(1, "a null pointer")
    into, out_of = view(target, True), view(source, False)
    if np.shares_memory(into, out_of):
        machine.violate("a copy's source and target overlap")
    with machine.lock:
        paged = [not (memory.on_device(at) or memory.is_pinned(at)) for at in (target, source)]
        if any(paged):
            machine.may_block("a copy of unpinned memory")
        data = out_of.copy() if paged[1] else out_of
        work = machine.enqueue(
            stream, "a copy", lambda: np.copyto(into, data), reads=[out_of], writes=[into]
        )
        if paged[0]:
            machine.wait(work)
    _healthy()


@export(c_uint64, c_uint64, c_size_t, c_void_p)
def cuMemcpyAsync(target, source, nbytes, handle):
    if nbytes:
        _copy(target, source, handle, lambda address, _: machine.memory.view(address, nbytes))


@export(c_void_p, c_void_p)
def cuMemcpy2DAsync_v2(description, handle):
    *fields, width, height = (c_uint64 * 16).from_address(description)
    starts, pitches = [], []
    for x, y, kind, host, device, _, pitch in (fields[:7], fields[7:]):
        address = {1: host, 2: device, 4: device}[kind & 0xFFFF_FFFF]
        if not width <= pitch < 2**31:
            raise RefusalError(1, f"a pitch of {pitch} with a width of {width}")
        starts.append(address + y * pitch + x)
        pitches.append(pitch)

    def view(address, is_target):
        pitch = pitches[is_target]
        flat = machine.memory.view(address, (height - 1) * pitch + width)
        return np.ndarray((height, width), np.uint8, flat, 0, (pitch, 1))

    if width and height:
        _copy(starts[1], starts[0], handle, view)
