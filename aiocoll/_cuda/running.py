"""Puts one launch on the group's stream, with device copies of its host buffers."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from aiocoll._algorithms.compose import as_bytes
from aiocoll._core.outcomes import Received
from aiocoll._cuda.completing import BlockingEngine
from aiocoll._cuda.composing import DeviceComposer
from aiocoll._cuda.device import Device, Event, copy
from aiocoll._cuda.launch_order import DeviceCall, Launch, Part
from aiocoll._cuda.libraries import scratch
from aiocoll._cuda.stream_context import StreamContext
from aiocoll._cuda.streams import OwnedStream
from aiocoll.backend import Buffer, Call, Context, StreamBackend


class DeviceCopies:
    """Device memory in place of host buffers, which are copied on one stream. It keeps both."""

    def __init__(self, device: Device, stream: int) -> None:
        self._device, self._stream = device, stream
        self.pairs: list[tuple[Buffer, Buffer, bool]] = []

    def replace(self, host: Buffer, *, read: bool, written: bool) -> Buffer:
        if host.device != "cpu":
            return host
        memory = scratch(host.nbytes, self._device, self._stream).view(host.array.dtype)
        self.pairs.append((host, there := Buffer(memory, host.dtype), written))
        if read:
            copy(self._device, there.address, host.address, host.nbytes, self._stream)
        return there

    def download(self) -> None:
        """Once the work on them has succeeded, bring what it wrote to the host."""
        if pairs := [(host, there) for host, there, written in self.pairs if written]:
            for host, there in pairs:
                copy(self._device, host.address, there.address, host.nbytes, self._stream)
            Event(self._device, self._stream).wait()


class Run:
    """Launches that are on the stream together, with all the memory that their work uses."""

    done: Event
    over = False
    error: Exception | None = None

    def __init__(self, launches: list[Launch], runner: "Runner") -> None:
        self.launches = launches
        self.runner = runner
        self.calls: list[Call] = []
        self.copies: DeviceCopies | None = None


class Runner(DeviceComposer):
    """Puts launches on the stream, through one engine. For the launch thread.

    An engine of only some ranks has its own ``numbers`` for them.
    """

    def __init__(
        self,
        gpu: StreamContext,
        context: Context,
        engine: StreamBackend,
        numbers: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__(context, engine)
        self.blocks = isinstance(engine, BlockingEngine)
        self.connections: set[tuple[str, int | None]] = set()
        """The kind and the peer of each message that it has carried."""
        self._gpu = gpu
        self._numbers = numbers or {}

    @cached_property
    def _side(self) -> int:
        """A copy of unpinned memory blocks behind its stream's work, so this one waits for none."""
        return OwnedStream(self._gpu.device)

    def launch(self, run: Run) -> None:
        parts = [part for launch in run.launches for part in launch.parts]
        run.calls = [self._prepare(run, part) for part in parts]
        if parts[0].peer is None:
            self.run(run.calls[0], getattr(parts[0].call, "workspace", None))
        elif parts[0].peer == self._rank:
            self.run_to_self(*run.calls)
        else:
            self.connections.update(
                (call.kind, call.peer)
                for call in run.calls
                if any(buffer.count for buffer in call.inputs or call.outputs)
            )
            self.run_messages(run.calls, self._numbers)
        run.done = Event(self._gpu.device, self._gpu.stream)
        for part in parts:
            call = part.call
            # A message that has no place to go may yet be handed to another receive.
            if isinstance(call, DeviceCall) and (call.kind != "recv" or call.outputs):
                call.queued(run.done)

    def _prepare(self, run: Run, part: Part) -> Call:
        call, gpu = part.call, self._gpu
        if isinstance(call, DeviceCall):
            for event in call.ready:
                event.precede(gpu.stream)
        if part.room_ready is not None:
            part.room_ready.precede(gpu.stream)
        inputs, outputs, peer = call.inputs, call.outputs, call.peer
        # The engine pairs messages buffer by buffer, so a list of host arrays travels as one.
        if call.kind == "send" and len(inputs) > 1:
            inputs = [Buffer(np.concatenate([as_bytes(each).array for each in inputs]), "uint8")]
        if call.kind == "recv":
            assert part.peer is not None
            outputs = outputs if len(outputs) == 1 else ()
            data: Any = (
                np.empty(part.nbytes, np.uint8) if part.from_host and not outputs else part.room
            )
            outputs, peer = outputs or [Buffer(data, "uint8")], part.peer
            if outputs[0].nbytes != part.nbytes:
                raise ValueError(
                    f"a message of {part.nbytes} bytes met an output of {outputs[0].nbytes}"
                )
            part.outcome = Received(part.peer, part.signature, data)
        if any(each.device == "cpu" for each in (*inputs, *outputs)):
            in_place = call.kind == "allreduce" or (call.kind == "reduce" and peer == self._rank)
            copies = run.copies = run.copies or DeviceCopies(gpu.device, self._side)
            inputs = [copies.replace(each, read=True, written=in_place) for each in inputs]
            outputs = [copies.replace(each, read=False, written=True) for each in outputs]
            Event(gpu.device, self._side).precede(gpu.stream)
        return Call(call.kind, inputs, outputs, call.op, peer, signature=call.signature)
