"""Processes that wait to be admitted to running groups, as a state machine with no I/O."""

from collections import Counter
from collections.abc import Callable

from aiocoll._control.transport.messages import (
    Admission,
    Admit,
    Apply,
    Joiners,
    Message,
    Recruits,
    Released,
    Waiting,
    Watch,
    Withdraw,
)

# One message, and the peers that get it.
Reply = tuple[list[bytes], Message]


class Waitlist:
    """A queue for each name. A group first reserves its newcomers, and later admits them."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._waiting: dict[bytes, tuple[float, Apply]] = {}
        self._watchers: dict[bytes, Watch] = {}
        self._reserved: dict[bytes, list[bytes]] = {}  # By the peer that reserved them.

    def counts(self) -> dict[str, int]:
        return dict(Counter(each.name for _, each in self._waiting.values()))

    def reserved_by(self, peer: bytes) -> list[bytes]:
        return self._reserved.get(peer, [])

    def receive(self, peer: bytes, message: Message) -> list[Reply]:
        if isinstance(message, Withdraw):
            return [([peer], Released([])), *self.disconnected(peer)] if self._has(peer) else []
        if isinstance(message, Admit) and peer in self._reserved:
            first = len(message.parents)
            if first + len(self._reserved[peer]) != len(message.roster.ports):
                return self.disconnected(peer)
            joiners = self._reserved.pop(peer)
            admissions: list[Reply] = [
                ([joiner], Admission(message.roster, message.parents, first + place))
                for place, joiner in enumerate(joiners)
            ]
            return [*admissions, ([peer], Released([]))]
        if self._has(peer):
            return []
        if isinstance(message, Apply):
            self._waiting[peer] = (self._clock() - message.waited, message)
            return [([peer], Waiting([])), *self._review(message.name)]
        if isinstance(message, Watch):
            self._watchers[peer] = message
            return self._review(message.name)
        return []

    def disconnected(self, peer: bytes) -> list[Reply]:
        self._watchers.pop(peer, None)
        if peer in self._waiting:
            return self._review(self._waiting.pop(peer)[1].name)
        if peer in self._reserved:
            # The group may be calling their ports, so they must close those and apply again.
            return [(self._reserved.pop(peer), Released([]))]
        return []

    def _has(self, peer: bytes) -> bool:
        return peer in self._waiting or peer in self._watchers or peer in self._reserved

    def _review(self, name: str) -> list[Reply]:
        watchers = [peer for peer, watch in self._watchers.items() if watch.name == name]
        if not watchers:
            return []
        queue = [peer for peer, (_, each) in self._waiting.items() if each.name == name]
        queue.sort(key=lambda peer: self._waiting[peer][0])
        replies: list[Reply] = []
        for peer in list(watchers):
            count = self._watchers[peer].count
            if 0 < count <= len(queue):
                watchers.remove(peer)
                del self._watchers[peer]
                self._reserved[peer], queue = queue[:count], queue[count:]
                chosen = [self._waiting.pop(joiner)[1] for joiner in self._reserved[peer]]
                replies.append(([peer], Recruits(chosen)))
        return [*replies, (watchers, Joiners(len(queue)))] if watchers else replies
