"""Engines for ranks in one process, which hold the core to what `Backend` promises."""

import queue
import threading
from collections import defaultdict
from typing import ClassVar

import numpy as np
from socket_backend import SocketBackend

UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
COLLECTIVES = (
    *("barrier", "allreduce", "reduce", "broadcast"),
    *("allgather", "gather", "reduce_scatter", "alltoall"),
)


class Strict(SocketBackend):
    """The example, with its calls checked and kept."""

    opened: ClassVar[dict] = {}
    """The latest instance for each rank."""

    def __init__(self, context):
        super().__init__(context)
        self.opened[context.rank] = self
        self.seen = []
        self.threads = set()
        self.intercept = None
        self.closed = threading.Event()

    def start(self, call):
        self.threads.add(threading.current_thread())
        assert len(self.threads) == 1
        assert call.kind in self.operations
        assert len(call.inputs) <= 1 and len(call.outputs) <= 1
        buffers = [*call.inputs, *call.outputs]
        for buffer in buffers:
            assert buffer.count and buffer.array.ndim == 1 and buffer.array.flags.c_contiguous
            assert self.reduces(buffer.dtype, call.op) if call.op else buffer.dtype == "uint8"
        self.seen.append((call.kind, [(buffer.address, buffer.nbytes) for buffer in buffers]))
        if self.intercept:
            self.intercept(call)
        elif call.kind in COLLECTIVES:
            self.collective(call)
        else:
            assert call.peer not in (None, self.context.rank)
            super().start(call)

    def close(self):
        super().close()
        self.closed.set()


class Native(Strict):
    """Has every collective, for a few dtypes. The last rank to start one does all the work."""

    operations = ("send", "recv", *COLLECTIVES)
    dtypes = ("float32", "float64", "int32", "uint8")
    reductions = tuple(UFUNCS)
    _lock = threading.Lock()
    _started: ClassVar = defaultdict(lambda: defaultdict(queue.SimpleQueue))

    def __init__(self, context):
        super().__init__(context)
        self._group = context.exchange(np.random.bytes(16))[0]

    @classmethod
    def reduces(cls, dtype, op):
        return super().reduces(dtype, op) and (dtype, op) != ("float64", "max")

    def collective(self, call):
        with self._lock:
            queues = [self._started[self._group][rank] for rank in range(self.context.world_size)]
            queues[self.context.rank].put(call)
            if any(each.empty() for each in queues):
                return
            calls = [each.get() for each in queues]
        assert len({(each.kind, each.op, each.peer) for each in calls}) == 1
        _run(calls)
        for each in calls:
            each.finish()


def _run(calls):
    kind, op, root, size = calls[0].kind, calls[0].op, calls[0].peer, len(calls)
    inputs = np.array([buffer.array for call in calls for buffer in call.inputs])
    with np.errstate(all="ignore"):
        total = UFUNCS[op].reduce(inputs, dtype=inputs.dtype) if op else None
    for rank, call in enumerate(calls):
        if kind == "allreduce" or (kind == "reduce" and rank == root):
            call.inputs[0].array[:] = total
        elif kind == "reduce_scatter":
            call.outputs[0].array[:] = total.reshape(size, -1)[rank]
        elif kind == "alltoall":
            call.outputs[0].array[:] = inputs.reshape(size, size, -1)[:, rank].ravel()
        elif call.outputs:
            call.outputs[0].array[:] = inputs.ravel()
