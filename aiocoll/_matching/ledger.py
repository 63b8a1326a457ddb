"""One rank's side of matching, as a state machine with no I/O, no clock and no lock."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from aiocoll._matching.protocol import (
    MAX_BATCH,
    Arrive,
    Ask,
    Ban,
    Batch,
    Break,
    Bulletin,
    Cause,
    Departed,
    Disagree,
    Fail,
    Handover,
    Leave,
    Missing,
    Pair,
    Progress,
    Record,
    Role,
    Skip,
    Skipped,
    Start,
    Verdict,
    Withdraw,
)
from aiocoll.backend import (
    DONE,
    Aborted,
    Call,
    Done,
    Gone,
    Lost,
    Mismatch,
    Outcome,
    Received,
    Withdrawn,
)

_ROLES: dict[str, Role] = {"send": "send", "recv": "recv"}
_BLOCKS = frozenset({"allgather", "gather", "reduce_scatter", "alltoall"})


class Entry(Struct, eq=False):
    """A call that has not been reported."""

    serial: int
    call: Call
    since: float
    ranks: tuple[int, ...] = ()
    """A message's peer, or the ranks that a collective was last known to wait for."""
    order: int | None = None
    """Set once it has matched."""
    turn: int | None = None
    """Set if it skipped matching."""

    @property
    def launched(self) -> bool:
        return self.order is not None or self.turn is not None


Launch = Callable[[Sequence[Entry], Start | Pair | None], None]


