"""UCC backends as threads of one process, without the core, which would hide their outcomes."""

import os
import socket
from contextlib import suppress
from unittest import mock

import engines
import numpy as np
from aiocoll_ucc import UccBackend

from aiocoll.backend import Buffer, Call

KINDS = [kind for kind in UccBackend.operations if kind != "recv"]


def opening(size, gpu=None):
    """Each rank's future backend."""
    return engines.opening(UccBackend, size, gpu=gpu)[0]


def open_backends(size):
    return [each.result() for each in opening(size)]


def open_over(transports):
    """Each rank has its own of UCX's transports. Ranks with none in common cannot connect."""

    def routes(context, ucx_version):
        return {"UCX_NET_DEVICES": "lo", "UCX_TLS": f"self,{transports[context.rank]}"}

    with mock.patch("aiocoll_ucc._network.routes", routes):
        return open_backends(len(transports))


def team_of(backend):
    """The backend's thread calls its ``poll()`` for UCC to make progress."""
    return backend._progress._team


def note_polls(monkeypatch):
    """Gives a list, which from now on gets the rank of each poll in this process."""
    from aiocoll_ucc._team import Team

    polls, poll = [], Team.poll
    monkeypatch.setattr(Team, "poll", lambda team: polls.append(team._rank) or poll(team))
    return polls


def cut(backend):
    """Shut down the TCP connections of a backend's group."""
    from aiocoll_ucc import _sockets

    for fd in _sockets._ConnectionIndex().connections(team_of(backend)._ends, 0):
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
