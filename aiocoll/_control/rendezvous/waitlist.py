"""Processes that wait to be admitted to running groups, as a state machine with no I/O."""

import time
from collections import Counter
from collections.abc import Callable, Container

from aiocoll._control import labels
from aiocoll._control.transport import messages as msg

# One message, and the peers that get it.
Reply = tuple[list[bytes], msg.Message]


class Waitlist:
    """A queue for each name. A group first reserves its newcomers, and later admits them.

    ``on_taken`` is told of each peer that it takes out of a queue, to reserve or to refuse it.
    """

    def __init__(self, on_taken: Callable[[bytes], object]) -> None:
        self._on_taken = on_taken
        self._waiting: dict[bytes, tuple[float, msg.Apply]] = {}  # Since when, and for what.
        self._watchers: dict[bytes, msg.Watch] = {}
        self.reserved: dict[bytes, list[bytes]] = {}  # By the peer that reserved them.

    def counts(self, without: Container[bytes]) -> dict[str, int]:
        waiting = self._waiting.items()
        return dict(Counter(each.name for peer, (_, each) in waiting if peer not in without))

    def receive(self, peer: bytes, message: msg.Message) -> list[Reply]:
        if isinstance(message, msg.Withdraw):
            return [([peer], msg.Released([])), *self.disconnected(peer)] if self._has(peer) else []
        if isinstance(message, msg.Admission) and peer in self.reserved:
            roster, parents = message.roster, message.parents
            if len(parents) + len(self.reserved[peer]) != len(roster.ports):
                return self.disconnected(peer)
            joiners = enumerate(self.reserved.pop(peer), len(parents))
            admissions = (([each], msg.Admission(roster, parents, rank)) for rank, each in joiners)
            return [*admissions, ([peer], msg.Released([]))]
        if self._has(peer):
            return []
        if isinstance(message, msg.Apply):
            self._waiting[peer] = (time.monotonic() - message.waited, message)
            return [([peer], msg.Waiting([])), *self._review(message.name)]
        if isinstance(message, msg.Watch):
            self._watchers[peer] = message
            return self._review(message.name)
        return []

    def disconnected(self, peer: bytes) -> list[Reply]:
        self._watchers.pop(peer, None)
        if peer in self._waiting:
            return self.remove([peer])
        if peer in self.reserved:
            # The group may be calling their ports, so they must close those and apply again.
            return [(self.reserved.pop(peer), msg.Released([]))]
        return []

    def remove(self, peers: list[bytes]) -> list[Reply]:
        """Take those of these that wait out of their queues."""
        names = {self._waiting.pop(peer)[1].name for peer in peers if peer in self._waiting}
        return [reply for name in names for reply in self._review(name)]

    def _has(self, peer: bytes) -> bool:
        return peer in self._waiting or peer in self._watchers or peer in self.reserved

    def _take(self, peer: bytes) -> msg.Apply:
        self._on_taken(peer)
        return self._waiting.pop(peer)[1]

    def _review(self, name: str) -> list[Reply]:
        watchers = [peer for peer, watch in self._watchers.items() if watch.name == name]
        if not watchers:
            return []
        queue = [peer for peer, (_, each) in self._waiting.items() if each.name == name]
        queue.sort(key=lambda peer: self._waiting[peer][0])
        replies: list[Reply] = []
        for peer in list(watchers):
            count, taken = self._watchers[peer].count, self._watchers[peer].taken
            if count:
                replies += self._refuse_duplicates(queue, taken)
            if 0 < count <= len(queue):
                watchers.remove(peer)
                del self._watchers[peer]
                self.reserved[peer], queue = queue[:count], queue[count:]
                chosen = [self._take(joiner) for joiner in self.reserved[peer]]
                replies.append(([peer], msg.Recruits(labels.settle(chosen, taken))))
        return [*replies, (watchers, msg.Joiners(len(queue)))] if watchers else replies

    def _refuse_duplicates(self, queue: list[bytes], taken: list[bytes]) -> list[Reply]:
        """Take out of the queue those whose label a member or an earlier newcomer has."""
        holders = dict.fromkeys(taken, "a live rank of the group")
        replies: list[Reply] = []
        for peer in list(queue):
            if not (application := self._waiting[peer][1]).labelled:
                continue
            if (label := application.member.label) in holders:
                queue.remove(peer)
                self._take(peer)
                replies.append(([peer], msg.Refused(labels.in_use(label, holders[label]))))
            holders.setdefault(label, "an earlier newcomer")
        return replies
