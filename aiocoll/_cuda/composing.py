"""Makes each matched CUDA call out of what a `StreamBackend` has, as the host composes it."""

from collections.abc import Mapping, Sequence

import numpy as np

from aiocoll._algorithms.compose import Composer, as_bytes, as_real
from aiocoll._algorithms.composition import calls_of
from aiocoll._algorithms.packing import joined, paced, room_for, unpack
from aiocoll._cuda.memory import DeviceMemory
from aiocoll._cuda.nans import Nans
from aiocoll._cuda.workspace import FUSED, Abilities, Pack, Workspace, batches, shared_block
from aiocoll.backend import Buffer, Call, Context, StreamBackend

_BYTE = np.dtype(np.uint8)


class DeviceComposer(Composer):
    """Turns calls into an engine's launches. Its methods return once all are on the stream.

    `workspace.needs` must cover all the scratch memory that it takes.
    """

    _memory: DeviceMemory

    def __init__(self, context: Context, engine: StreamBackend) -> None:
        rank, size, abilities = context.rank, context.world_size, Abilities.of(engine)
        native = abilities.collectives if size > 1 else ()
        super().__init__(rank, size, engine, native, DeviceMemory(context, engine.check))
        self.engine = engine
        self._abilities = abilities
        self._nans = Nans(self._memory)

    def run(self, call: Call, workspace: Workspace | None = None) -> None:
        """Run a collective."""
        if workspace is None:
            return self._run(call)
        workspace.binding.abilities = self._abilities
        self._nans.library = workspace.library
        with self._memory.taking_from(workspace.memory):
            self._run(call)

    def run_messages(self, calls: Sequence[Call], numbers: Mapping[int, int]) -> None:
        """Sends and receives, in one launch. ``numbers`` renames the peers that it has."""
        parts = []
        for call in calls:
            assert call.peer is not None
            peer = numbers.get(call.peer, call.peer)
            for buffer in call.inputs or call.outputs:
                if buffer.count:
                    sides = ([as_bytes(buffer)], []) if call.inputs else ([], [as_bytes(buffer)])
                    parts.append(Call(call.kind, *sides, peer=peer))
        self._launch(parts)

    def run_to_self(self, send: Call, recv: Call) -> None:
        self._memory.copy(recv.outputs[0].array, send.inputs[0].array)

    def _run(self, call: Call) -> None:
        if call.kind in FUSED:
            for batch in batches(call, self._abilities) if self._size > 1 else ():
                self._run_batch(call, batch)
                self._memory.reuse()
        elif call.kind in self._native and not self._abilities.in_place:
            self._run_apart(call)
        else:
            self._run_blocks(call)

    def _run_batch(self, like: Call, batch: list[Pack]) -> None:
        """Part of a fused list, in one launch if the engine can do it."""
        memory, reads = self._memory, bool(like.inputs)

        def over(buffers: Sequence[Buffer], op: str) -> Call:
            return Call(
                like.kind, buffers if reads else (), () if reads else buffers, op, like.peer
            )

        if not batch[0].method.native:
            return self._compose(over(batch[0].buffers, batch[0].method.op))
        calls, made = [], []
        for pack in paced(batch):
            whole = (joined if reads else room_for)(pack.buffers, memory)
            calls.append(over([whole], pack.method.op))
            if (flags := self._marked(whole) if pack.method.flagged else None) is not None:
                calls.append(over([flags], "max"))
            made.append((pack, whole, flags))
        self._launch(calls)
        if like.peer in (None, self._rank) if like.op else not reads:
            for pack, whole, flags in paced(made):
                if flags is not None:
                    self._nans.restore(whole, flags)
                unpack(whole, pack.buffers, memory)

    def _run_apart(self, call: Call) -> None:
        """For an engine whose inputs must not overlap its outputs."""
        if (block := shared_block(call, self._rank)) is None:
            return self._run_blocks(call)
        apart = Buffer(self._memory.empty(block.count, block.array.dtype), block.dtype)
        if call.kind == "allgather":
            self._memory.copy(apart.array, block.array)
            self._run_blocks(Call(call.kind, [apart], call.outputs))
        else:
            self._run_blocks(Call(call.kind, call.inputs, [apart], call.op))
            self._memory.copy(block.array, apart.array)

    def _run_blocks(self, call: Call) -> None:
        if call.kind != "reduce_scatter":
            return self._compose(call)
        if self._size == 1:
            return self._memory.copy(call.outputs[0].array, call.inputs[0].array)
        share = as_real(call.outputs[0])
        method = self._abilities.method(call.kind, share.dtype, call.op)
        if not (method.native and share.count):
            op = method.op.removeprefix("f")
            return self._compose(Call(call.kind, call.inputs, call.outputs, op))
        source = joined([as_real(each) for each in paced(call.inputs)], self._memory)
        calls = [Call(call.kind, [source], [share], method.op)]
        if not method.flagged:
            return self._launch(calls)
        flags = Buffer(self._memory.empty(share.count, _BYTE), "uint8")
        self._launch([*calls, Call(call.kind, [self._marked(source)], [flags], "max")])
        self._nans.restore(share, flags)

    def _marked(self, values: Buffer) -> Buffer:
        flags = Buffer(self._memory.empty(values.count, _BYTE), "uint8")
        self._nans.mark(values, flags)
        return flags

    def _compose(self, call: Call) -> None:
        # No rank knows how another's blocks lie, so each that has several joins them in scratch.
        for step in self.collective(call, scattered=False):
            self._launch(calls_of(step))

    def _launch(self, calls: list[Call]) -> None:
        if calls:
            self.engine.launch(calls)
