"""UCC backends as threads of one process, without the core, which would hide their outcomes."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from aiocoll_ucc import UccBackend

from aiocoll.backend import Buffer, Call, Context

KINDS = [kind for kind in UccBackend.operations if kind != "recv"]


def opening(size, gpu=None):
    """Each rank's future backend."""
    offers, barrier = [b""] * size, threading.Barrier(size, timeout=60)

    def open_one(rank):
        def exchange(offer):
            offers[rank] = offer
            barrier.wait()
            answers = list(offers)
            barrier.wait()
            return answers

        place = {"hosts": [b"h"] * size, "address": "127.0.0.1", "gpu": gpu}
        return UccBackend(Context(rank=rank, world_size=size, exchange=exchange, **place))

    with ThreadPoolExecutor(size) as threads:
        return [threads.submit(open_one, rank) for rank in range(size)]


def open_backends(size):
    return [each.result() for each in opening(size)]


def cut(backend):
    """Shut down the TCP connections of a backend's group."""
    from aiocoll_ucc import _sockets

    for fd in _sockets._ConnectionIndex().connections(backend._progress._team._ends, 0):
        with suppress(OSError), socket.socket(fileno=os.dup(fd)) as connection:
            connection.shutdown(socket.SHUT_RDWR)


def call_for(kind, rank, size, count):
    """A call on ones, with rank 0 as the root or sender, and what its last buffer must hold."""

    def buffers(value, blocks=1):
        return [Buffer(np.full(count * blocks, value, "int32"), "int32")]

    if kind in ("send", "broadcast") and rank:
        return Call("recv" if kind == "send" else kind, [], buffers(0), peer=0), 1
    return {
        "send": (Call(kind, buffers(1), peer=1), 1),
        "broadcast": (Call(kind, buffers(1), peer=0), 1),
        "barrier": (Call(kind), None),
        "allreduce": (Call(kind, buffers(1), op="sum"), size),
        "reduce": (Call(kind, buffers(1), op="sum", peer=0), 1 if rank else size),
        "reduce_scatter": (Call(kind, buffers(1, size), buffers(0), "sum"), size),
        "allgather": (Call(kind, buffers(1), buffers(0, size)), 1),
        "alltoall": (Call(kind, buffers(1, size), buffers(0, size)), 1),
    }[kind]
