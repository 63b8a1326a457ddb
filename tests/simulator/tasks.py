"""What NCCL's kernels do once they are at the head of their stream."""

import functools

import numpy as np

from .machine import machine
from .memory import POISON

DTYPES = [
    *("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"),
    *("bfloat16", "float8_e4m3fn", "float8_e5m2"),
]
OPS = {"sum": np.add, "prod": np.multiply, "max": np.fmax, "min": np.fmin, "avg": np.add}


def reduce(parts, op):
    """Rounded at each step, with NaN dropped by min and max, and integer avg toward zero."""
    dtype, n = parts[0].dtype, len(parts)
    with np.errstate(all="ignore"):
        if op == "avg" and dtype.kind not in "iu":
            parts = [part * dtype.type(1 / n) for part in parts]
        total = functools.reduce(OPS[op], parts)
        if op == "avg" and dtype.kind in "iu":
            total = (total - np.fmod(total, n)) // n
    return total.astype(dtype)


class Task:
    """One call. ``source`` and ``target`` are bytes, or None where this rank has none."""

    def __init__(self, comm, kind, source, target, count, dtype, op, peer):
        self.comm, self.kind, self.source, self.target = comm, kind, source, target
        self.count, self.dtype, self.op, self.peer = count, dtype, op, peer
        self.form = f"{count} {dtype}"
        extras = [op] * bool(op) + [f"rank {peer}"] * (peer is not None)
        self.label = f"{kind}({', '.join([self.form, *extras])})"
        self.started = self.done = False
        if kind in ("send", "recv"):
            self.peers = [peer]
            self.channel = (comm.rank, peer) if kind == "send" else (peer, comm.rank)
            self.connection = self.channel
        else:
            self.peers = list(range(comm.size))
            self.channel = "collective"
            self.connection = (kind, (count * dtype.itemsize).bit_length() // 6)
        self.key = self.name = None

    def number(self):
        """Nothing but its place in the channel pairs it with the other ranks' calls."""
        place = (self.channel, self.kind == "recv")
        self.key = (self.channel, self.comm.counts[place])
        self.name = (self.comm.name, *self.key)
        self.comm.counts[place] += 1

    def missing(self):
        topic = "taken" if self.kind == "send" else "data"
        return [peer for peer in self.peers if (peer, topic, self.key) not in self.comm.inbox]

    def start(self, garbage=False):
        self.started = True
        if self.kind != "recv":
            data = None if self.source is None else self.source.tobytes()
            if garbage and data:
                data = bytes([POISON]) * len(data)
            said = self.form if self.kind == "send" else self.label
            for peer in self.peers:
                self.comm.post(peer, "data", self.key, (said, data))

    def advance(self):
        comm = self.comm
        leads = self.kind == "send" or (self.kind == "broadcast" and self.peer == comm.rank)
        if leads and machine.options.buffers_sends:
            if self.target is not None:
                self.target[:] = self.source
        elif self.missing():
            return
        elif self.kind == "send":
            del comm.inbox[self.peer, "taken", self.key]
        else:
            self._finish([comm.inbox.pop((peer, "data", self.key)) for peer in self.peers])
        self.done = True

    def abandon(self):
        """An aborted kernel skips its waits and goes on, so its peers take whatever it has."""
        if not self.done:
            self.start(garbage=True)
            if self.kind == "recv":
                self.comm.post(self.peer, "taken", self.key)
        self.poison()

    def poison(self):
        if self.target is not None:
            self.target.fill(POISON)

    def _finish(self, arrived):
        if self.kind == "recv":
            self.comm.post(self.peer, "taken", self.key)
        expected = self.form if self.kind == "recv" else self.label
        for peer, (said, _) in zip(self.peers, arrived, strict=True):
            if said != expected:
                machine.violate(f"mismatch: {self.label} of {self.comm} met {said} of rank {peer}")
                return self.poison()
        if self.target is None:
            return
        parts = [np.frombuffer(data, self.dtype) for _, data in arrived if data is not None]
        result = reduce(parts, self.op) if self.op else np.concatenate(parts)
        if self.kind == "reduce_scatter":
            result = result.reshape(self.comm.size, -1)[self.comm.rank]
        self.target[:] = result.view(np.uint8)


class Kernel:
    """The tasks of one group on one communicator. They progress together."""

    def __init__(self, comm, tasks):
        self.comm, self.tasks = comm, tasks
        self.label = "NCCL's " + " + ".join(task.label for task in tasks[:3])

    def run(self):
        comm = self.comm
        if comm.aborted:
            for task in self.tasks:
                task.abandon()
        elif comm.error or self._crowded_out():
            return False
        else:
            comm.running = True
            for task in self.tasks:
                if not task.started:
                    task.start()
            for _ in range(2):  # A send to oneself ends after its receive.
                for task in self.tasks:
                    if not task.done:
                        task.advance()
            if not all(task.done for task in self.tasks):
                return False
        comm.running = False
        return True

    def waits_for(self):
        ranks = sorted({peer for task in self.tasks if not task.done for peer in task.missing()})
        return f"ranks {ranks} of {self.comm}"

    def _crowded_out(self):
        return any(
            other.running and other.device == self.comm.device and other is not self.comm
            for other in machine.communicators.values()
        )
