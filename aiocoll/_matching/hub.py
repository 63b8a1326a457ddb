"""The hub's side of matching, as a state machine with no I/O and no clock."""

from collections.abc import Iterable, Iterator

from aiocoll._matching.posts import Posts
from aiocoll._matching.protocol import (
    MAX_BATCH,
    Arrival,
    Arrive,
    Ask,
    Ban,
    Batch,
    Break,
    Bulletin,
    Departed,
    Handover,
    Leave,
    Record,
    Skip,
    Skipped,
    Verdict,
    Withdraw,
)
from aiocoll._matching.rounds import Docket, Rounds


class Hub:
    """Takes each rank's records in order. The driver sends the `bulletins` after each input."""

    def __init__(self, rank: int, size: int, past: Handover | None, now: float) -> None:
        past = past or Handover(None, now, 0, [0] * size, [], {}, [])
        # The last hub's clock was another host's.
        for post in past.posts:
            post.time += now - past.time
        for lane in past.lanes.values():
            lane.used += now - past.time
        self.retired = False
        self._rank = rank
        self._basis = past.hub
        self._broken = False
        self._applied = past.applied
        self._acknowledged = list(past.applied)
        self._docket = Docket(size, past.order, past.departed)
        self._rounds = Rounds(self._docket, past.lanes, past.retired, now)
        self._posts = Posts(self._docket, past.posts)
        self._changes = 0
        self._answered: dict[int, int] = {}  # `_changes` when each rank last asked

    def take_over(self, departed: Iterable[int]) -> None:
        """Catch up on the ranks that left after the handover."""
        for rank in departed:
            self.leave(rank)

    def receive(self, rank: int, batch: Batch, now: float) -> None:
        if not (self.retired or self._broken or rank in self._docket.departed):
            if batch.basis == self._basis and batch.first <= self._applied[rank]:
                self._apply(rank, batch, now)
            else:
                # A hub went without its last words reaching everyone, so verdicts may be lost.
                last = batch.records[-1] if batch.records else None
                self.break_up(last.ranks if isinstance(last, Break) else (max(self._rank - 1, 0),))
        # These need no state, and their sender may be gone before there is another hub.
        for record in batch.records[-1:]:
            if isinstance(record, Break):
                self.break_up(record.ranks)
            elif isinstance(record, Leave) and record.progress is not None:
                self._tell_all(Departed(rank, record.progress))

    def leave(self, rank: int) -> None:
        if not (self.retired or self._broken or rank in self._docket.departed):
            self._docket.departed[rank] = None
            if len(self._docket.departed) == 1:
                self._rounds.cancel_all()
            self._posts.leave(rank)

    def break_up(self, ranks: tuple[int, ...]) -> None:
        if not self._broken:
            self._broken = True
            self._tell_all(Break(ranks))

    def retire(self, now: float) -> None:
        """Hand over. Records that come after this are sent again, to the next hub."""
        self.leave(self._rank)
        docket = self._docket
        if not (self.retired or self._broken) and len(docket.departed) < docket.size:
            rounds = self._rounds
            state = list(docket.departed), rounds.lanes, self._posts.waiting(), rounds.retired
            self._tell_all(Handover(self._rank, now, docket.order, self._applied, *state))
        self.retired = True

    def bulletins(self) -> Iterator[tuple[int, Bulletin]]:
        while self._docket.verdicts:
            rank, verdicts = self._docket.verdicts.popitem()
            applied = self._acknowledged[rank] = self._applied[rank]
            for at in range(0, len(verdicts) or 1, MAX_BATCH):
                yield rank, Bulletin(applied, verdicts[at : at + MAX_BATCH])

    def _apply(self, rank: int, batch: Batch, now: float) -> None:
        self._rounds.expire(now)
        for record in batch.records[self._applied[rank] - batch.first :]:
            self._applied[rank] += 1
            self._apply_one(rank, record, now)
        # A rank keeps its records until they are acknowledged, which verdicts do in passing.
        if self._applied[rank] - self._acknowledged[rank] >= MAX_BATCH:
            self._docket.verdicts.setdefault(rank, [])

    def _apply_one(self, rank: int, record: Record, now: float) -> None:
        match record:
            case Arrive(role="collective"):
                self._changes += 1
                self._rounds.arrive(Arrival(rank, record, now))
            case Arrive():
                self._posts.arrive(Arrival(rank, record, now))
            case Withdraw(serial, reason):
                self._rounds.withdraw(rank, serial, reason, now)
                self._posts.withdraw(rank, serial, reason)
            case Ban(key):
                self._rounds.ban(rank, key, now)
            case Ask():
                self._docket.verdicts.setdefault(rank, [])  # Even no news shows that the hub lives.
                if self._answered.get(rank) != self._changes:
                    self._answered[rank] = self._changes
                    self._rounds.report_missing(rank)
            case Skip(turn):
                self._tell_all(Skipped(rank, turn))
            case Leave():
                self.leave(rank)

    def _tell_all(self, verdict: Verdict) -> None:
        for rank in range(self._docket.size):
            self._docket.verdicts[rank].append(verdict)
