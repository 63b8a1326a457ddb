"""The calls of libnccl.so.2, with the types and codes of nccl.h."""

import ctypes
import os
import secrets
import struct
import threading
import time
from contextlib import contextmanager
from ctypes import c_int, c_size_t, c_void_p

import numpy as np

from . import runtime
from .communicator import IN_PROGRESS, Communicator
from .driver import current_device, find_stream
from .library import Library, RefusalError, store, text_address
from .machine import machine
from .memory import dtype_named
from .tasks import DTYPES, OPS, Task

LIBRARY = Library("libnccl.so.2", 3)
export = LIBRARY.export

_ERRORS = (
    "no error",
    "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
    "unhandled system error (run with NCCL_DEBUG=INFO for details)",
    "internal error - please report this issue to the NCCL developers",
    "invalid argument (run with NCCL_DEBUG=WARN for details)",
    "invalid usage (run with NCCL_DEBUG=WARN for details)",
    "remote process exited or there was a network error",
    "NCCL operation in progress",
)
_QUEUE = (c_void_p, c_void_p)


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


@contextmanager
def _using(comm):
    me = threading.get_ident()
    with machine.lock:
        if comm.inside not in (None, me):
            machine.violate(f"two threads are inside calls on {comm}")
        comm.inside = me
    try:
        if machine.options.call_seconds:
            time.sleep(machine.options.call_seconds)
        with machine.lock:
            yield comm
    finally:
        comm.inside = None


def _restore_device():
    """NCCL ends by setting the device that the thread had, which is 0 if it had none."""
    runtime.set_device(runtime.get_device())


def _find(handle):
    if handle not in machine.communicators:
        raise RefusalError(4, "the communicator does not exist, or has been freed")
    return machine.communicators[handle]


@export(c_void_p)
def ncclGetVersion(out):
    store(out, c_int, machine.options.nccl)


@export(c_int, result=c_void_p)
def ncclGetErrorString(code):
    return text_address(_ERRORS[code] if 0 <= code < len(_ERRORS) else "unknown result code")


@export(c_void_p, result=c_void_p)
def ncclGetLastError(handle):
    return text_address(Communicator.last_error)


@export(c_void_p)
def ncclGetUniqueId(out):
    # Mostly zeros, like a real one, so that treating it as text loses it.
    ctypes.memmove(out, secrets.token_bytes(12).rjust(128, b"\0"), 128)


@export(c_void_p, c_int, _UniqueId, c_int, c_void_p)
def ncclCommInitRankConfig(out, size, unique, rank, config):
    machine.may_block("ncclCommInitRankConfig")
    name, blocking = bytes(unique.internal)[-12:], 1
    if config:
        _, magic, _, blocking = struct.unpack("QIIi", ctypes.string_at(config, 20))
        if magic != 0xCAFEBEEF:
            raise RefusalError(4, "the config is not initialised")
    if not (any(name) and 0 <= rank < size):
        raise RefusalError(4, "a bad unique id or rank")
    blocking = int(os.environ.get("NCCL_COMM_BLOCKING", blocking))
    with machine.lock:
        handle = next(machine.handles)
        comm = Communicator(name.hex(), rank, size, current_device(), bool(blocking))
        machine.communicators[handle] = comm
        store(out, c_void_p, handle)
        return comm.state


@export(c_void_p, c_void_p)
def ncclCommGetAsyncError(handle, out):
    if machine.thread.depth:
        machine.violate("a communicator was polled inside a group")
    with _using(_find(handle)) as comm:
        store(out, c_int, comm.poll())


@export(c_void_p, c_void_p)
def ncclCommCount(handle, out):
    with _using(_find(handle)) as comm:
        store(out, c_int, comm.size)
        return comm.error or (4 if comm.busy else 0)


@export(c_void_p)
def ncclCommFinalize(handle):
    _restore_device()
    with _using(_find(handle)) as comm:
        if comm.state or comm.finalized:
            return comm.error or 4
        comm.finalize()
        return comm.state


@export(c_void_p)
def ncclCommDestroy(handle):
    if handle:
        machine.may_block("ncclCommDestroy")
        _restore_device()
        with _using(_find(handle)) as comm:
            if comm.state:
                return comm.error or 4
            machine.lock.wait_for(comm.drained)
            for peer in range(comm.size):
                comm.post(peer, "bye", None)
            machine.communicators.pop(handle).close()


@export(c_void_p)
def ncclCommAbort(handle):
    if handle:
        machine.may_block("ncclCommAbort")
        _restore_device()
        with _using(_find(handle)):
            machine.communicators.pop(handle).abort()
        time.sleep(machine.options.abort_seconds)


@export()
def ncclGroupStart():
    machine.thread.depth += 1


