"""Composes each call from what an engine has. No work is done until the launcher runs it.

The calls in a composition depend only on what all ranks are known to agree on. Every rank makes
its calls in the order of one schedule, so an engine that runs them one at a time, blocking in each,
cannot deadlock.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from aiocoll._algorithms.composition import (
    MESSAGES,
    Ahead,
    Composition,
    Last,
    StageQueue,
    Stages,
    in_turn,
)
from aiocoll._algorithms.memory import HALVES, HOST, Array, Memory
from aiocoll._algorithms.packing import CHUNK_BYTES, joined, paced, packs, room_for, unpack
from aiocoll.backend import Backend, Buffer, Call, StreamBackend

COLLECTIVES = frozenset(
    {"allreduce", "reduce", "reduce_scatter", "broadcast", "allgather", "gather", "alltoall"}
)
"""Those that an engine can have. The others, whose sizes vary, are always composed."""

# Below this, summed over the ranks, one rank reduces everything: that takes far fewer messages.
_FUNNEL_BYTES = 256 * 2**10
# What a message between two ranks must hold for a second one to be worth its cost.
_LEAST_SHARE_BYTES = 512 * 2**10
_COMPONENTS = {"complex64": "float32", "complex128": "float64"}


def as_real(buffer: Buffer) -> Buffer:
    """Complex numbers are only ever summed, which works as well on their components."""
    dtype = _COMPONENTS.get(buffer.dtype)
    return buffer if dtype is None else Buffer(buffer.array.view(dtype), dtype)


def as_bytes(buffer: Buffer) -> Buffer:
    return bytes_of(buffer.array)


def _send(array: Array, peer: int | None) -> Call:
    return Call("send", [bytes_of(array)], peer=peer)


def _receive(array: Array, peer: int | None) -> Call:
    return Call("recv", (), [bytes_of(array)], peer=peer)


def bytes_of(array: Array) -> Buffer:
    return Buffer(array.view("u1"), "uint8")


def blocks_of(buffers: Sequence[Buffer], size: int) -> dict[int, Array]:
    """Each rank's block, whether they are in one buffer or in one each."""
    if len(buffers) == 1:
        whole = buffers[0].array
        return dict(enumerate(whole.reshape(size, whole.size // size)))
    return {rank: buffer.array for rank, buffer in enumerate(buffers)}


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

    def stages(self, call: Call, extent: int, *, scattered: bool) -> Stages:
        if call.kind in MESSAGES:
            return [(StageQueue.ENGINE, self.message(call, extent))]
        return [(StageQueue.ENGINE, self.collective(call, scattered=scattered))]

    def collective(self, call: Call, *, scattered: bool) -> Composition:
        """``scattered``: some rank's blocks are in several buffers, so it would have to copy."""
        native = call.kind in self._native and not scattered
        if call.kind in ("allreduce", "reduce"):
            yield from self._reduce(call)
        elif call.kind == "broadcast":
            yield from self._broadcast(call)
        elif call.kind == "reduce_scatter":
            op = self._engine_op(call.kind, call.inputs[0].dtype, call.op) if native else None
            yield from self._native_blocks(call, op) if op else self._reduce_scatter(call)
        elif native:
            yield from self._native_blocks(call, "")
        else:
            yield Last(self._by_messages(call))

    def message(self, call: Call, nbytes: int) -> Composition:
        """A message to oneself has both inputs and outputs. A receive may lack the memory."""
        if call.kind == "send":
            yield Last([_send(joined(call.inputs, HOST).array, call.peer)])
            return
        outputs = call.outputs or [bytes_of(np.empty(nbytes, "u1"))]
        target = room_for(outputs, HOST)
        if call.peer == self._rank:
            target.array.view("u1")[:] = joined(call.inputs, HOST).array.view("u1")
        else:
            step = [_receive(target.array, call.peer)]
            yield step if len(outputs) > 1 else Last(step)
        unpack(target, outputs, HOST)

    def has_own(self, kind: str, dtype: str, op: str) -> bool:
        """Whether the engine itself does the arithmetic of this reduction."""
        return self._engine_op(kind, dtype, op) is not None

    def _engine_op(self, kind: str, dtype: str, op: str) -> str | None:
        dtype = _COMPONENTS.get(dtype, dtype)
        if kind not in self._native:
            return None
        if self._reduces(dtype, op):
            return op
        # A sum that has been rounded to 16 bits may have overflowed where the average would not.
        if op == "avg" and dtype not in HALVES and self._reduces(dtype, "sum"):
            return "sum"
        return None

    def _reduce(self, call: Call) -> Composition:
        if self._size == 1:
            return
        root = call.peer if call.kind == "reduce" else None
        mine = root in (None, self._rank)
        for pack in packs(map(as_real, call.inputs)):
            whole = joined(pack, self._memory)
            op = self._engine_op(call.kind, whole.dtype, call.op)
            if op is None:
                by_moves = self._reduce_by_moves(whole, call.op, root)
                yield from in_turn([by_moves], last=len(call.inputs) == 1)
            else:
                step = [Call(call.kind, [whole], op=op, peer=root)]
                yield Last(step) if op == call.op and len(call.inputs) == 1 else step
                if mine and op != call.op:
                    self._memory.divide(whole.array, self._size)
            if mine:
                unpack(whole, pack, self._memory)

    def _reduce_by_moves(self, buffer: Buffer, op: str, root: int | None) -> Composition:
        """Each element is worked out on one rank only, so all ranks get the same bits."""
        array, size, owner = buffer.array, self._size, root or 0
        width = self._width(array)
        even = 0 if array.nbytes * size <= _FUNNEL_BYTES else array.size - array.size % size
        for at in range(even, array.size, width):
            chunk = array[at : at + width]
            rows = size if self._rank == owner else 0
            table = self._memory.empty(rows * chunk.size, array.dtype)
            yield self._move("gather", chunk, table, owner)
            if self._rank == owner:
                self._memory.combine(table.reshape(size, -1), chunk, buffer.dtype, op)
            if root is None:
                yield from self._spread(chunk, owner)

        combine = functools.partial(self._memory.combine, dtype=buffer.dtype, op=op)
        if even:
            yield from self.reduce_in_shares(array[:even], array[:even], combine, root)

    def reduce_in_shares(
        self,
        source: Array,
        target: Array,
        combine: Callable[[Array, Array], None],
        root: int | None = None,
    ) -> Composition:
        """Chunk by chunk, each rank works out a share by ``combine(rows, share)``, and sends it.

        The next chunk travels meanwhile. The number of ranks must divide that of the elements.
        """
        size = self._size
        half = max(-(-source.size // (2 * size)), _LEAST_SHARE_BYTES // source.itemsize)
        span = size * min(half, self._width(source), source.size // size)
        starts = range(0, source.size, span)
        tables = [self._memory.empty(span, source.dtype) for _ in starts[:2]]
        shares = [self._memory.empty(span // size, target.dtype) for _ in starts[:2]]

        def scatter(index: int) -> list[Call]:
            if not (chunk := source[index * span : (index + 1) * span]).size:
                return []
            return self._move("alltoall", chunk, tables[index % 2][: chunk.size], None)

        yield Ahead(scatter(0))
        yield Ahead(scatter(1))
        for index, at in enumerate(starts):
            chunk = target[at : at + span]
            share = shares[index % 2][: chunk.size // size]
            combine(tables[index % 2][: chunk.size].reshape(size, -1), share)
            calls = self._move("allgather" if root is None else "gather", share, chunk, root)
            yield Last(calls) if at == starts[-1] else Ahead(calls + scatter(index + 2))

    def _reduce_scatter(self, call: Call) -> Composition:
        output = as_real(call.outputs[0])
        array, width = output.array, self._width(output.array)
        blocks = blocks_of([as_real(each) for each in call.inputs], self._size)
        scratch = self._memory.empty(self._size * min(width, array.size), array.dtype)
        for at in range(0, array.size, width):
            chunk = array[at : at + width]
            table = scratch[: self._size * chunk.size].reshape(self._size, -1)
            outgoing = {rank: block[at : at + width] for rank, block in blocks.items()}
            yield self._swap(outgoing, dict(enumerate(table)))
            self._memory.combine(table, chunk, output.dtype, call.op)

    def _broadcast(self, call: Call) -> Composition:
        assert call.peer is not None
        sending, buffers = call.peer == self._rank, call.inputs or call.outputs
        for pack in packs(map(as_bytes, buffers)):
            whole = joined(pack, self._memory) if sending else room_for(pack, self._memory)
            *steps, final = [*self._spread(whole.array, call.peer)] or [[]]
            yield from steps
            yield Last(final) if len(buffers) == 1 else final
            if not sending:
                unpack(whole, pack, self._memory)

    def _native_blocks(self, call: Call, op: str) -> Composition:
        if not call.inputs[0].count:
            return
        convert = as_real if op else as_bytes
        source = joined([convert(each) for each in paced(call.inputs)], self._memory)
        pack = [convert(each) for each in paced(call.outputs)]
        targets = [room_for(pack, self._memory)] if pack else []
        step = [Call(call.kind, [source], targets, op=op, peer=call.peer)]
        yield Last(step) if op == call.op and len(pack) <= 1 else step
        if op != call.op:
            self._memory.divide(targets[0].array, self._size)
        if pack:
            unpack(targets[0], pack, self._memory)

    def _move(self, kind: str, source: Array, target: Array, root: int | None) -> list[Call]:
        """With a root, ``target`` is used there only."""
        outputs = [bytes_of(target)] if root in (None, self._rank) else []
        call = Call(kind, [bytes_of(source)], outputs, peer=root)
        return [call] if kind in self._native else self._by_messages(call)

    def _spread(self, array: Array, root: int) -> Iterator[list[Call]]:
        """A binomial tree: the number of ranks that have the data doubles in each round."""
        rank, size = self._rank, self._size
        if "broadcast" in self._native:
            buffers = [bytes_of(array)]
            sides = (buffers, []) if rank == root else ([], buffers)
            yield [Call("broadcast", *sides, peer=root)]
            return
        place = (rank - root) % size
        if place:
            yield [_receive(array, (rank - 2 ** (place.bit_length() - 1)) % size)]
        spans = (2**power for power in range(place.bit_length(), size.bit_length()))
        if calls := [_send(array, (rank + span) % size) for span in spans if place + span < size]:
            yield calls

    def _by_messages(self, call: Call) -> list[Call]:
        if call.kind in ("allgather", "allgatherv"):
            outgoing = dict.fromkeys(range(self._size), call.inputs[0].array)
        elif call.kind == "gather":
            outgoing = {call.peer or 0: call.inputs[0].array}
        else:
            outgoing = blocks_of(call.inputs, self._size)
        if call.kind == "scatter":
            return self._swap(outgoing, {call.peer or 0: call.outputs[0].array})
        return self._swap(outgoing, blocks_of(call.outputs, self._size))

    def _swap(self, outgoing: Mapping[int, Array], incoming: Mapping[int, Array]) -> list[Call]:
        """In round r, each rank deals with the one whose number adds up with its own to r."""
        rank = self._rank
        calls: list[Call] = []
        for peer in paced(sorted({*outgoing, *incoming}, key=lambda p: (rank + p) % self._size)):
            there, here = outgoing.get(peer), incoming.get(peer)
            if peer == rank:
                self._memory.copy(incoming[rank].view("u1"), outgoing[rank].view("u1"))
                continue
            pair = [_send(there, peer)] if there is not None and there.size else []
            pair += [_receive(here, peer)] if here is not None and here.size else []
            calls += pair if rank < peer else reversed(pair)
        return calls

    def _width(self, array: Array) -> int:
        """How many elements from each rank fit in a scratch buffer."""
        return max(CHUNK_BYTES // (self._size * array.itemsize), 1)
