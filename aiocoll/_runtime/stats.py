"""What one rank has done so far."""

from collections import Counter
from dataclasses import dataclass

from aiocoll.backend import Call


@dataclass(frozen=True)
class Stats:
    """What `Group.stats` gives: one rank's totals since the join."""

    operations: dict[str, int]
    """How many were started, by name."""
    failures: dict[str, int]
    """How many failed, by the name of the error."""
    bytes: int
    """The size of their data: for each, the larger of its input and its output."""
    pending: int
    """How many have not ended."""
    waited: dict[int, float]
    """For each other rank, the seconds by which it arrived after this one."""


class Tally:
    """The counts of a `Stats`, apart from those that the fast path keeps."""

    def __init__(self) -> None:
        self.operations: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.bytes = 0

    def add_call(self, call: Call) -> None:
        given = taken = 0
        for buffer in call.inputs:
            given += buffer.array.nbytes
        for buffer in call.outputs:
            taken += buffer.array.nbytes
        self.bytes += given if given > taken else taken
