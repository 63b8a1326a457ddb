"""Hands calls to Gloo, waits for them, and ends them when the group closes."""

import ctypes
import os
import queue
import threading
from collections import Counter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from aiocoll.backend import DONE, Buffer, Call, Context, Outcome

from ._connecting import NEVER, connect
from ._exiting import exit_held, open_engines
from ._sockets import let_go
from ._waking import UNUSED_TAG, Waker

_RENAMED_OPS = {"prod": "PRODUCT", "and": "BAND", "or": "BOR", "xor": "BXOR"}
_SIGNED = {"uint32": "int32", "uint64": "int64"}
_JOIN_LOOKS, _LOOK_SECONDS = 300, 0.01


class _Waiter(threading.Thread):
    """Sleeps in the work of each call in turn, until None comes. Messages have no callback."""

    def __init__(self) -> None:
        super().__init__(name="aiocoll-gloo", daemon=True)
        self.unfinished: dict[Call, dist.Work] = {}
        self.inbox: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        while call := self.inbox.get():
            outcome = _wait(self.unfinished[call])
            del self.unfinished[call]
            call.finish(outcome)
            del call  # Or its arrays would be kept alive until the next one.


def _wait(work: dist.Work) -> Outcome:
    try:
        # Without one of its own, a message has the timeout that the group connected with.
        return DONE if work.wait(NEVER) else ConnectionAbortedError("Gloo closed in mid-message")
    except Exception as error:
        return error.with_traceback(None)


class Engine:
    """One rank's ProcessGroupGloo, and the threads that wait for its work."""

    def __init__(self, context: Context) -> None:
        self._peers = [rank for rank in range(context.world_size) if rank != context.rank]
        self._group, self.sockets = connect(context)
        self._waker = Waker(self._group)
        # Its destructor joins Gloo's threads. Neither a forked child nor an exit may run that.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
        self._sequence: Counter[tuple[str, int]] = Counter()
        self._messages, self._collectives = _Waiter(), _Waiter()
        self._lock = threading.Lock()  # The interpreter's exit closes from another thread.
        open_engines.add(self)
        try:
            ready = bytes([self._waker.can_wake_collectives])
            with exit_held(False):  # This also waits until every rank has connected.
                self.ends_collectives = all(part[0] for part in context.exchange(ready))
        except BaseException:
            self.close()
            raise

    def start(self, call: Call) -> None:
        waiter = self._messages if call.kind in ("send", "recv") else self._collectives
        with self._lock:
            if self not in open_engines:
                raise RuntimeError("Gloo has been closed")
            waiter.unfinished[call] = self._begin(call)
            waiter.inbox.put(call)

    def close(self) -> None:
        with self._lock:
            if self not in open_engines:
                return
            self._waker.sever(self._group, self._peers)
            for work in self._messages.unfinished.copy().values():
                self._waker.wake_message(work)
            waiters = self._messages, self._collectives
            for waiter in waiters:
                waiter.inbox.put(None)
            for waiter in waiters:
                for _ in range(_JOIN_LOOKS):
                    waiter.join(_LOOK_SECONDS)
                    if not waiter.is_alive():
                        break
                    self._waker.wake_collectives()
            # The destructor would wait for ever for a thread that could not be woken.
            if not any(waiter.is_alive() for waiter in waiters):
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._group))
                del self._group
            open_engines.remove(self)

    def _begin(self, call: Call) -> Any:
        group = self._group
        tensors = [_tensor(each) for each in (*call.inputs, *call.outputs)]
        if call.kind == "allreduce":
            options = dist.AllreduceOptions()
            options.reduceOp = getattr(dist.ReduceOp, _RENAMED_OPS.get(call.op, call.op.upper()))
            return group.allreduce(tensors, options)
        assert call.peer is not None
        self._sequence[call.kind, call.peer] += 1
        tag = self._sequence[call.kind, call.peer] % UNUSED_TAG
        return (group.send if call.kind == "send" else group.recv)(tensors, call.peer, tag)


def _tensor(buffer: Buffer) -> torch.Tensor:
    """Share the memory. torch would warn of a read-only array, though Gloo only reads it."""
    array = buffer.array
    if not array.flags.writeable:
        interface = {**array.__array_interface__, "data": (buffer.address, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    if signed := _SIGNED.get(buffer.dtype):
        array = array.view(signed)
    return torch.from_numpy(array)


def _forget_all() -> None:
    while open_engines:
        let_go(open_engines.pop().sockets)


os.register_at_fork(after_in_child=_forget_all)