class Ledger:
    """``launch`` is called in launch order, with a call (two for a send to self) and its match.

    An ordered call is not launched: its match is all that there is to it.

    After each input the driver sends every `batch` to the hub, and delivers the ``reports``.
    """

    def __init__(self, rank: int, size: int, launch: Launch, *, unchecked: bool = False) -> None:
        self.entries: dict[int, Entry] = {}
        self.reports: deque[tuple[Call, Outcome]] = deque()
        self.ending: Aborted | Lost | None = None
        self.owes_word = False
        """It has ended, and the other ranks need to hear how."""
        self.handover: Handover | None = None
        self.departed: dict[int, None] = {}
        self.waited = [0.0] * size
        self._rank = rank
        self._launch = launch
        self._serials = itertools.count()
        self._heard = 0
        self._ordered_turns = itertools.count()
        # Records are kept until the hub has acknowledged them, in case there is another hub.
        self._acknowledged = 0
        self._sent: deque[Record] = deque()
        self._unsent: deque[Record] = deque()
        # With check=False, unkeyed collectives take turns that each rank counts for itself.
        self._unchecked = unchecked
        self._turns = 0
        self._skipped: dict[int, int] = {}  # who refused each turn that is yet to come here
        self._last_turns: dict[int, int] = {}  # of ranks that have closed

    # Requests from this rank.

    def submit(self, call: Call, now: float, *, skip_match: bool = False) -> int:
        serial = next(self._serials)
        if self.ending is not None:
            self.reports.append((call, self.ending))
            return serial
        entry = self.entries[serial] = Entry(serial, call, now)
        role = _ROLES.get(call.kind, "collective")
        if self._unchecked and role == "collective" and not call.key:
            turn, skipper = self._take_turn()
            if skip_match:
                self._launch_unmatched(entry, turn, skipper)
                return serial
        record = Arrive(serial, role, call.key, call.peer, call.signature)
        if role == "send":
            record.nbytes = sum(buffer.nbytes for buffer in call.inputs)
            if call.ordered:
                record.note = b"".join(buffer.array.tobytes() for buffer in call.inputs)
        if role == "send" or call.kind in _BLOCKS:
            record.scattered = len(call.inputs) > 1 or len(call.outputs) > 1
        if role != "collective" and call.peer is not None:
            entry.ranks = (call.peer,)
        self._unsent.append(record)
        return serial

    def withdraw(self, serial: int, reason: str) -> None:
        entry = self.entries.get(serial)
        if entry is not None and not entry.launched:
            self._unsent.append(Withdraw(serial, reason))

    def refuse(self, kind: str, key: bytes, peer: int | None, why: str) -> None:
        role = _ROLES.get(kind, "collective")
        self._record(Arrive(next(self._serials), role, key, peer, why, refused=True))
        if self._unchecked and role == "collective" and not key:
            self._record(Skip(self._take_turn()[0]))

    def ban(self, key: bytes) -> None:
        self._record(Ban(key))

    def ask(self) -> None:
        self._record(Ask())

    def finish(self, entries: Sequence[Entry], outcome: Outcome) -> list[tuple[Call, Outcome]]:
        """What was launched has succeeded. Returns what to report, unless it is too late."""
        return [
            (entry.call, outcome if entry.call.kind == "recv" else DONE)
            for entry in entries
            if self.entries.pop(entry.serial, None)
        ]

    def fail(self, entries: Sequence[Entry], error: Exception) -> None:
        """What was launched has failed, which leaves the engine out of step with its peers."""
        for entry in entries:
            self._report(entry.serial, error)
        self.close([self._rank])

    def close(self, lost: Sequence[int] = ()) -> None:
        if self.ending is not None:
            return
        self.owes_word = bool(lost or self.entries or self._sent or self._unsent or self._unchecked)
        if lost:
            self._unsent.append(Break(tuple(lost)))
            return self._end(Lost(tuple(lost)))
        entries = self.entries.values()
        progress = Progress(
            self._heard,
            frozenset(entry.order for entry in entries if entry.order is not None),
            min((entry.turn for entry in entries if entry.turn is not None), default=self._turns),
        )
        self._unsent.append(Leave(progress if self.owes_word else None))
        self._end(Aborted())

    # The link to the hub.

    @property
    def has_output(self) -> bool:
        return bool(self._unsent or self.reports)

    def batch(self) -> Batch | None:
        if not self._unsent:
            return None
        records = [self._unsent.popleft() for _ in range(min(len(self._unsent), MAX_BATCH))]
        first = self._acknowledged + len(self._sent)
        self._sent += records
        return Batch(self.handover.hub if self.handover else None, first, records)

    def receive(self, bulletin: Bulletin) -> None:
        while self._acknowledged < bulletin.applied and (self._sent or self._unsent):
            (self._sent or self._unsent).popleft()
            self._acknowledged += 1
        for verdict in bulletin.verdicts:
            self._hear(verdict)

    def hub_changed(self) -> None:
        self.ask()  # Even an idle rank speaks up, so that the hub can tell if it missed a handover.
        self._sent += self._unsent
        self._sent, self._unsent = deque(), self._sent

    def peer_closed(self, rank: int) -> None:
        if rank not in self.departed:
            self._depart(rank, None)

    # Transitions.

    def _record(self, record: Record) -> None:
        if self.ending is None:
            self._unsent.append(record)

    def _report(self, serial: int, outcome: Outcome) -> None:
        if entry := self.entries.pop(serial, None):
            self.reports.append((entry.call, outcome))

    def _end(self, ending: Aborted | Lost) -> None:
        if self.ending is None:
            self.ending = ending
            self.reports.extend((entry.call, ending) for entry in self.entries.values())
            self.entries.clear()

    def _hear(self, verdict: Verdict) -> None:
        match verdict:
            case Start(serial, order, _, later) if entry := self.entries.get(serial):
                self._heard = entry.order = order
                entry.ranks = ()
                for rank, seconds in later:
                    self.waited[rank] += seconds
                if entry.call.ordered:
                    self._report(serial, Done(next(self._ordered_turns)))
                else:
                    self._launch([entry], verdict)
            case Pair() if self.ending is None:
                self._pair(verdict)
            case Fail(serial, cause):
                self._report(serial, _outcome_of(cause))
            case Disagree(serial, calls):
                self._report(serial, Mismatch(calls))
            case Missing(serial, ranks) if entry := self.entries.get(serial):
                entry.ranks = ranks
            case Skipped(rank, turn) if turn >= self._turns:
                self._skipped[turn] = rank
            case Skipped(rank, turn) if any(each.turn == turn for each in self.entries.values()):
                self.close([rank])
            case Departed(rank, _) if rank == self._rank:
                self.departed[rank] = None
                self.owes_word = False
            case Departed(rank, progress):
                self._depart(rank, progress)
            case Break(ranks):
                self.owes_word = False
                self._end(Lost(ranks))
            case Handover():
                self.handover = verdict

    def _pair(self, pair: Pair) -> None:
        self._heard = pair.order
        entries = []
        for mine, theirs in (pair.send, pair.receive), (pair.receive, pair.send):
            if mine.rank == self._rank:
                entry = self.entries[mine.call.serial]
                entry.order, entry.ranks = pair.order, (theirs.rank,)
                entries.append(entry)
                if theirs.rank != self._rank:
                    self.waited[theirs.rank] += max(theirs.time - mine.time, 0)
        if pair.send.call.note is None:
            return self._launch(entries, pair)
        turn = next(self._ordered_turns)
        for entry in entries:
            sending = entry.call.kind == "send"
            self._report(entry.serial, Done(turn) if sending else _deliver(pair, entry.call, turn))

    def _take_turn(self) -> tuple[int, int | None]:
        """The next turn, and a rank that has refused it, if any."""
        turn = self._turns
        self._turns += 1
        return turn, self._skipped.pop(turn, None)

    def _launch_unmatched(self, entry: Entry, turn: int, skipper: int | None) -> None:
        if gone := tuple(rank for rank, turns in self._last_turns.items() if turns <= turn):
            self._report(entry.serial, Gone(gone))
        elif skipper is not None:
            self.close([skipper])  # Another rank may have launched it already.
        else:
            entry.turn = turn
            self._launch([entry], None)

    def _depart(self, rank: int, progress: Progress | None) -> None:
        """Break the group if something that is running counts on a part that was left undone."""
        self.departed[rank] = None
        if progress is None and not self._unchecked:
            return
        turns = self._last_turns[rank] = progress.turns if progress else 0
        for entry in self.entries.values():
            if entry.turn is not None:
                stranded = entry.turn >= turns
            elif progress and entry.order is not None and entry.ranks in ((), (rank,)):
                stranded = entry.order > progress.heard or entry.order in progress.unfinished
            else:
                continue
            if stranded:
                return self.close([rank])


def _deliver(pair: Pair, receive: Call, turn: int) -> Received:
    note = np.frombuffer(pair.send.call.note or b"", np.uint8).copy()
    for output in receive.outputs:
        place = output.array.view(np.uint8)[: note.size]
        place[:] = note[: place.size]
    data = None if receive.outputs else note
    return Received(pair.send.rank, pair.send.call.signature, data, turn)


def _outcome_of(cause: Cause) -> Outcome:
    if cause.reason == "gone":
        return Gone(cause.ranks)
    return Withdrawn(cause.rank, cause.reason, cause.ranks, cause.why)
