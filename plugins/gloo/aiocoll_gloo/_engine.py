"""Hands calls to Gloo, waits for them, and ends them when the group closes."""

import contextlib
import ctypes
import os
import queue
import threading
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from aiocoll.backend import DONE, Buffer, Call, Context, Outcome

from ._connecting import connect
from ._exiting import closers
from ._forking import find_sockets, let_go
from ._waking import wake

_OPS: dict[str, Any] = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "and": dist.ReduceOp.BAND,
    "or": dist.ReduceOp.BOR,
    "xor": dist.ReduceOp.BXOR,
}
_SIGNED = {"uint32": "int32", "uint64": "int64"}
_UNUSED_TAG = 2**31 - 1
_JOIN_SECONDS = 3


class _Waiter:
    """A thread that sleeps in each piece of work in turn. Gloo's messages have no callback."""

    def __init__(self) -> None:
        self.unfinished: dict[Call, dist.Work] = {}
        self._inbox: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="aiocoll-gloo", daemon=True)
        self.thread.start()

    def add(self, call: Call, work: dist.Work) -> None:
        self.unfinished[call] = work
        self._inbox.put(call)

    def stop(self) -> None:
        self._inbox.put(None)

    def _run(self) -> None:
        while call := self._inbox.get():
            outcome = _wait(self.unfinished[call])
            del self.unfinished[call]
            call.finish(outcome)
            del call  # Or its arrays would be kept alive until the next one.


def _wait(work: dist.Work) -> Outcome:
    try:
        return DONE if work.wait() else ConnectionAbortedError("Gloo was closed in mid-message")
    except Exception as error:
        return error.with_traceback(None)


class Engine:
    """One rank's ProcessGroupGloo, and the threads that wait for its work."""

    def __init__(self, context: Context) -> None:
        self._peers = [rank for rank in range(context.world_size) if rank != context.rank]
        self._group, peer_infos = connect(context)
        self.sockets = find_sockets(peer_infos)
        # Its destructor joins Gloo's threads. Neither a forked child nor an exit may run that.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
        self._sequence: Counter[tuple[str, int]] = Counter()
        self._messages, self._collectives = _Waiter(), _Waiter()
        self._lock = threading.Lock()  # The interpreter's exit closes from another thread.
        _open.add(self)

    def start(self, call: Call) -> None:
        waiter = self._messages if call.kind in ("send", "recv") else self._collectives
        with self._lock:
            if self not in _open:
                raise RuntimeError("Gloo has been closed")
            waiter.add(call, self._begin(call))

    def close(self) -> None:
        with self._lock:
            if self not in _open:
                return
            self._sever()
            for work in self._messages.unfinished.copy().values():
                wake(work)
            waiters = self._messages, self._collectives
            for waiter in waiters:
                waiter.stop()
            for waiter in waiters:
                waiter.thread.join(_JOIN_SECONDS)
            # Nothing wakes an allreduce that lost its last segment half way. It is left asleep.
            if not any(waiter.thread.is_alive() for waiter in waiters):
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._group))
                del self._group
            _open.remove(self)

    def _begin(self, call: Call) -> Any:
        group = self._group
        tensors = [_tensor(each) for each in (*call.inputs, *call.outputs)]
        if call.kind == "allreduce":
            options = dist.AllreduceOptions()
            options.reduceOp = _OPS[call.op]
            return group.allreduce(tensors, options)
        assert call.peer is not None
        self._sequence[call.kind, call.peer] += 1
        tag = self._sequence[call.kind, call.peer] % _UNUSED_TAG
        return (group.send if call.kind == "send" else group.recv)(tensors, call.peer, tag)

    def _sever(self) -> None:
        """Gloo's abort does nothing, but a receive that times out closes every connection."""
        for peer in self._peers:  # One whose connection has already gone fails without that.
            with contextlib.suppress(RuntimeError):
                self._group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(
                    timedelta(milliseconds=1)
                )


def _tensor(buffer: Buffer) -> torch.Tensor:
    """Share the memory. torch would warn of a read-only array, though Gloo only reads it."""
    array = buffer.array
    if not array.flags.writeable:
        interface = {**array.__array_interface__, "data": (buffer.address, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    if signed := _SIGNED.get(buffer.dtype):
        array = array.view(signed)
    return torch.from_numpy(array)


_open: set[Engine] = set()


def _close_all() -> None:
    for engine in list(_open):
        engine.close()


def _forget_all() -> None:
    while _open:
        let_go(_open.pop().sockets)


closers.append(_close_all)
os.register_at_fork(after_in_child=_forget_all)
