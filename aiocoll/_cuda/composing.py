"""Makes each matched CUDA call out of what a `StreamBackend` has, by the host's own plans."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from aiocoll._algorithms import moves
from aiocoll._algorithms.arithmetic import as_real
from aiocoll._algorithms.compose import COLLECTIVES, Composer
from aiocoll._algorithms.memory import HOST, Memory
from aiocoll._algorithms.packing import as_bytes, paced
from aiocoll._algorithms.plan import Last
from aiocoll._cuda.device import Device
from aiocoll._cuda.pinned import SLAB_BYTES, HostDeviceCopier
from aiocoll._cuda.view import DeviceView
from aiocoll.backend import Call, StreamBackend


class _DeviceMemory(Memory):
    """Memory of `DeviceView`s. We have no kernels, so arithmetic is done on the host."""

    def __init__(self, device: Device, stream: int, copier: HostDeviceCopier) -> None:
        self._device = device
        self._stream = stream
        self._copier = copier

    def empty(self, count: int, dtype: np.dtype[Any]) -> Any:
        return DeviceView.scratch(count, dtype, self._device, self._stream)

    def copy(self, target: Any, source: Any) -> None:
        self._copier.copy(target, source)

    def combine(self, rows: Any, out: Any, dtype: str, op: str) -> None:
        """The composer's scratch buffers are far smaller than a slab."""
        if len(rows) == 1:
            return self.copy(out, rows)
        with self._copier.slab() as slab:
            room = slab.view(out.dtype)
            table, total = room[: rows.size], room[rows.size : rows.size + out.size]
            self.copy(table, rows)
            self._copier.drain()
            HOST.combine(table.reshape(rows.shape), total, dtype, op)
            self.copy(out, total)

    def divide(self, array: Any, count: int) -> None:
        width = SLAB_BYTES // array.itemsize
        with self._copier.slab() as slab:
            for at in range(0, array.size, width):
                chunk = array[at : at + width]
                place = slab.view(array.dtype)[: chunk.size]
                self.copy(place, chunk)
                self._copier.drain()
                HOST.divide(place, count)
                self.copy(chunk, place)


class DeviceComposer:
    """Turns calls into an engine's launches. Its methods return once all are on the stream."""

    def __init__(
        self,
        rank: int,
        size: int,
        engine: StreamBackend,
        device: Device,
        stream: int,
        interrupted: threading.Event,
    ) -> None:
        self._engine = engine
        self._native = COLLECTIVES.intersection(engine.operations if size > 1 else ())
        copier = HostDeviceCopier(device, stream, interrupted, engine.check)
        self._memory = _DeviceMemory(device, stream, copier)
        self._composer = Composer(rank, size, engine, self._native, self._memory)

    def run(self, call: Call) -> None:
        """A collective, or one side of a message, whose ``peer`` is the other."""
        if call.kind in ("send", "recv"):
            assert call.peer is not None
            (buffer,) = call.inputs or call.outputs
            move = moves.send if call.kind == "send" else moves.receive
            self._launch([move(buffer.array, call.peer)] if buffer.count else [])
        elif call.kind == "broadcast" and call.kind in self._native:
            self._broadcast_as_one(call)
        elif call.kind in ("allreduce", "reduce") and call.kind in self._native:
            self._reduce_as_one(call)
        else:
            self._compose(call)

    def run_to_self(self, send: Call, recv: Call) -> None:
        self._memory.copy(recv.outputs[0].array, send.inputs[0].array)

    def _broadcast_as_one(self, call: Call) -> None:
        calls = []
        for buffer in paced(call.inputs or call.outputs):
            if buffer.count:
                sides = ([as_bytes(buffer)], []) if call.inputs else ([], [as_bytes(buffer)])
                calls.append(Call("broadcast", *sides, peer=call.peer))
        self._launch(calls)

    def _reduce_as_one(self, call: Call) -> None:
        calls, rest = [], []
        for buffer in paced(map(as_real, call.inputs)):
            if not self._engine.reduces(buffer.dtype, call.op):
                rest.append(buffer)
            elif buffer.count:
                calls.append(Call(call.kind, [buffer], op=call.op, peer=call.peer))
        self._launch(calls)
        self._compose(Call(call.kind, rest, op=call.op, peer=call.peer))

    def _compose(self, call: Call) -> None:
        # No rank knows how another's blocks lie, so each that has several joins them in scratch.
        for step in self._composer.collective(call, scattered=False):
            if isinstance(step, Last):
                return self._launch(step.calls)
            self._launch(step)

    def _launch(self, calls: Sequence[Call]) -> None:
        if calls:
            self._engine.launch(calls)
