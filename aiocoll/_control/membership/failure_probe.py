"""How a hub tells spokes that died from spokes that gave it up. No I/O."""

from collections.abc import Collection
from typing import NamedTuple


class Finding(NamedTuple):
    """What follows from an answer: who is lost, whom to ask next, or that the hub steps down."""

    lost: list[int] = []  # noqa: RUF012
    ask: int | None = None
    deposed: bool = False


class FailureProbe:
    """The spokes that a hub has called back because their links ended.

    A hub that wakes from a freeze sees the same as if every spoke had died, so it asks.
    It steps down only when no spoke still follows it: one that was cut off cannot depose it.
    """

    def __init__(self) -> None:
        self.asked: set[int] = set()
        self.deserters: set[int] = set()
        self.queued: set[int] = set()  # To be asked when fewer calls are open.

    def forget(self, rank: int) -> None:
        self.asked.discard(rank)
        self.deserters.discard(rank)
        self.queued.discard(rank)

    def answered(self, rank: int, deserted: bool, linked: Collection[int]) -> Finding:
        """``linked`` are the spokes whose own links still seem to be up."""
        self.asked.discard(rank)
        if deserted:
            self.deserters.add(rank)
        elif rank in linked:
            return Finding(lost=sorted(self.deserters))
        lost = [] if deserted else [rank]
        if self.asked or self.queued or not self.deserters:
            return Finding(lost)
        witness = min(set(linked) - self.deserters, default=None)
        return Finding(lost, ask=witness, deposed=witness is None)
