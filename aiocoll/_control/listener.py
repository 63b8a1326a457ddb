"""What a control channel tells the rest of its rank."""

from collections.abc import Sequence
from typing import Protocol


class ControlListener(Protocol):
    """Receives a channel's events: on the reactor, in order, never from inside a send."""

    def peer_closed(self, rank: int) -> None:
        """A rank closed cleanly. What it sent to the hub came first."""

    def peers_lost(self, ranks: Sequence[int]) -> None:
        """Ranks died, aborted, or were silent for the heartbeat timeout."""

    def evicted(self) -> None:
        """The others gave this rank up. Nothing follows."""

    def hub_changed(self, hub: int) -> None:
        """Follows the old hub's departure. Nothing sent before this call reaches the new hub."""

    def from_rank(self, rank: int, data: bytes) -> None:
        """On the hub: a rank called ``send_to_hub``."""

    def from_hub(self, data: bytes) -> None:
        """The hub called ``send_from_hub``."""

    def asked(self, data: bytes) -> bool:
        """Another rank called ``ask``."""

    def report(self) -> list[tuple[str, float, list[int]]]:
        """For ``aiocoll status``: operations, how long each has waited, and for which ranks."""
