"""Composes calls in two levels: within each host, and between the hosts' leaders.

A collective has three stages. A host's ranks bring their data to its leader, the leaders run the
collective among themselves, and each hands the result out. So no byte crosses to a host twice.

A call with a ``key`` is for the host's own log. Of the others, a collective is for the leaders'
engine, and its root is a host's number. Every other ``peer`` is a rank of the group.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate

import numpy as np

from aiocoll import _native
from aiocoll._algorithms.compose import Composer, as_bytes, blocks_of, bytes_of
from aiocoll._algorithms.composition import (
    MESSAGES,
    Composition,
    Last,
    StageQueue,
    Stages,
    calls_of,
    in_turn,
)
from aiocoll._algorithms.memory import HALVES, HOST, Array
from aiocoll._algorithms.packing import joined, paced, packs, unpack
from aiocoll._algorithms.topology import Topology
from aiocoll.backend import Backend, Buffer, Call


class TwoLevels:
    """``native`` names the collectives that may be asked of the leaders' engine."""

    def __init__(self, topology: Topology, engine: type[Backend], native: Collection[str]) -> None:
        self._topology = topology
        self._rank, self._size, self._hosts = topology.rank, topology.size, len(topology.members)
        self._host, self._leader = topology.host_of(topology.rank), topology.neighbours[0]
        self._leads = self._rank == self._leader
        self._alone = len(topology.neighbours) == 1
        self._in_host_order = [rank for ranks in topology.members for rank in ranks]
        self._direct = Composer(topology.rank, topology.size, engine, ())
        self._leaders = Composer(self._host, self._hosts, engine, native)

    def stages(self, call: Call, extent: int, *, scattered: bool) -> Stages:
        if call.kind in MESSAGES:
            queue = (
                StageQueue.NEARBY if self._topology.is_neighbour(call.peer) else StageQueue.ENGINE
            )
            return [(queue, self._directly(self._direct.message(call, extent), queue))]
        if call.kind in ("allreduce", "reduce"):
            compositions = self._reduce(call)
        elif call.kind == "broadcast":
            compositions = self._broadcast(call)
        elif call.kind in ("allgather", "allgatherv"):
            compositions = self._allgather(call)
        elif call.kind == "reduce_scatter":
            compositions = self._reduce_scatter(call)
        else:  # Each block has one reader, so a detour by the leaders would save nothing.
            composition = self._direct.collective(call, scattered=scattered)
            return [(StageQueue.ENGINE, self._directly(composition, StageQueue.ENGINE))]
        inward, between, outward = compositions
        among_leaders = self._to_leaders(between) if self._leads else iter(())
        return [
            (StageQueue.INWARD, inward),
            (StageQueue.ENGINE, among_leaders),
            (StageQueue.OUTWARD, outward),
        ]

    def _reduce(self, call: Call) -> tuple[Composition, Composition, Composition]:
        root = call.peer if call.kind == "reduce" else None
        root_host = None if root is None else self._topology.host_of(root)
        op = "sum" if call.op == "avg" else call.op
        grouped: list[tuple[list[Buffer], Buffer]] = []  # Each pack, and one buffer for it.
        sums: list[Buffer] = []

        def inward() -> Composition:
            grouped.extend((pack, joined(pack, HOST)) for pack in packs(call.inputs))
            for _, whole in grouped:
                if _rounds(whole, op):
                    sums.append(self._widened(whole))
                elif self._leads and root not in (None, self._rank):  # Its input must not change.
                    sums.append(Buffer(whole.array.copy(), whole.dtype))
                else:
                    sums.append(whole)
            yield from self._reduce_here(sums, op)

        def across(whole: Buffer, total: Buffer) -> Composition:
            if root is not None or total.dtype == whole.dtype:
                each = Call(call.kind, [total], op=op, peer=root_host)
                yield from self._across(each)
                return
            # Only the partial sums need 32 bits, so the results travel back in 16. Each lands in
            # memory whose sums have been sent.
            results = total.array.view(whole.array.dtype)[: total.count]

            def combine(rows: Array, share: Array) -> None:
                HOST.combine(rows, wide := np.empty(share.size, np.float32), "float32", op)
                self._conclude(Buffer(wide, "float32"), Buffer(share, whole.dtype), call.op)

            yield from self._leaders.reduce_in_shares(total.array, results, combine)

        def between() -> Composition:
            pairs = zip(grouped, sums, strict=True)
            yield from in_turn([across(whole, total) for (_, whole), total in pairs])

        def outward() -> Composition:
            if root_host not in (None, self._host):
                return
            wholes = [whole for _, whole in grouped]
            for index, total in enumerate(sums if self._leads else ()):
                whole = wholes[index]
                if root not in (None, self._rank):
                    wholes[index] = whole = Buffer(np.empty_like(whole.array), whole.dtype)
                if root is not None or total.dtype == whole.dtype:
                    self._conclude(total, whole, call.op)
                else:
                    whole.array[:] = total.array.view(whole.array.dtype)[: whole.count]
            if root is None:
                step = self._spread_here(wholes, self._leader, StageQueue.OUTWARD)
            elif root == self._leader or self._rank not in (root, self._leader):
                step = []
            else:
                kind, peer = ("send", root) if self._leads else ("recv", self._leader)
                step = [_message(kind, whole.array, peer, StageQueue.OUTWARD) for whole in wholes]
            if root not in (None, self._rank) or all(len(pack) == 1 for pack, _ in grouped):
                yield Last(step)
                return
            yield step
            for pack, whole in grouped:
                unpack(whole, pack, HOST)

        return inward(), between(), outward()

    def _broadcast(self, call: Call) -> tuple[Composition, Composition, Composition]:
        assert call.peer is not None
        root, buffers = call.peer, call.inputs or call.outputs
        source = self._topology.host_of(root)
        is_here = source == self._host

        def here(wanted: bool, sender: int, queue: StageQueue) -> Composition:
            if wanted:
                yield Last(self._spread_here(buffers, sender, queue))

        each = _one_way("broadcast", buffers, is_here, source)
        # A leader that has the data need not wait for its neighbours before it sends.
        early = is_here and root != self._leader
        return (
            here(early, root, StageQueue.INWARD),
            self._across(each),
            here(not early, self._leader, StageQueue.OUTWARD),
        )

    def _allgather(self, call: Call) -> tuple[Composition, Composition, Composition]:
        own = call.inputs[0].array.view("u1")
        blocks = {r: b.view("u1") for r, b in blocks_of(call.outputs, self._size).items()}
        sizes = [sum(blocks[rank].size for rank in ranks) for ranks in self._topology.members]
        ours = table = np.empty(0, "u1")

        def inward() -> Composition:
            nonlocal ours
            if not self._leads:
                yield Last(
                    [_message("send", own, self._leader, StageQueue.INWARD)] if own.size else []
                )
                return
            others = self._topology.neighbours[1:]
            ours = np.empty(sizes[self._host], "u1")
            first, *rest = _cut(ours, [blocks[rank].size for rank in (self._rank, *others)])
            first[:] = own
            pairs = zip(rest, others, strict=True)
            yield Last(
                [_message("recv", part, r, StageQueue.INWARD) for part, r in pairs if part.size]
            )

        def between() -> Composition:
            nonlocal table
            table = np.empty(sum(sizes), "u1")
            if len(set(sizes)) == 1:
                each = Call("allgather", [bytes_of(ours)], [bytes_of(table)])
            else:
                each = Call("allgatherv", [bytes_of(ours)], [*map(bytes_of, _cut(table, sizes))])
            yield from self._across(each)

        def outward() -> Composition:
            outputs = [bytes_of(blocks[rank]) for rank in paced(self._in_host_order)]
            if self._leads:
                unpack(bytes_of(table), outputs, HOST)
                outputs = [bytes_of(table)]
            yield Last(self._spread_here(outputs, self._leader, StageQueue.OUTWARD))

        return inward(), between(), outward()

    def _reduce_scatter(self, call: Call) -> tuple[Composition, Composition, Composition]:
        output, neighbours = call.outputs[0], self._topology.neighbours
        if not output.count:
            return iter(()), iter(()), iter(())
        op = "sum" if call.op == "avg" else call.op
        wide = _rounds(output, op)
        dtype, held_as = ("float32", "f4") if wide else (output.dtype, output.array.dtype)
        table = ours = partial = np.empty(0, held_as)

        def inward() -> Composition:
            nonlocal table
            blocks = blocks_of(call.inputs, self._size)
            rows = [blocks[rank] for rank in self._in_host_order]
            if wide or self._leads:
                table = np.empty(self._size * output.count, held_as)
                copies = list(table.reshape(self._size, -1))
                for copy, row in paced(zip(copies, rows, strict=True)):
                    _native.convert(row, copy, output.dtype) if wide else HOST.copy(copy, row)
                rows = copies
            yield from self._reduce_here([Buffer(row, dtype) for row in paced(rows)], op)

        def between() -> Composition:
            nonlocal ours, partial
            ours = np.empty(len(neighbours) * output.count, held_as)
            counts = [len(ranks) * output.count for ranks in self._topology.members]
            if len(set(counts)) == 1 and self._leaders.has_own(call.kind, dtype, op):
                each = Call(call.kind, [Buffer(table, dtype)], [Buffer(ours, dtype)], op)
            else:
                partial = np.empty((self._hosts, ours.size), held_as)
                parts = [*map(bytes_of, _cut(table, counts))]
                each = Call("alltoallv", parts, [*map(bytes_of, partial)])
            yield from self._across(each)

        def outward() -> Composition:
            if not self._leads:
                yield Last([_message("recv", output.array, self._leader, StageQueue.OUTWARD)])
                return
            if partial.size:
                HOST.combine(partial, ours, dtype, op)
            results = np.empty(ours.size, output.array.dtype) if wide else ours
            self._conclude(Buffer(ours, dtype), Buffer(results, output.dtype), call.op)
            output.array[:], *rest = results.reshape(len(neighbours), -1)
            pairs = zip(rest, neighbours[1:], strict=True)
            yield Last([_message("send", part, rank, StageQueue.OUTWARD) for part, rank in pairs])

        return inward(), between(), outward()

    def _across(self, call: Call) -> Composition:
        return self._leaders.collective(call, scattered=False)

    def _widened(self, halves: Buffer) -> Buffer:
        """A copy in float32, with zeros added until the hosts can share it equally."""
        array = np.empty(halves.count + -halves.count % self._hosts, np.float32)
        _native.convert(halves.array, array[: halves.count], halves.dtype)
        array[halves.count :] = 0
        return Buffer(array, "float32")

    def _conclude(self, total: Buffer, result: Buffer, op: str) -> None:
        """Divide for an average, and round once. The two may be the same memory."""
        array = total.array[: result.count]
        if op == "avg":
            HOST.divide(array, self._size)
        if total.dtype != result.dtype:
            _native.convert(array, result.array, result.dtype)
        elif total.array is not result.array:
            result.array[:] = array

    def _reduce_here(self, buffers: Sequence[Buffer], op: str) -> Composition:
        if buffers and not self._alone:
            yield Last([Call("reduce", buffers, (), op, self._leader, StageQueue.INWARD.value)])

    def _spread_here(self, buffers: Sequence[Buffer], sender: int, queue: StageQueue) -> list[Call]:
        buffers = [as_bytes(buffer) for buffer in paced(buffers) if buffer.count]
        if self._alone or not buffers:
            return []
        return [_one_way("broadcast", buffers, sender == self._rank, sender, queue.value)]

    def _directly(self, composition: Composition, queue: StageQueue) -> Composition:
        """Give the messages within this host to its log."""
        for step in composition:
            for call in calls_of(step):
                if self._topology.is_neighbour(call.peer):
                    call.key = queue.value
            yield step

    def _to_leaders(self, composition: Composition) -> Composition:
        """Address the messages between hosts to their leaders."""
        for step in composition:
            for call in calls_of(step):
                if call.kind in MESSAGES and call.peer is not None:
                    call.peer = self._topology.leaders[call.peer]
            yield step


def _rounds(buffer: Buffer, op: str) -> bool:
    """Whether partial results have to be kept in float32. Min and max round nothing."""
    return buffer.dtype in HALVES and op in ("sum", "prod")


def _one_way(
    kind: str, buffers: Sequence[Buffer], sends: bool, peer: int, key: bytes = b""
) -> Call:
    return Call(kind, buffers if sends else (), () if sends else buffers, peer=peer, key=key)


def _message(kind: str, array: Array, peer: int, queue: StageQueue) -> Call:
    return _one_way(kind, [bytes_of(array)], kind == "send", peer, queue.value)


def _cut(array: Array, counts: Iterable[int]) -> list[Array]:
    return np.split(array, list(accumulate(counts))[:-1])
