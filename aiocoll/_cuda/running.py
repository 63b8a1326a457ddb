"""Puts one launch on the group's stream, with device memory standing in for what it lacks."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from aiocoll._core.outcomes import Received
from aiocoll._cuda.calls import DeviceCall
from aiocoll._cuda.composing import DeviceComposer
from aiocoll._cuda.device import Event, copy
from aiocoll._cuda.launch_order import Launch, Part
from aiocoll._cuda.stream_context import OwnedStream, StreamContext
from aiocoll._cuda.view import DeviceView
from aiocoll.backend import DONE, Buffer, Call, StreamBackend

_BYTE = np.dtype(np.uint8)


class Run:
    """A launch that is on the stream, with all the memory that its work uses."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.calls: list[Call] = []
        self.uploads: list[Buffer] = []
        self.downloads: list[tuple[Buffer, Buffer]] = []
        self.done: Event | None = None
        self.over = False
        self.error: Exception | None = None


class Runner:
    """Puts launches on the stream, through one engine. For the launch thread."""

    def __init__(self, rank: int, size: int, gpu: StreamContext, engine: StreamBackend) -> None:
        self.engine = engine
        self._rank = rank
        self._gpu = gpu
        self._composer = DeviceComposer(rank, size, engine, gpu.device, gpu.stream, gpu.interrupted)

    @cached_property
    def _side(self) -> int:
        """A copy of unpinned memory blocks behind its stream's work, so this one waits for none."""
        return OwnedStream(self._gpu.device)

    def launch(self, run: Run) -> None:
        gpu = self._gpu
        run.calls = [self._prepare(run, part) for part in run.launch.parts]
        if len(run.calls) == 2:
            self._composer.run_to_self(*run.calls)
        else:
            self._composer.run(run.calls[0])
        run.done = Event(gpu.device, gpu.stream)
        for part in run.launch.parts:
            call = part.call
            # A message that has no place to go may yet be handed to another receive.
            if isinstance(call, DeviceCall) and call.queued and not _lacks_output(call):
                call.queued(run.done)

    def collect(self, run: Run) -> None:
        """Once it has succeeded, bring the results that belong on the host there."""
        if run.downloads:
            for host, stand_in in run.downloads:
                copy(self._gpu.device, host.address, stand_in.address, host.nbytes, self._side)
            Event(self._gpu.device, self._side).wait()

    def _prepare(self, run: Run, part: Part) -> Call:
        call, gpu = part.call, self._gpu
        if isinstance(call, DeviceCall):
            for event in call.ready:
                event.precede(gpu.stream)
        outputs, peer = call.outputs, call.peer
        part.outcome = DONE
        if call.kind == "recv":
            assert part.peer is not None
            data = None if outputs else self._room(part)
            outputs, peer = outputs or [Buffer(data, "uint8")], part.peer
            if outputs[0].nbytes != part.nbytes:
                raise ValueError(
                    f"a message of {part.nbytes} bytes met an output of {outputs[0].nbytes}"
                )
            part.outcome = Received(part.peer, part.signature, data)
        inputs = call.inputs
        if call.kind == "send" and len(inputs) > 1:  # An object, which is always on the host.
            inputs = [Buffer(np.concatenate([each.array.view(_BYTE) for each in inputs]), "uint8")]
        if any(each.device == "cpu" for each in (*inputs, *outputs)):
            in_place = call.kind == "allreduce" or (call.kind == "reduce" and peer == self._rank)
            inputs = self._stand_ins(run, inputs, read=True, written=in_place)
            outputs = self._stand_ins(run, outputs, read=False, written=True)
            Event(gpu.device, self._side).precede(gpu.stream)
        return Call(call.kind, inputs, outputs, call.op, peer, signature=call.signature)

    def _room(self, part: Part) -> Any:
        if part.from_host:
            return np.empty(part.nbytes, _BYTE)
        return DeviceView.scratch(part.nbytes, _BYTE, self._gpu.device, self._gpu.stream)

    def _stand_ins(
        self, run: Run, buffers: Sequence[Buffer], *, read: bool, written: bool
    ) -> list[Buffer]:
        device, found = self._gpu.device, list(buffers)
        for index, host in enumerate(buffers):
            if host.device == "cpu":
                memory = DeviceView.scratch(host.count, host.array.dtype, device, self._side)
                found[index] = Buffer(memory, host.dtype)
                if read:
                    run.uploads.append(host)
                    copy(device, memory.address, host.address, host.nbytes, self._side)
                if written:
                    run.downloads.append((host, found[index]))
        return found


def _lacks_output(call: Call) -> bool:
    return call.kind == "recv" and not call.outputs
