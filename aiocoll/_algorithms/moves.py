"""Moves bytes between ranks: by a collective of the engine's, or else by sends and receives.

Every rank makes its calls in the order of one schedule, so an engine that runs them one at a time,
blocking in each, cannot deadlock.
"""

from collections.abc import Collection, Iterator, Mapping

from aiocoll._algorithms.arithmetic import Array
from aiocoll._algorithms.memory import Memory
from aiocoll._algorithms.packing import paced
from aiocoll.backend import Buffer, Call


def bytes_of(array: Array) -> Buffer:
    return Buffer(array.view("u1"), "uint8")


def send(array: Array, peer: int) -> Call:
    return Call("send", [bytes_of(array)], peer=peer)


def receive(array: Array, peer: int) -> Call:
    return Call("recv", (), [bytes_of(array)], peer=peer)


class Moves:
    """``native`` names the collectives that may be asked of the engine."""

    def __init__(self, rank: int, size: int, native: Collection[str], memory: Memory) -> None:
        self.rank = rank
        self.size = size
        self.native = native
        self._memory = memory

    def blocks(self, whole: Array) -> dict[int, Array]:
        return dict(enumerate(whole.reshape(self.size, whole.size // self.size)))

    def swap(self, outgoing: Mapping[int, Array], incoming: Mapping[int, Array]) -> list[Call]:
        """In round r, each rank deals with the one whose number adds up with its own to r."""
        rank = self.rank
        calls: list[Call] = []
        for peer in paced(sorted({*outgoing, *incoming}, key=lambda p: (rank + p) % self.size)):
            there, here = outgoing.get(peer), incoming.get(peer)
            if peer == rank:
                self._memory.copy(bytes_of(incoming[rank]).array, bytes_of(outgoing[rank]).array)
                continue
            pair = [send(there, peer)] if there is not None and there.size else []
            pair += [receive(here, peer)] if here is not None and here.size else []
            calls += pair if rank < peer else reversed(pair)
        return calls

    def alltoall(self, source: Array, target: Array) -> list[Call]:
        if "alltoall" in self.native:
            return [Call("alltoall", [bytes_of(source)], [bytes_of(target)])]
        return self.swap(self.blocks(source), self.blocks(target))

    def allgather(self, source: Array, target: Array) -> list[Call]:
        if "allgather" in self.native:
            return [Call("allgather", [bytes_of(source)], [bytes_of(target)])]
        return self.swap(dict.fromkeys(range(self.size), source), self.blocks(target))

    def gather(self, source: Array, target: Array, root: int) -> list[Call]:
        """``target`` is used on the root only."""
        if "gather" in self.native:
            outputs = [bytes_of(target)] if self.rank == root else []
            return [Call("gather", [bytes_of(source)], outputs, peer=root)]
        return self.swap({root: source}, self.blocks(target) if self.rank == root else {})

    def broadcast(self, array: Array, root: int) -> Iterator[list[Call]]:
        """A binomial tree: the number of ranks that have the data doubles in each round."""
        if "broadcast" in self.native:
            buffers = [bytes_of(array)]
            sides = (buffers, []) if self.rank == root else ([], buffers)
            yield [Call("broadcast", *sides, peer=root)]
            return
        place = (self.rank - root) % self.size
        span = 1 << place.bit_length()
        if place:
            yield [receive(array, (self.rank - span // 2) % self.size)]
        calls = []
        while place + span < self.size:
            calls.append(send(array, (self.rank + span) % self.size))
            span *= 2
        if calls:
            yield calls
