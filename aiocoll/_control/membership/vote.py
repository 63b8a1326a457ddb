"""How the live ranks agree on a new group, as a state machine with no I/O and no clock.

Each step is an exchange among the survivors, which all see the same result for as long as none of
them leaves:

1. Propose. The result lists the members.
2. Recruit, for a grow only. The lowest member brings the newcomers, or stops looking
   when a member leaves or gives up.
3. Vote. A rank votes for one list only, so two sides of a partition cannot both find a majority.
   One that has stopped waiting votes against, and the others start again.
4. Release. Everyone has the votes now, so the first to leave takes no result with it.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Literal

import msgspec

from aiocoll._control.transport.messages import Apply
from aiocoll._core.limits import MAX_RANKS


class Proposal(msgspec.Struct, array_like=True, frozen=True):
    """What one call asks for, and where its rank will listen. ``count`` is 0 for a shrink."""

    id: str
    ip: bytes
    port: int
    count: int
    min_size: int


class Intake(msgspec.Struct, array_like=True):
    """The newcomers, or why there are none."""

    joiners: list[Apply] = []
    outward: str = ""
    error: str = ""


@dataclass(frozen=True)
class Plan:
    """The new group: old ranks in order, then newcomers."""

    members: dict[int, Proposal]
    intake: Intake


@dataclass(frozen=True)
class Refusal:
    """Why there is no new group, and which ranks took part."""

    why: Literal["too few", "counts differ", "too many", "no joiners", "lost"]
    members: dict[int, Proposal]
    detail: str = ""


@dataclass(frozen=True)
class Recruit:
    """Asks the driver to find newcomers, and to answer with ``recruited``."""


_Step = Literal["idle", "propose", "lead", "recruit", "vote", "release"]
_AGAINST = b"-"


class Regroup:
    """One rank's part in the agreement.

    ``contribute`` starts an exchange, whose result goes to ``advance``.
    ``recall`` leads to ``interrupt`` on the rank that recruits, before this rank's next part.
    """

    def __init__(
        self, rank: int, contribute: Callable[[bytes], object], recall: Callable[[], None]
    ) -> None:
        self._recall = recall
        self._rank = rank
        self._contribute = contribute
        self._step: _Step = "idle"
        self._proposal: Proposal | None = None
        self._members: dict[int, Proposal] = {}
        self._intake = self._found = Intake()

    @property
    def gathering(self) -> bool:
        """Whether this rank waits for others to call. Later steps need no caller."""
        return self._step == "propose"

    @property
    def recruiting(self) -> bool:
        """Whether this rank waits for the one that finds newcomers."""
        return self._step == "recruit"

    @property
    def leading(self) -> bool:
        """Whether the others wait for this rank to find newcomers."""
        return self._step == "lead"

    @property
    def needs_newcomers(self) -> bool:
        """Whether those that this rank seeks, or has found, may still be admitted."""
        return self.leading or (self._step not in ("idle", "propose") and bool(self._found.joiners))

    def request(self, proposal: Proposal) -> None:
        self._proposal = proposal
        if self._step == "idle":
            self._restart()

    def abandon(self) -> None:
        if self._step == "recruit" and self._stands():
            self._recall_leader()
        self._proposal = None
        self.interrupt()

    def departed(self, gone: Container[int]) -> None:
        if self.leading and any(rank in gone for rank in self._members):
            self.interrupt()

    def interrupt(self) -> None:
        self.recruited(Intake())

    def recruited(self, intake: Intake) -> None:
        if self.leading:
            self._found = intake
            self._enter("recruit", msgspec.msgpack.encode(intake))

    def advance(self, parts: list[bytes]) -> Plan | Refusal | Recruit | None:
        """Take a result, in which a rank that has gone has an empty part."""
        if self._step == "propose":
            return self._on_members(parts)
        if self._step == "recruit":
            part = parts[min(self._members)]
            self._intake = msgspec.msgpack.decode(part, type=Intake) if part else Intake()
            self._vote()
            return None
        if self._step == "vote":
            return self._on_votes(parts)
        return self._end(Plan(self._members, self._intake))

    def _on_members(self, parts: list[bytes]) -> Recruit | None:
        decode = msgspec.msgpack.Decoder(Proposal).decode
        self._members = {rank: decode(part) for rank, part in enumerate(parts) if part}
        self._intake = self._found = Intake()
        if self._objection() is not None or not self._first.count:
            self._vote()
        elif self._rank == min(self._members) and self._stands():
            self._step = "lead"
            return Recruit()
        else:
            self._enter("recruit", msgspec.msgpack.encode(Intake()))
            if not self._stands():
                self._recall_leader()
        return None

    def _recall_leader(self) -> None:
        if self._rank != min(self._members):
            self._recall()

    def _vote(self) -> None:
        self._enter("vote", self._first.id.encode() if self._stands() else _AGAINST)

    def _on_votes(self, parts: list[bytes]) -> Plan | Refusal | None:
        if _AGAINST in parts:
            return self._end(None)
        if (refusal := self._objection()) is not None:
            # A rank that shrinks waits for those that tried to grow to come round.
            patient = refusal.why == "counts differ" and self._proposal and not self._proposal.count
            return self._end(None if patient else refusal)
        ballot = self._first.id.encode()
        voters = {rank: each for rank, each in self._members.items() if parts[rank] == ballot}
        if self._first.count and len(voters) < len(self._members):
            return self._end(Refusal("lost", voters))
        if len(voters) < self._quorum:
            return self._end(Refusal("too few", voters))
        if self._intake.error:
            return self._end(Refusal("no joiners", self._members, self._intake.error))
        if len(self._intake.joiners) != self._first.count:
            return self._end(None)
        self._enter("release", b".")
        return None

    def _objection(self) -> Refusal | None:
        members = self._members
        if len({each.count for each in members.values()}) > 1:
            return Refusal("counts differ", members)
        if len(members) < self._quorum:
            return Refusal("too few", members)
        if len(members) + self._first.count > MAX_RANKS:
            return Refusal("too many", members)
        return None

    def _end(self, outcome: Plan | Refusal | None) -> Plan | Refusal | None:
        if not self._stands():
            outcome = None
        elif outcome is not None:
            self._proposal = None
        self._restart()
        return outcome

    def _restart(self) -> None:
        self._step = "idle"
        if self._proposal is not None:
            self._enter("propose", msgspec.msgpack.encode(self._proposal))

    def _enter(self, step: _Step, part: bytes) -> None:
        self._step = step
        self._contribute(part)

    def _stands(self) -> bool:
        """Whether the call that proposed is still waiting."""
        return self._proposal is not None and self._proposal == self._members.get(self._rank)

    @property
    def _first(self) -> Proposal:
        return next(iter(self._members.values()))

    @property
    def _quorum(self) -> int:
        return max(each.min_size for each in self._members.values())
