"""Lets any host backend serve CUDA arrays, in chunks that pass through pinned memory."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from msgspec import Struct

from aiocoll._algorithms.compose import COLLECTIVES
from aiocoll._algorithms.composition import MESSAGES
from aiocoll._algorithms.memory import Array
from aiocoll._core.call_keys import internal_key
from aiocoll._core.future import WATCH
from aiocoll._core.outcomes import Received
from aiocoll._cuda.completing import BlockingEngine, Completion
from aiocoll._cuda.memory import SLAB_BYTES, aligned
from aiocoll._cuda.view import DeviceView
from aiocoll._cuda.workspace import FUSED
from aiocoll._log.endpoint import Log
from aiocoll.backend import Buffer, Call, Context, Done, Outcome

_KEY = internal_key(-1)  # The key or tag of every chunk.
_SLOTS = 4
SLOT_BYTES: Final = SLAB_BYTES // _SLOTS
_ALIGNMENT = 16
_MAX_PARTS = 1024

_Places = list[tuple[DeviceView, Array]]
"""Parts of device buffers, each with its place in a slot."""


class StagingError(RuntimeError):
    """The log ended a chunk with ``outcome``, such as `Lost` or `Gone`."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(f"staging through host memory ended with {outcome!r}")
        self.outcome = outcome


class _Chunk(Struct, eq=False):
    """One host call. Each of its buffers is a list of device buffers, laid end to end."""

    like: Call
    inputs: list[list[Buffer]]
    outputs: list[list[Buffer]]


class StagingEngine(BlockingEngine):
    """An engine on the group's log. While some chunks move there, others are copied."""

    operations = ("send", "recv", *sorted(COLLECTIVES))
    in_place = True  # A chunk writes only the stretch that it has read.

    @classmethod
    def reduces(cls, dtype: str, op: str) -> bool:
        return True

    def __init__(self, context: Context, log: Log) -> None:
        super().__init__(context)
        self._endpoint = log.native

    def launch(self, calls: Sequence[Call]) -> None:
        # The calls come in an order that lets them block, so a few at a time cannot deadlock.
        submitted: deque[tuple[Completion, _Places]] = deque()
        with self._memory.slab() as slab:
            slots = itertools.cycle(slab.reshape(_SLOTS, SLOT_BYTES))
            for chunk in _cut(calls, self.context.world_size):
                if len(submitted) == _SLOTS:
                    self._complete(*submitted.popleft())
                submitted.append(self._submit(chunk, next(slots)))
            while submitted:
                self._complete(*submitted.popleft())

    def close(self, *, abort: bool) -> None:
        """The log is its group's to close."""

    def _submit(self, chunk: _Chunk, slot: Array) -> tuple[Completion, _Places]:
        """Also returns the copies to the device that are to follow."""
        like = chunk.like
        inputs, sources, slot = _lay_out(chunk.inputs, slot)
        outputs, results, _ = _lay_out(chunk.outputs, slot)
        for part, place in sources:
            self._memory.copy(place, part)
        self._memory.drain()  # Also for the copies out of this slot, when it was last used.
        if like.kind == "allreduce" or (like.kind == "reduce" and like.peer == self.context.rank):
            results = sources
        first = (chunk.inputs or chunk.outputs or [[]])[0]
        signature = f"staged chunk of {first[0].nbytes if first else 0} bytes"
        completion = Completion()
        call = Call(like.kind, inputs, outputs, like.op, like.peer, _KEY, signature, completion)
        if (outcome := self._endpoint.poll(self._endpoint.submit(call, None), WATCH)) is not None:
            completion(outcome)
        return completion, results

    def _complete(self, completion: Completion, results: _Places) -> None:
        if not isinstance(outcome := self._outcome(completion), Done | Received):
            raise StagingError(outcome)
        for part, place in results:
            self._memory.copy(part, place)


def _lay_out(buffers: list[list[Buffer]], room: Array) -> tuple[list[Buffer], _Places, Array]:
    """The host's buffers, each device part with its place in them, and the room that is left."""
    laid, places = [], []
    for parts in buffers:
        nbytes = sum(part.nbytes for part in parts)
        whole = room[:nbytes].view(parts[0].array.dtype)
        laid.append(Buffer(whole, parts[0].dtype))
        rows = whole.reshape(len(parts), -1)
        places += [(part.array, row) for part, row in zip(parts, rows, strict=True)]
        room = room[aligned(nbytes, _ALIGNMENT) :]
    return laid, places, room


def _cut(calls: Sequence[Call], size: int) -> Iterator[_Chunk]:
    """Where the cuts fall depends only on what all ranks agree on."""
    for (kind, _, _), alike in itertools.groupby(calls, lambda c: (c.kind, c.op, c.peer)):
        if kind in FUSED:
            yield from _cut_flat(list(alike))
            continue
        for call in alike:
            yield from _cut_flat([call]) if kind in MESSAGES else _cut_blocks(call, size)


def _cut_flat(calls: Sequence[Call]) -> Iterator[_Chunk]:
    like = calls[0]
    for parts in _slotfuls(buffer for call in calls for buffer in (*call.inputs, *call.outputs)):
        yield _Chunk(like, parts, []) if like.inputs else _Chunk(like, [], parts)


def _slotfuls(buffers: Iterable[Buffer]) -> Iterator[list[list[Buffer]]]:
    parts: list[list[Buffer]] = []
    room = SLOT_BYTES
    for buffer in buffers:
        rest = buffer.array
        while rest.size:
            part = rest[: room // rest.itemsize]
            parts.append([Buffer(part, buffer.dtype)])
            rest, room = rest[part.size :], room - aligned(part.nbytes, _ALIGNMENT)
            if not room or len(parts) == _MAX_PARTS:
                yield parts
                parts, room = [], SLOT_BYTES
    if parts:
        yield parts


def _cut_blocks(call: Call, size: int) -> Iterator[_Chunk]:
    """A chunk holds the same stretch of every rank's block."""
    blocks_in = size if call.kind in ("reduce_scatter", "alltoall") else 1
    blocks_out = 1 if call.kind == "reduce_scatter" else size
    source = call.inputs[0].array
    share = SLOT_BYTES // (blocks_in + blocks_out) // _ALIGNMENT * _ALIGNMENT
    width = share // source.itemsize

    def stretch(buffers: Sequence[Buffer], blocks: int, at: int) -> list[list[Buffer]]:
        return [
            [Buffer(row[at : at + width], each.dtype) for row in each.array.reshape(blocks, -1)]
            for each in buffers
        ]

    for at in range(0, source.size // blocks_in, width):
        inputs, outputs = stretch(call.inputs, blocks_in, at), stretch(call.outputs, blocks_out, at)
        yield _Chunk(call, inputs, outputs)
