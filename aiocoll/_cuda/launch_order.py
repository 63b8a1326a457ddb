"""A rank's matched CUDA calls, in the order of their matches. It has no lock."""

from collections import Counter
from collections.abc import Callable, Sequence
from time import monotonic

from msgspec import Struct, field

from aiocoll._core.batches import Batch
from aiocoll._cuda.device import Device, Event
from aiocoll._cuda.view import DeviceView
from aiocoll._cuda.workspace import Workspace
from aiocoll.backend import DONE, Call, Outcome


class DeviceCall(Call, eq=False, kw_only=True):
    """A call whose buffers are on a GPU."""

    workspace: Workspace | None = None
    """For `DeviceComposer.run`. Like the buffers, it must live until the GPU is done."""
    device: Device
    ready: Sequence[Event]
    """The buffers must not be touched before these."""
    queued: Callable[[Event], None]
    """Once all its work is on the stream, given the event that follows it, from any thread."""
    batch: Batch | None = None
    done: Event | None = None
    """Set if native code may launch it, and then records this."""


class Part(Struct, eq=False):
    """A call that has matched. A receive also has what the match said of its message."""

    call: Call
    peer: int | None = None
    """The other end of a message."""
    signature: str = ""
    nbytes: int = 0
    from_host: bool = False
    room: DeviceView | None = None
    """For a message that has no output. It must not be touched before ``room_ready``."""
    room_ready: Event | None = None
    outcome: Outcome = DONE


class Launch(Struct, eq=False):
    """The work of one sequence number: a part, or the send and receive of a message to oneself.

    One with no part only marks the point from which all collectives need a place.
    """

    sequence: int
    parts: list[Part] = field(default_factory=list)
    needs_place: bool = True
    """False for a collective of a group that is alone on all its devices."""
    since: float = field(default_factory=monotonic)
    index: int = -1
    """Its number among the collectives, or among the messages with its peer: the same there."""
    after: Sequence[Event] = ()
    """Another group's work that it follows."""

    @property
    def peer(self) -> int | None:
        return self.parts[0].peer if self.parts else None

    @property
    def batch(self) -> Batch | None:
        return getattr(self.parts[0].call, "batch", None) if self.parts else None


class MatchOrder:
    """Threads report matches in any order. Each launch is due once all before it are."""

    def __init__(self, rank: int) -> None:
        self.next = 0
        self._early: dict[int, Launch] = {}
        self._rank = rank
        self._messages: Counter[int] = Counter()

    def add(self, sequence: int, part: Part | None) -> Launch:
        launch = self._early.setdefault(sequence, Launch(sequence))
        if part is not None:
            launch.parts.insert(0 if part.call.kind == "send" else len(launch.parts), part)
        return launch

    def take_due(self, launched_natively: int) -> list[Launch]:
        """``launched_natively``: native code has taken the collectives below that number."""
        self.next, due = max(self.next, launched_natively), []
        while (launch := self._early.get(self.next)) and self._is_whole(launch):
            if (peer := launch.peer) is None:
                launch.index = self.next - self._messages.total()
            else:
                launch.index = self._messages[peer]
                self._messages[peer] += 1
            due.append(self._early.pop(self.next))
            self.next += 1
        return due

    def clear(self) -> None:
        self._early.clear()

    def _is_whole(self, launch: Launch) -> bool:
        return launch.peer != self._rank or len(launch.parts) == 2
