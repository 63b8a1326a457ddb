"""Drives one rank through a shrink, a grow or a replacement, up to the new group's roster."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from aiocoll._control.deadline import ANSWER_SECONDS
from aiocoll._control.membership.exchange import AMONG_SURVIVORS
from aiocoll._control.membership.state import Membership
from aiocoll._control.membership.vote import Count, Decision, Intake, Proposal, Regroup, majority
from aiocoll._control.rendezvous.client import RendezvousClient
from aiocoll._control.rendezvous.client_connection import ClientConnection
from aiocoll._control.rendezvous.locations import check_reachable, fill_in_ips
from aiocoll._control.transport.messages import Abandoned, Admission, Report, Roster, Watch
from aiocoll._control.transport.network import is_wildcard
from aiocoll._core.errors import (
    CollectiveError,
    CollectiveTimeout,
    MismatchError,
    PeerLostError,
    RendezvousError,
    name_ranks,
)
from aiocoll._core.limits import MAX_RANKS

_OVERTIME_STEP = 0.05
# Once all have called: for a last look for newcomers, and then for the votes.
_OVERTIME_SECONDS = 1.5 * ANSWER_SECONDS


class Successor(NamedTuple):
    """A group that was agreed on. ``parents`` has each rank's old one, and none for a newcomer."""

    roster: Roster
    parents: list[int | None]
    quorum: int


