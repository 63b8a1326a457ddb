"""The one order in which all groups launch on a device, which all ranks agree on.

A launch may wait on the host for its peers' launches, and on the GPU for their kernels. So two that
ranks make in different orders deadlock. As in Skeen's multicast, each rank of a launch proposes the
next number of its device, and the highest proposal is the launch's *place*. A launch has its turn
when its place is known, and no other place or proposal on the device is lower.

A proposal never waits for a launch, so the lowest place of all always comes to its turn.
"""

import heapq
import os
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from aiocoll._core.locks import new_lock
from aiocoll._cuda.launch_order import Launch


class Member(Protocol):
    """One rank of one group."""

    @property
    def group_id(self) -> str: ...

    def wake(self) -> None:
        """It may be its turn."""

    def share_device(self, give_up: Callable[[], object]) -> None:
        """Another has entered. Block until this one launches nothing outside the order."""


class Entry(Struct, eq=False):
    """A launch that waits for its turn. ``name`` breaks ties, and is the same on all its ranks."""

    member: Member
    launch: Launch
    name: tuple[object, ...]
    epoch: int
    place: int
    final: bool

    @property
    def key(self) -> tuple[int, int, tuple[object, ...]]:
        return self.epoch, self.place, self.name


class DeviceOrder:
    """The launches that wait on one device. For any thread; get it from `enter`."""

    def __init__(self) -> None:
        self.members: list[Member] = []
        self.last_stream: tuple[Member, int] | None = None
        """Where the latest kernel went. It belongs to whoever has the turn."""
        self._heap: list[tuple[object, Entry]] = []
        self._clock = self._epoch = 0
        self._holder: Member | None = None

    def propose(self, member: Member, launch: Launch, name: tuple[object, ...]) -> Entry:
        """One that needs no place goes after all that are here, and before all that follow."""
        with _lock:
            self._clock += 1
            self._epoch += not launch.needs_place
            place = self._clock if launch.needs_place else 0
            entry = Entry(member, launch, name, self._epoch, place, not launch.needs_place)
            heapq.heappush(self._heap, (entry.key, entry))
        if entry.final:
            member.wake()
        return entry

    def raise_to(self, entry: Entry, place: int) -> None:
        """Its place is known, but it cannot have its turn yet."""
        with _lock:
            entry.place, self._clock = place, max(self._clock, place)
            self._wake_next()

    def settle(self, entry: Entry, place: int) -> None:
        with _lock:
            entry.final = True
            # Under the lock, so that whoever finds the batch whole can take all of it.
            if batch := entry.launch.batch:
                batch.placed += len(entry.launch.parts)
            self.raise_to(entry, place)

    def next_of(self, member: Member) -> Launch | None:
        """The member's launch whose turn it is."""
        with _lock:
            head = self._head()
            mine = head and head.final and head.member is member and self._holder is None
            return head.launch if head and mine else None

    def take(self, member: Member, wanted: Callable[[Launch], bool]) -> list[Launch]:
        """Take the turn, with the member's next launches for as long as they are ``wanted``."""
        launches: list[Launch] = []
        with _lock:
            while self._holder in (None, member) and (head := self._head()):
                if not (head.final and head.member is member and wanted(head.launch)):
                    break
                launches.append(heapq.heappop(self._heap)[1].launch)
                self._holder = member
        return launches

    def pass_turn(self, member: Member) -> None:
        with _lock:
            if self._holder is member:
                self._holder = None
                self._wake_next()

    def drop(self, member: Member) -> None:
        """Forget the launches of a group that has ended."""
        with _lock:
            self._heap = [each for each in self._heap if each[1].member is not member]
            heapq.heapify(self._heap)
            self._wake_next()

    def leave(self, member: Member) -> None:
        """Once none of its work is on the GPU."""
        with _lock:
            self.members.remove(member)
            if self.last_stream is not None and self.last_stream[0] is member:
                self.last_stream = None

    def _head(self) -> Entry | None:
        # A place is never below its proposal, so an entry is moved only when it comes first.
        while self._heap and self._heap[0][0] != (head := self._heap[0][1]).key:
            heapq.heapreplace(self._heap, (head.key, head))
        return self._heap[0][1] if self._heap else None

    def _wake_next(self) -> None:
        if (head := self._head()) is not None and head.final:
            head.member.wake()


_lock = new_lock()
_orders: dict[int, list[DeviceOrder]] = {}


def enter(ordinal: int, member: Member) -> tuple[DeviceOrder, list[Member]]:
    """A device's order, and its other members.

    Ranks of one group that share a process and a device wait for each other, so each gets its own.
    """
    with _lock:
        orders = _orders.setdefault(ordinal, [])
        free = (it for it in orders if all(m.group_id != member.group_id for m in it.members))
        if (order := next(free, None)) is None:
            orders.append(order := DeviceOrder())
        others = list(order.members)
        order.members.append(member)
        return order, others


def _forget() -> None:
    global _lock
    _lock = new_lock()
    _orders.clear()


os.register_at_fork(after_in_child=_forget)
