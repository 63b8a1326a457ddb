"""What one rank has done so far."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aiocoll.backend import Call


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

    def stats(
        self,
        waited: Sequence[float],
        calls: Mapping[str, int],
        nbytes: int,
        rank: int,
        pending: int,
    ) -> Stats:
        """``calls`` and ``nbytes`` are those of the fast path."""
        return Stats(
            operations=dict(self.operations + Counter(calls)),
            failures=dict(self.failures),
            bytes=self.bytes + nbytes,
            pending=pending,
            waited={peer: seconds for peer, seconds in enumerate(waited) if peer != rank},
        )
