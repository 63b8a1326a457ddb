"""Puts a rank's matched calls in the order in which every rank runs them. No I/O, no lock."""

from collections import Counter, deque
from time import monotonic

from msgspec import Struct, field

from aiocoll.backend import Call, Outcome


class Part(Struct, eq=False):
    """A call that has matched. A receive also has what the match said of its message."""

    call: Call
    peer: int | None = None
    """The other end of a message."""
    signature: str = ""
    nbytes: int = 0
    from_host: bool = False
    outcome: Outcome | None = None


class Job(Struct, eq=False):
    """One turn: a single part, or the send and then the receive of a message to oneself."""

    parts: list[Part] = field(default_factory=list)
    since: float = field(default_factory=monotonic)
    number: int | None = None
    """Its place among the collectives, or among the messages with its peer: the same there."""

    @property
    def peer(self) -> int | None:
        return self.parts[0].peer


class Turns:
    def __init__(self, rank: int) -> None:
        self.unreported: dict[int, Job] = {}
        self.due: deque[tuple[int, Job]] = deque()
        self.parts = 0
        self.finished: Counter[int | None] = Counter()
        """How many turns have ended with each peer. None stands for the collectives."""
        self._rank = rank
        self._next = 0
        self._numbered: Counter[int | None] = Counter()

    def add(self, turn: int, part: Part) -> list[Job]:
        """Returns the jobs that have become due."""
        parts = self.unreported.setdefault(turn, Job()).parts
        parts.insert(0 if part.call.kind == "send" else len(parts), part)
        self.parts += 1
        released = []
        while (job := self.unreported.get(self._next)) and self._is_whole(job):
            job.number = self._numbered[job.peer]
            self._numbered[job.peer] += 1
            self.due.append((self._next, job))
            released.append(job)
            self._next += 1
        return released

    def finish(self, turn: int) -> bool:
        """False if the job has been given up."""
        job = self.unreported.pop(turn, None)
        if job is not None:
            self.parts -= len(job.parts)
            self.finished[job.peer] += 1
        return job is not None

    def give_up(self) -> list[Job]:
        jobs = list(self.unreported.values())
        self.unreported.clear()
        self.due.clear()
        self.parts = 0
        return jobs

    def _is_whole(self, job: Job) -> bool:
        return job.peer != self._rank or len(job.parts) == 2
