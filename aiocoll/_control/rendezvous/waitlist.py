"""Processes that wait to be admitted to running groups, as a state machine with no I/O."""

import time
from collections import Counter, deque
from collections.abc import Callable, Container

from aiocoll._control import labels
from aiocoll._control.transport import messages as msg

# One message, and the peers that get it.
Reply = tuple[list[bytes], msg.Message]

_HALVES_REMEMBERED = 256
_OTHER_HALF = (
    "these ranks are only half of the group, and the other half, which they cannot reach, has "
    "been given newcomers. Close the group, and come back with join_running()"
)
_UNKNOWN_HALF = (
    "these ranks are only half of the group, and the rendezvous has restarted or moved, so it does "
    "not know whether the other half has been given newcomers. If that cannot be going on, call "
    "replace() with min_size"
)


class Waitlist:
    """A queue for each name. A group first reserves its newcomers, and later admits them.

    ``on_taken`` is told of each peer that it takes out of a queue, to reserve or to refuse it.
    """

    def __init__(self, on_taken: Callable[[bytes], object], site: msg.Site) -> None:
        self._site = site
        self._on_taken = on_taken
        self._waiting: dict[bytes, tuple[float, msg.Apply]] = {}  # Since when, and for what.
        self._watchers: dict[bytes, msg.Watch] = {}
        # Each is a group's id, and the half of its ranks that has been given newcomers.
        self._halves: deque[tuple[str, list[int]]] = deque(maxlen=_HALVES_REMEMBERED)
        self.reserved: dict[bytes, list[bytes]] = {}  # By the peer that reserved them.

    def counts(self, without: Container[bytes]) -> dict[str, int]:
        waiting = self._waiting.items()
        return dict(Counter(each.name for peer, (_, each) in waiting if peer not in without))

    def receive(self, peer: bytes, message: msg.Message) -> list[Reply]:
        if isinstance(message, msg.Withdraw):
            return [([peer], msg.Released([])), *self.disconnected(peer)] if self._has(peer) else []
        if isinstance(message, msg.Admission) and peer in self.reserved:
            roster, parents = message.roster, message.parents
            if len(message.places) != len(self.reserved[peer]):
                return self.disconnected(peer)
            joiners = zip(message.places, self.reserved.pop(peer), strict=True)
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
            watch = self._watchers[peer]
            if watch.half is not None and not self._may_choose(watch):
                replies.append(([peer], msg.Refused(_UNKNOWN_HALF)))
            elif self._is_second_half(watch):
                replies.append(([peer], msg.Refused(_OTHER_HALF)))
            elif watch.count:
                replies += self._refuse_duplicates(queue, watch.taken)
                if len(queue) < watch.count and not watch.at_once:
                    continue
                replies.append(([peer], self._reserve(peer, watch, queue)))
                queue = [each for each in queue if each in self._waiting]
            else:
                continue
            watchers.remove(peer)
            del self._watchers[peer]
        return [*replies, (watchers, msg.Joiners(len(queue)))] if watchers else replies

    def _reserve(self, peer: bytes, watch: msg.Watch, queue: list[bytes]) -> msg.Recruits:
        """A vacant place goes to the newcomer with its label, or else to the first to come."""
        places = range(min(watch.count, len(queue)))
        by_label = {self._waiting[each][1].member.label: each for each in reversed(queue)}
        fitting = {
            place: by_label.pop(label)
            for place, label in enumerate(watch.vacant[: len(places)])
            if label in by_label
        }
        placed = set(fitting.values())
        others = (each for each in queue if each not in placed)
        self.reserved[peer] = [fitting.get(place) or next(others) for place in places]
        if watch.half is not None:
            self._halves.append(watch.half)
        joiners = labels.make_unique(map(self._take, self.reserved[peer]), watch.taken)
        return msg.Recruits(joiners, site=self._site)

    def _may_choose(self, watch: msg.Watch) -> bool:
        # A firewall can show each half a death in the other, so they still need one host to decide.
        return watch.site == self._site or (watch.saw_death and watch.site.host == self._site.host)

    def _is_second_half(self, watch: msg.Watch) -> bool:
        if watch.half is None:
            return False
        group_id, ranks = watch.half
        return any(it == group_id and set(ranks).isdisjoint(first) for it, first in self._halves)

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
