"""How the live ranks agree on a new group, as a state machine with no I/O and no clock.

Each step is an exchange among the survivors, which all see the same result for as long as none of
them leaves:

1. Propose. The result lists the members, and the hosts that cannot reach each other. One end of
   each such path is dropped, but its ranks take part until the end.
2. Recruit, except for a shrink. The lowest member brings the newcomers, or stops looking
   when a member leaves or gives up.
3. Vote. A rank votes for one list only, so two sides of a partition cannot both find a majority.
   One that has stopped waiting votes against, and the others start again.
4. Release. Everyone has the votes now, so the first to leave takes no result with it.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from aiocoll._control.membership.exchange import AMONG_SURVIVORS, RETIRED
from aiocoll._control.membership.state import Membership
from aiocoll._control.transport.messages import Abandoned, Member, Site
from aiocoll._core.limits import MAX_RANKS

_Step = Literal["idle", "propose", "lead", "recruit", "vote", "release"]
_Refusal = Literal[
    "too few", "counts differ", "too many", "no joiners", "lost", "dropped", "unchanged"
]
Count = int | Literal["waiting", "vacant"]
"""How many newcomers a call admits: so many, all that are waiting, or one for each vacant place."""

_AGAINST = b"-"
# Up to this many cut paths, every choice of their ends is tried.
_FEW_CUTS = 10


class Proposal(msgspec.Struct, array_like=True, frozen=True):
    """What one call asks for, and where its rank will listen. ``count`` is 0 for a shrink."""

    id: str
    ip: bytes
    port: int
    count: Count
    min_size: int
    """Zero for the default, a majority."""
    host: int = 0
    """A host goes by its lowest rank."""
    cut_off: tuple[int, ...] = ()
    """The hosts that this rank cannot reach."""
    broken: bool = False
    """Whether the old group is of no more use, even if it has all of its ranks."""


class Search(msgspec.Struct, frozen=True):
    """What the leader is to find: ``count`` newcomers, to join these ``members``."""

    count: int
    members: list[int]
    is_half: bool = False
    """Whether the members are no majority, and may go on only if the other half does not."""


class Intake(msgspec.Struct, array_like=True):
    """The newcomers, or why there are none."""

    joiners: list[Member] = []
    outward: str = ""
    error: str = ""
    site: Site | None = None


@dataclass(frozen=True)
class Decision:
    """The old ranks in order, and the newcomers. With a ``refusal``, they form no group."""

    members: dict[int, Proposal]
    intake: Intake
    refusal: _Refusal | None = None
    dropped: dict[int, list[int]] = field(default_factory=dict)
    """The live ranks that were left out, each with those that it is cut off from."""
    quorum: int = 0
    """How many members it takes."""


def majority(size: int) -> int:
    return size // 2 + 1


def choose_dropped(proposals: dict[int, Proposal]) -> dict[int, list[int]]:
    """The fewest ranks, in whole hosts, without which no path is cut. Of equals, the highest.

    Each comes with the ranks at the other ends.
    """
    if not any(each.cut_off for each in proposals.values()):
        return {}
    sizes = Counter(each.host for each in proposals.values())
    cuts: defaultdict[int, set[int]] = defaultdict(set)
    for each in proposals.values():
        for other in sizes.keys() & each.cut_off:
            cuts[each.host].add(other)
            cuts[other].add(each.host)
    left = {host: set(others) for host, others in cuts.items()}
    while sum(map(len, left.values())) > 2 * _FEW_CUTS:
        worst = max(left, key=lambda host: (len(left[host]) / sizes[host], host))
        for other in left.pop(worst):
            left[other].remove(worst)
    paths = [(host, other) for host in left for other in left[host] if host < other]
    hosts = (cuts.keys() - left.keys()) | min(
        map(set, itertools.product(*paths)),
        key=lambda ends: (sum(sizes[host] for host in ends), sorted(-host for host in ends)),
    )
    across = {host: [r for r, it in proposals.items() if it.host in cuts[host]] for host in hosts}
    return {rank: across[each.host] for rank, each in proposals.items() if each.host in hosts}


class Regroup:
    """One rank's part in the agreement.

    The driver gives each exchange's result to ``advance``. Only at the ``step`` "propose" does this
    rank wait for others to call. At "lead" the driver must do the ``search`` and call
    ``recruited``, for which the other ranks wait at "recruit".
    """

    def __init__(self, state: Membership) -> None:
        self.step: _Step = "idle"
        self._state = state
        self._proposal: Proposal | None = None
        self._members: dict[int, Proposal] = {}
        self._found = Intake()
        self.search = Search(0, [])

    @property
    def needs_newcomers(self) -> bool:
        """Whether those that this rank seeks, or has found, may still be admitted."""
        return self.step == "lead" or bool(self._found.joiners)

    def request(self, proposal: Proposal) -> None:
        self._proposal = proposal
        if self.step == "idle":
            self._restart()

    def abandon(self) -> None:
        if self.step == "recruit" and self._stands():
            self._recall_leader()
        self._proposal = None
        self.recruited(Intake())

    def departed(self) -> None:
        if self.step == "lead" and any(rank in self._state.gone for rank in self._members):
            self.recruited(Intake())

    def recruited(self, intake: Intake) -> None:
        """End the search for newcomers, if there is one. An empty ``intake`` calls it off."""
        if self.step == "lead":
            self._found = intake
            self._enter("recruit", msgspec.msgpack.encode(intake))

    def advance(self, parts: Sequence[bytes]) -> Decision | None:
        """Take a result, in which a rank that has gone has an empty part."""
        try:
            self._round.send(parts)
        except StopIteration as end:
            decision: Decision | None = end.value if self._is_wanted(end.value) else None
            if decision is not None:
                self._proposal = None
            self._restart()
            return decision
        return None

    def _restart(self) -> None:
        self.step, self._found = "idle", Intake()
        if self._proposal is not None:
            self._round = self._play()
            next(self._round)

    def _play(self) -> Generator[None, Sequence[bytes], Decision | None]:
        """One round, which yields for each result. ``None`` means that all start again."""
        self._enter("propose", msgspec.msgpack.encode(self._proposal))
        parts = yield
        decode = msgspec.msgpack.Decoder(Proposal).decode
        members = {r: decode(part) for r, part in enumerate(parts) if part not in (b"", RETIRED)}
        self._members, size = members, len(parts)
        leader, intake = min(members), Intake()
        count, ballot = members[leader].count, members[leader].id.encode()
        quorum = self._quorum(count, parts)
        objection: _Refusal | None = None
        dropped = choose_dropped(members)
        if any(each.count != count for each in members.values()):
            objection, dropped = "counts differ", {}
        members = {rank: each for rank, each in members.items() if rank not in dropped}
        limit = size if count == "vacant" else MAX_RANKS
        places = count if isinstance(count, int) else limit - len(members)
        if not objection and len(members) < quorum:
            objection = "too few"
        elif not objection and len(members) + places > MAX_RANKS:
            objection = "too many"

        if places and not objection:
            if self._state.rank == leader and self._stands():
                self.step = "lead"
                self.search = Search(places, list(members), len(members) < self._quorum(0, parts))
            else:
                self._enter("recruit", msgspec.msgpack.encode(intake))
            if not self._stands():
                self._recall_leader()
            if (part := (yield)[leader]) not in (b"", RETIRED):
                intake = msgspec.msgpack.decode(part, type=Intake)

        self._enter("vote", ballot if self._stands() else _AGAINST)
        votes = yield
        if _AGAINST in votes:
            return None
        if objection:
            # A rank that shrinks waits for those that tried to grow to come round.
            patient = objection == "counts differ" and self._proposal and not self._proposal.count
            return None if patient else Decision(members, intake, objection, dropped, quorum)
        voters = {rank: each for rank, each in members.items() if votes[rank] == ballot}
        if count and len(voters) < len(members):
            return Decision(voters, intake, "lost") if isinstance(count, int) else None
        if len(voters) < (quorum := self._quorum(count, votes)):
            return Decision(voters, intake, "too few", dropped, quorum)
        if intake.error:
            return Decision(members, intake, "no joiners")
        if count != "waiting" and len(intake.joiners) != places:
            return None
        intact = len(members) == size and not any(each.broken for each in members.values())
        if count == "waiting" and intact and not intake.joiners:
            return Decision(members, intake, "unchanged")

        self._enter("release", b".")
        yield
        refusal: _Refusal | None = "dropped" if self._state.rank in dropped else None
        return Decision(members, intake, refusal, dropped, quorum)

    def _quorum(self, count: Count, parts: Sequence[bytes]) -> int:
        size = len(parts) - parts.count(RETIRED)
        # Half may replace the rest, since they need the group's rendezvous, which serves only one.
        default = (size + 1) // 2 if count == "vacant" else majority(size)
        return max(each.min_size or default for each in self._members.values())

    def _recall_leader(self) -> None:
        if self._state.rank != min(self._members):
            self._state.to_hub(Abandoned())  # It arrives before this rank's next part.

    def _enter(self, step: _Step, part: bytes) -> None:
        self.step = step
        self._state.contribute(AMONG_SURVIVORS, part)

    def _is_wanted(self, decision: Decision | None) -> bool:
        """After "unchanged" the others go on at once, so it is also for a call that is repeated."""
        may_repeat = self._proposal is None or self._proposal.count == "waiting"
        return self._stands() or bool(may_repeat and decision and decision.refusal == "unchanged")

    def _stands(self) -> bool:
        """Whether the call that proposed is still waiting."""
        return self._proposal is not None and self._proposal == self._members.get(self._state.rank)
