"""A rank's CUDA calls, in the order in which every rank runs them. It has no lock."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

from msgspec import Struct, field

from aiocoll._cuda.device import Device, Event
from aiocoll._cuda.driver import CudaError
from aiocoll.backend import DONE, Call, Outcome


class DeviceCall(Call, eq=False, kw_only=True):
    """A call whose buffers are on a GPU."""

    device: Device
    ready: Sequence[Event]
    """The buffers must not be touched before these."""
    queued: Callable[[Event], None]
    """Once all its work is on the stream, given the event that follows it, from any thread."""

    def is_ready(self) -> bool:
        """Whether the caller's work that it follows has ended, or never will."""
        with suppress(CudaError), self.device.in_background():
            return all(event.done() for event in self.ready)
        return True


class Part(Struct, eq=False):
    """A call that has matched. A receive also has what the match said of its message."""

    call: Call
    peer: int | None = None
    """The other end of a message."""
    signature: str = ""
    nbytes: int = 0
    from_host: bool = False
    outcome: Outcome = DONE


class Launch(Struct, eq=False):
    """The work of one sequence number: a part, or the send and receive of a message to oneself."""

    sequence: int
    parts: list[Part] = field(default_factory=list)
    since: float = field(default_factory=monotonic)
    index: int | None = None
    """Its place among the collectives, or among the messages with its peer: the same there."""
    started: bool = False
    """Whether it has been given to an open engine."""

    @property
    def peer(self) -> int | None:
        return self.parts[0].peer


class LaunchOrder:
    """The unreported launches. Each becomes due once all with lower sequence numbers have."""

    def __init__(self, rank: int) -> None:
        self.unreported: dict[int, Launch] = {}
        self.due: deque[Launch] = deque()
        self.parts = 0
        self.finished: Counter[int | None] = Counter()
        """How many launches have ended with each peer. None stands for the collectives."""
        self._rank = rank
        self._next = 0
        self._indices: Counter[int | None] = Counter()

    def add(self, sequence: int, part: Part) -> list[Launch]:
        """Returns the launches that have become due."""
        parts = self.unreported.setdefault(sequence, Launch(sequence)).parts
        parts.insert(0 if part.call.kind == "send" else len(parts), part)
        self.parts += 1
        released = []
        while (launch := self.unreported.get(self._next)) and self._is_whole(launch):
            launch.index = self._indices[launch.peer]
            self._indices[launch.peer] += 1
            released.append(launch)
            self._next += 1
        self.due += released
        return released

    def oldest(self) -> Launch | None:
        """The one that is next to end, since launches end in order."""
        return self.unreported.get(self.finished.total())

    def finish(self, launch: Launch) -> bool:
        """False if it has been given up."""
        if self.unreported.pop(launch.sequence, None) is None:
            return False
        self.parts -= len(launch.parts)
        self.finished[launch.peer] += 1
        return True

    def give_up(self) -> list[Launch]:
        launches = list(self.unreported.values())
        self.unreported.clear()
        self.due.clear()
        self.parts = 0
        return launches

    def _is_whole(self, launch: Launch) -> bool:
        return launch.peer != self._rank or len(launch.parts) == 2