class Reconfiguration:
    """One rank's shrinks and grows. ``late_for`` asks which ranks an exchange waits for.

    It lasts as long as its group, since a call that was given up still owes the others a vote.
    """

    def __init__(
        self,
        name: str,
        roster: Roster,
        state: Membership,
        rendezvous: RendezvousClient | None,
        late_for: Callable[[str], Awaitable[list[int]]],
    ) -> None:
        self._name = name
        self._roster = roster
        self._state = state
        self._rendezvous = rendezvous
        self._late_for = late_for
        self._regroup = Regroup(state)
        # For errors: each rank's number in the group that the caller holds, and that group's size.
        self.known_as: Sequence[int] = range(len(roster.ports))
        self.known_size = len(roster.ports)
        # Whether the others were told that nothing changes, and no caller here has been yet.
        self.owes_unchanged = False
        # Of the call that is under way.
        self._outcome: asyncio.Future[Decision | CollectiveError] | None = None
        self._count: Count = 0
        self._label = ""
        self._began = self._deadline = 0.0
        self._recruiting: asyncio.Task[None] | None = None
        self._reservation: ClientConnection | None = None

    @property
    def is_idle(self) -> bool:
        return self._regroup.step == "idle"

    def leaves_half(self, ranks: Collection[int]) -> bool:
        """Whether without these ranks a majority lacks just one."""
        state, size = self._state, len(self._roster.ports)
        return 2 * (size - len({*state.gone, *ranks})) == size - len(state.retired)

    def exclude(self, ranks: Collection[int], count: Count, min_size: int | None) -> None:
        """Have all give these ranks up, unless too few would be left.

        Half is too few even to replace the rest, who may not hear of it before these go on.
        """
        state, size = self._state, len(self._roster.ports)
        without = state.gone.keys() | ranks
        if len(without) == len(state.gone):
            return
        least = min_size or majority(size - len(state.retired))
        if size - len(without) < least:
            raise PeerLostError(
                f"group {self._name!r}: {describe(count)} needs {least} ranks, and would have "
                f"{size - len(without)} of {size} without {name_ranks(without)}, so it has "
                "excluded none. If they cannot go on by themselves, give a lower min_size",
                without,
            )
        state.exclude(ranks)

    async def agree(self, proposal: Proposal, deadline: float) -> Successor | None:
        """Return the new group, or nothing if it would be the same as this one."""
        assert self._outcome is None
        if self.owes_unchanged and proposal.count == "waiting":
            return None
        self.owes_unchanged = False
        self._outcome = asyncio.get_running_loop().create_future()
        self._count, self._began, self._deadline = proposal.count, time.monotonic(), deadline
        self._label = f"group {self._name!r}: {describe(self._count)}"
        try:
            self._regroup.request(proposal)
            outcome = await self._await(self._outcome)
            if isinstance(outcome, CollectiveError):
                raise outcome
            if outcome.refusal == "dropped":
                self._state.drop_out()  # Or it could go on by itself, once the others have left.
            if outcome.refusal == "unchanged":
                return None
            if outcome.refusal:
                raise self._explain(outcome)
            parents = self._parents_of(outcome)
            roster = self._roster_of(outcome, parents)
            if self._reservation is not None and outcome.intake.joiners:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(ANSWER_SECONDS):
                        await self._reservation.ask(Admission(roster, parents, parents.index(None)))
            check_reachable(roster)
            return Successor(roster, parents, outcome.quorum)
        finally:
            self._outcome = None
            self._stop_recruiting()
            self._regroup.abandon()

    def advance(self, parts: Sequence[bytes]) -> None:
        if decision := self._regroup.advance(parts):
            self.owes_unchanged = decision.refusal == "unchanged"
            self.finish(decision)
        elif self._regroup.step == "lead":
            self._start_recruiting()
        self.review()

    def review(self) -> None:
        """Let go of newcomers that cannot be admitted, now that a rank or a round has gone."""
        self._regroup.departed()
        decided = self._outcome is not None and self._outcome.done()
        if not decided and not self._regroup.needs_newcomers:
            self._stop_recruiting()

    def abandoned(self, timed_out: bool) -> None:
        if not timed_out:
            self._regroup.recruited(Intake())
            self.review()
        elif self._regroup.step == "lead" and time.monotonic() + ANSWER_SECONDS < self._deadline:
            self._deadline = time.monotonic()  # The earliest of the ranks' deadlines counts.
            self._start_recruiting()

    def report(self, waits: list[tuple[str, float, list[int]]]) -> Report:
        report = Report(self._state.gone, waits)
        if self._outcome is not None:
            report.regrouping = (describe(self._count), time.monotonic() - self._began)
        if self._regroup.step != "lead":  # Then it is newcomers that all wait for.
            report.late = self._state.late_to_regroup()
        return report

    def finish(self, outcome: Decision | CollectiveError) -> None:
        if self._outcome is not None and not self._outcome.done():
            self._outcome.set_result(outcome)

    async def _await(
        self, outcome: asyncio.Future[Decision | CollectiveError]
    ) -> Decision | CollectiveError:
        await asyncio.wait([outcome], timeout=self._deadline - time.monotonic())
        regroup, end = self._regroup, time.monotonic() + _OVERTIME_SECONDS
        while not outcome.done():
            over = time.monotonic() >= end and regroup.step != "lead"  # That ends by itself.
            if regroup.step == "recruit":
                if over:
                    return RendezvousError(
                        f"{self._label} timed out while rank {self._state.hub} looked for "
                        "newcomers. Look there for the cause"
                    )
                self._state.to_hub(Abandoned(timed_out=True))
            is_due = over or regroup.step == "propose"
            late = await self._late_for(AMONG_SURVIVORS) if is_due else []
            if (over or (late and regroup.step == "propose")) and not outcome.done():
                late = [self.known_as[rank] for rank in late]
                whom = name_ranks(late) if late else "the others"
                return CollectiveTimeout(
                    f"{self._label} timed out waiting for {whom}. Every live rank must call it, "
                    "within join_timeout",
                    late,
                )
            await asyncio.wait([outcome], timeout=_OVERTIME_STEP)
        return outcome.result()

    def _start_recruiting(self) -> None:
        self._stop_recruiting()
        self._recruiting = asyncio.create_task(self._recruit())

    async def _recruit(self) -> None:
        assert self._rendezvous is not None
        search, labels = self._regroup.search, self._roster.labels.unpack()
        wanted = Watch(self._name, search.count, [labels[rank] for rank in search.members])
        wanted.at_once = self._count == "waiting"
        if self._count == "vacant":
            staying = set(search.members)
            wanted.vacant = [label for rank, label in enumerate(labels) if rank not in staying]
        if search.is_half:
            wanted.half, wanted.site = (self._roster.id, search.members), self._roster.site
            wanted.saw_death = not self._state.died.issubset(search.members)
        try:
            self._reservation, recruits = await self._rendezvous.recruit(wanted, self._deadline)
            intake = Intake(recruits.joiners, recruits.outward, site=recruits.site)
        except RendezvousError as error:
            intake = Intake(error=str(error))
        self._regroup.recruited(intake)

    def _stop_recruiting(self) -> None:
        if self._recruiting is not None:
            self._recruiting.cancel()
        if self._reservation is not None:
            self._reservation.hang_up()
        self._recruiting = self._reservation = None

    def _parents_of(self, decision: Decision) -> list[int | None]:
        if self._count == "vacant":
            return [r if r in decision.members else None for r in range(len(self._roster.ports))]
        return [*decision.members, *[None] * len(decision.intake.joiners)]

    def _roster_of(self, decision: Decision, parents: list[int | None]) -> Roster:
        old, proposals, new = self._roster.unpack(), decision.members, iter(decision.intake.joiners)
        kept = {rank: replace(old[rank], ip=it.ip, port=it.port) for rank, it in proposals.items()}
        members = [next(new) if rank is None else kept[rank] for rank in parents]
        # Ranks that listen everywhere share a host, whose address a member there may have.
        everywhere = {it.host for it in members if is_wildcard(it.ip.decode(errors="replace"))}
        known = [it.ip.decode(errors="replace") for it in kept.values() if it.host in everywhere]
        roster = Roster.pack(proposals[min(proposals)].id, members)
        roster.site = decision.intake.site or self._roster.site
        fill_in_ips(roster, [*known, decision.intake.outward])
        return roster

    def _explain(self, decision: Decision) -> CollectiveError:
        members = {self.known_as[rank]: each for rank, each in decision.members.items()}
        size, label = self.known_size, self._label
        gone = [rank for rank in range(size) if rank not in members]
        if decision.refusal == "no joiners":
            return RendezvousError(decision.intake.error)
        if decision.refusal == "too many":
            return RendezvousError(f"{label} would pass the limit of {MAX_RANKS} ranks")
        if decision.refusal == "lost":
            return PeerLostError(
                f"{label} lost {name_ranks(gone)} before it admitted anyone. Call shrink(), and "
                "then grow() again: the newcomers go on waiting",
                gone,
            )
        if decision.refusal == "dropped":
            host = decision.dropped[self._state.rank]
            here = [rank for rank, across in decision.dropped.items() if across is host]
            return PeerLostError(
                f"{label} went on without {name_ranks(here)}, because the network path between "
                f"that host and {name_ranks(host)} is cut. Close the group. When the path works, "
                "join_running() leads back in",
                [*here, *host],
            )
        if decision.refusal == "too few":
            least, retry = decision.quorum, "replace()" if self._count == "vacant" else "shrink()"
            without = f", without {name_ranks(gone)}" if gone else ""
            if decision.dropped:
                across = set().union(*decision.dropped.values())
                without += (
                    f": the network path between {name_ranks(decision.dropped)} and "
                    f"{name_ranks(across)} is cut"
                )
            return PeerLostError(
                f"{label} needs {least} ranks and found {len(members)} of {size}{without}. If the "
                f"others cannot be going on by themselves, call {retry} with a lower min_size",
                gone,
            )
        if gone and not all(each.count for each in members.values()):
            return PeerLostError(
                f"{label} met a shrink() on other ranks, which lost {name_ranks(gone)}. "
                "Call shrink() here too",
                gone,
            )
        calls = {rank: describe(each.count) for rank, each in members.items()}
        callers = (
            f"{call} on {name_ranks(rank for rank in calls if calls[rank] == call)}"
            for call in dict.fromkeys(calls.values())
        )
        message = f"{label}: the ranks disagree: {'; '.join(callers)}. Make the calls agree"
        return MismatchError(message, calls)


def describe(count: Count) -> str:
    if isinstance(count, str):
        return "replace()" if count == "vacant" else "grow(None)"
    return f"grow({count})" if count else "shrink()"