@export()
def ncclGroupEnd():
    thread = machine.thread
    if not thread.depth:
        raise RefusalError(5, "no group is open on this thread")
    thread.depth -= 1
    return 0 if thread.depth else _launch()


def _launch():
    thread, launches = machine.thread, {}
    grouped, thread.grouped = thread.grouped, []
    result, thread.group_error = thread.group_error, 0
    for task, stream in () if result else grouped:
        launches.setdefault((task.comm, stream), []).append(task)
    for (comm, stream), tasks in launches.items():
        _restore_device()
        with _using(comm):
            own = [task.kind for task in tasks if task.channel == (comm.rank, comm.rank)]
            if own.count("send") != own.count("recv"):
                raise RefusalError(5, "a send to oneself needs its receive in the same group")
            comm.launch(tasks, stream)
            result = comm.state if result in (0, IN_PROGRESS) and comm.state else result
    return result


def _submit(kind, source, target, count, dtype, op, peer, handle, stream):
    thread = machine.thread
    try:
        with _using(_find(handle)) as comm:
            if comm.error or machine.sticky:
                raise RefusalError(comm.error or 1)
            if comm.busy or comm.finalized:
                raise RefusalError(4, f"{comm} is in progress or finalized")
            try:
                task = _task(comm, kind, source, target, count, dtype, op, peer)
                if (found := find_stream(stream)).device != comm.device:
                    raise RefusalError(4, f"{comm} was given {found.name}")
            except RefusalError as refusal:
                comm.fail(4, refusal.misuse)
                raise
    except RefusalError as refusal:
        thread.group_error = refusal.code if thread.depth else 0
        raise
    if count or kind in ("send", "recv"):
        thread.grouped.append((task, found))
    return 0 if thread.depth else _launch()


def _task(comm, kind, source, target, count, dtype, op, peer):
    if not (0 <= dtype < len(DTYPES) and 0 <= (op or 0) < len(OPS)):
        raise RefusalError(4, f"there is no dtype {dtype}, or no op {op}")
    if not 0 <= (peer or 0) < comm.size:
        raise RefusalError(4, f"there is no rank {peer}")
    dtype, off_root = dtype_named(DTYPES[dtype]), peer != comm.rank
    nbytes = count * dtype.itemsize

    def view(address, blocks):
        if nbytes and not machine.memory.on_device(address or 0):
            raise RefusalError(4, "a buffer is not device memory")
        if op is not None and (address or 0) % dtype.itemsize:
            raise RefusalError(4, "a buffer is not aligned")
        return machine.memory.view(address, nbytes * blocks)

    reads = writes = None
    if kind != "recv" and not (kind == "broadcast" and off_root):
        reads = view(source, comm.size if kind == "reduce_scatter" else 1)
    if kind != "send" and not (kind == "reduce" and off_root):
        writes = view(target, comm.size if kind == "allgather" else 1)
    if reads is not None and writes is not None and np.shares_memory(reads, writes):
        shift = {"allgather": 1, "reduce_scatter": -1}.get(kind, 0) * comm.rank * nbytes
        if source - target != shift:
            raise RefusalError(4, "the buffers overlap, and are not in place")
    return Task(comm, kind, reads, writes, count, dtype, op is not None and [*OPS][op], peer)


@export(c_void_p, c_void_p, c_size_t, c_int, c_int, *_QUEUE)
def ncclAllReduce(source, target, count, dtype, op, *queue):
    return _submit("allreduce", source, target, count, dtype, op, None, *queue)


@export(c_void_p, c_void_p, c_size_t, c_int, c_int, *_QUEUE)
def ncclReduceScatter(source, target, count, dtype, op, *queue):
    return _submit("reduce_scatter", source, target, count, dtype, op, None, *queue)


@export(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, *_QUEUE)
def ncclReduce(source, target, count, dtype, op, root, *queue):
    return _submit("reduce", source, target, count, dtype, op, root, *queue)


@export(c_void_p, c_void_p, c_size_t, c_int, c_int, *_QUEUE)
def ncclBroadcast(source, target, count, dtype, root, *queue):
    return _submit("broadcast", source, target, count, dtype, None, root, *queue)


@export(c_void_p, c_void_p, c_size_t, c_int, *_QUEUE)
def ncclAllGather(source, target, count, dtype, *queue):
    return _submit("allgather", source, target, count, dtype, None, None, *queue)


@export(c_void_p, c_size_t, c_int, c_int, *_QUEUE)
def ncclSend(source, count, dtype, peer, *queue):
    return _submit("send", source, None, count, dtype, None, peer, *queue)


@export(c_void_p, c_size_t, c_int, c_int, *_QUEUE)
def ncclRecv(target, count, dtype, peer, *queue):
    return _submit("recv", None, target, count, dtype, None, peer, *queue)
