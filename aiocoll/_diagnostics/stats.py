"""What one rank has done so far."""

from collections import Counter
from dataclasses import dataclass

from aiocoll.backend import Call, MatchingBackend


@dataclass(frozen=True)
class Stats:
    """Totals since the join."""

    operations: dict[str, int]
    """How many were started, by name."""
    failures: dict[str, int]
    """How many failed, by the name of the error."""
    bytes: int
    """The size of their data: for each, the larger of its input and its output."""
    pending: int
    waited: dict[int, float]
    """For each other rank, the seconds by which it arrived after this one."""


class Tally:
    def __init__(self) -> None:
        self.operations: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.bytes = 0

    def add_call(self, call: Call) -> None:
        given = taken = 0
        for buffer in call.inputs:
            given += buffer.nbytes
        for buffer in call.outputs:
            taken += buffer.nbytes
        self.bytes += given if given > taken else taken

    def stats(self, backend: MatchingBackend, rank: int, pending: int) -> Stats:
        counted = backend.counters()
        operations = self.operations.copy() + Counter(counted.shortcut_calls)
        return Stats(
            dict(operations),
            dict(self.failures),
            self.bytes + counted.shortcut_bytes,
            pending,
            {peer: seconds for peer, seconds in enumerate(counted.waited) if peer != rank},
        )
