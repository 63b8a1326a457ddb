"""Plans each call from what an engine has. A plan does no work until the launcher runs it.

The engine calls in a plan depend only on what all ranks are known to agree on.
"""

import functools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from aiocoll._algorithms import moves
from aiocoll._algorithms.arithmetic import COMPONENTS, HALVES, Array, as_real
from aiocoll._algorithms.memory import HOST, Memory
from aiocoll._algorithms.packing import (
    CHUNK_BYTES,
    as_bytes,
    joined,
    paced,
    packs,
    room_for,
    unpack,
)
from aiocoll._algorithms.plan import Last, Plan
from aiocoll.backend import Backend, Buffer, Call, StreamBackend

_REDUCING = frozenset({"allreduce", "reduce", "reduce_scatter"})
COLLECTIVES = _REDUCING | {"broadcast", "allgather", "gather", "alltoall"}
"""Those that an engine can have. The others, whose sizes vary, are always composed."""

# Below this, summed over the ranks, one rank reduces everything: that takes far fewer messages.
_FUNNEL_BYTES = 256 * 2**10


class Composer:
    """``native`` names the collectives that may be asked of the engine."""

    def __init__(
        self,
        rank: int,
        size: int,
        engine: type[Backend] | StreamBackend,
        native: Collection[str],
        memory: Memory = HOST,
    ) -> None:
        self._rank = rank
        self._size = size
        self._native = native
        self._reduces = functools.cache(engine.reduces)
        self._memory = memory
        self._moves = moves.Moves(rank, size, native, memory)

    def _is_native(self, call: Call) -> bool:
        """Whether the engine's own collective does all of it."""
        return call.kind in self._native and (
            call.kind not in _REDUCING
            or all(self._engine_op(call.kind, each.dtype, call.op) for each in call.inputs)
        )

    def collective(self, call: Call, *, scattered: bool) -> Plan:
        """``scattered``: some rank's blocks are in several buffers, so it would have to copy."""
        if call.kind in ("allreduce", "reduce"):
            yield from self._reduce(call)
        elif call.kind == "broadcast":
            yield from self._broadcast(call)
        elif not scattered and self._is_native(call):
            yield from self._native_blocks(call)
        elif call.kind == "reduce_scatter":
            yield from self._reduce_scatter(call)
        else:
            yield Last(self._swap(call))

    def message(self, call: Call, nbytes: int) -> Plan:
        """A message to oneself has both inputs and an output. A receive may lack the memory."""
        assert call.peer is not None
        if call.kind == "send":
            yield Last([moves.send(joined(call.inputs, HOST).array, call.peer)])
            return
        target = call.outputs[0].array if call.outputs else np.empty(nbytes, "u1")
        if call.peer == self._rank:
            target.view("u1")[:] = joined(call.inputs, HOST).array.view("u1")
        else:
            yield Last([moves.receive(target, call.peer)])

    def _engine_op(self, kind: str, dtype: str, op: str) -> str | None:
        dtype = COMPONENTS.get(dtype, dtype)
        if kind not in self._native:
            return None
        if self._reduces(dtype, op):
            return op
        # A sum that has been rounded to 16 bits may have overflowed where the average would not.
        if op == "avg" and dtype not in HALVES and self._reduces(dtype, "sum"):
            return "sum"
        return None

    def _reduce(self, call: Call) -> Plan:
        if self._size == 1:
            return
        root = call.peer if call.kind == "reduce" else None
        mine = root in (None, self._rank)
        for pack in packs(map(as_real, call.inputs)):
            whole = joined(pack, self._memory)
            op = self._engine_op(call.kind, whole.dtype, call.op)
            if op is None:
                yield from self._reduce_by_moves(whole, call.op, root)
            else:
                step = [Call(call.kind, [whole], op=op, peer=root)]
                yield Last(step) if op == call.op and len(call.inputs) == 1 else step
                if mine and op != call.op:
                    self._memory.divide(whole.array, self._size)
            if mine:
                unpack(whole, pack, self._memory)

    def _reduce_by_moves(self, buffer: Buffer, op: str, root: int | None) -> Iterator[list[Call]]:
        """Each element is worked out on one rank only, so all ranks get the same bits."""
        array, size = buffer.array, self._size
        width = self._width(array)
        even = 0 if array.nbytes * size <= _FUNNEL_BYTES else array.size - array.size % size
        table = self._memory.empty(min(even, size * width), array.dtype)
        share = self._memory.empty(table.size // size, array.dtype)
        for at in range(0, even, size * width):
            chunk = array[at : min(at + size * width, even)]
            table, share = table[: chunk.size], share[: chunk.size // size]
            yield self._moves.alltoall(chunk, table)
            self._memory.combine(table.reshape(size, -1), share, buffer.dtype, op)
            if root is None:
                yield self._moves.allgather(share, chunk)
            else:
                yield self._moves.gather(share, chunk, root)

        owner = root or 0
        for at in range(even, array.size, width):
            chunk = array[at : at + width]
            rows = size if self._rank == owner else 0
            table = self._memory.empty(rows * chunk.size, array.dtype)
            yield self._moves.gather(chunk, table, owner)
            if self._rank == owner:
                self._memory.combine(table.reshape(size, -1), chunk, buffer.dtype, op)
            if root is None:
                yield from self._moves.broadcast(chunk, owner)

    def _reduce_scatter(self, call: Call) -> Plan:
        output = as_real(call.outputs[0])
        array, width = output.array, self._width(output.array)
        blocks = self._blocks([as_real(each) for each in call.inputs])
        scratch = self._memory.empty(self._size * min(width, array.size), array.dtype)
        for at in range(0, array.size, width):
            chunk = array[at : at + width]
            table = scratch[: self._size * chunk.size]
            outgoing = {rank: block[at : at + width] for rank, block in blocks.items()}
            yield self._moves.swap(outgoing, self._moves.blocks(table))
            self._memory.combine(table.reshape(self._size, -1), chunk, output.dtype, call.op)

    def _broadcast(self, call: Call) -> Plan:
        assert call.peer is not None
        sending, buffers = call.peer == self._rank, call.inputs or call.outputs
        for pack in packs(map(as_bytes, buffers)):
            whole = joined(pack, self._memory) if sending else room_for(pack, self._memory)
            for step in self._moves.broadcast(whole.array, call.peer):
                yield Last(step) if len(buffers) == 1 and "broadcast" in self._native else step
            if not sending:
                unpack(whole, pack, self._memory)

    def _native_blocks(self, call: Call) -> Plan:
        if not call.inputs[0].count:
            return
        op, convert = "", as_bytes
        if call.kind == "reduce_scatter":
            op, convert = self._engine_op(call.kind, call.inputs[0].dtype, call.op) or "", as_real
        source = joined([convert(each) for each in paced(call.inputs)], self._memory)
        pack = [convert(each) for each in paced(call.outputs)]
        targets = [room_for(pack, self._memory)] if pack else []
        step = [Call(call.kind, [source], targets, op=op, peer=call.peer)]
        yield Last(step) if op == call.op and len(pack) <= 1 else step
        if op != call.op:
            self._memory.divide(targets[0].array, self._size)
        unpack(targets[0], pack, self._memory)

    def _swap(self, call: Call) -> list[Call]:
        if call.kind in ("allgather", "allgatherv"):
            outgoing = dict.fromkeys(range(self._size), call.inputs[0].array)
        elif call.kind == "gather":
            outgoing = {call.peer or 0: call.inputs[0].array}
        else:
            outgoing = self._blocks(call.inputs)
        if call.kind == "scatter":
            return self._moves.swap(outgoing, {call.peer or 0: call.outputs[0].array})
        return self._moves.swap(outgoing, self._blocks(call.outputs))

    def _blocks(self, buffers: Sequence[Buffer]) -> dict[int, Array]:
        if len(buffers) == 1:
            return self._moves.blocks(buffers[0].array)
        return {rank: buffer.array for rank, buffer in enumerate(buffers)}

    def _width(self, array: Array) -> int:
        """How many elements from each rank fit in a scratch buffer."""
        return max(CHUNK_BYTES // (self._size * array.itemsize), 1)
