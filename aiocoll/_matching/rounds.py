"""Matches collectives: the k-th use of a key meets its k-th use on every other rank."""

from collections import OrderedDict, defaultdict
from hashlib import blake2b

from aiocoll._core.limits import KEY_MEMORY_SECONDS, MAX_RETIRED_KEYS
from aiocoll._matching.protocol import (
    Arrival,
    Cause,
    Disagree,
    Fail,
    Lane,
    Missing,
    Round,
    Start,
    Verdict,
)

# Telling every rank about every other would grow with the square of the group.
_STRAGGLERS = 8


def _digest(key: bytes) -> bytes:
    return blake2b(key, digest_size=8).digest()


class Docket:
    """What the matching of collectives and that of messages share."""

    def __init__(self, size: int, order: int, departed: list[int]) -> None:
        self.size = size
        self.order = order
        self.departed = dict.fromkeys(departed)
        self.verdicts: defaultdict[int, list[Verdict]] = defaultdict(list)

    def next_order(self) -> int:
        self.order += 1
        return self.order

    def fail(self, arrival: Arrival, cause: Cause) -> None:
        if not arrival.call.refused and arrival.rank not in self.departed:
            self.verdicts[arrival.rank].append(Fail(arrival.call.serial, cause))

    def gone(self) -> Cause:
        return Cause("gone", ranks=tuple(self.departed))


class Rounds:
    def __init__(
        self, docket: Docket, lanes: dict[bytes, Lane], retired: dict[bytes, int], now: float
    ) -> None:
        """``lanes`` are those of a handover, in which every round has been cancelled."""
        self.lanes = lanes
        self.retired = OrderedDict(retired)
        self._docket = docket
        self._live: defaultdict[int, dict[int, Round]] = defaultdict(dict)  # by rank and serial
        self._expiries = OrderedDict((key, now + KEY_MEMORY_SECONDS) for key in lanes if key)

    def arrive(self, arrival: Arrival) -> None:
        docket, rank, call = self._docket, arrival.rank, arrival.call
        if self.retired and (by := self.retired.get(_digest(call.key))) is not None:
            return docket.fail(arrival, Cause("key", by))
        lane = self.lanes.get(call.key) or Lane()
        lane.used = arrival.time
        turn = lane.reached.get(rank, 0)
        if turn == lane.opened:
            if lane.banned_by is not None:
                return docket.fail(arrival, Cause("key", lane.banned_by))
            if docket.departed:
                return docket.fail(arrival, docket.gone())
            self.lanes[call.key] = lane
            lane.rounds[turn] = Round([])
            lane.opened += 1

        lane.reached[rank] = turn + 1
        round = lane.rounds[turn]
        round.arrivals.append(arrival)
        if round.cause is not None:
            docket.fail(arrival, round.cause)
        elif call.refused:
            self._cancel(round, Cause("refused", rank, why=call.signature))
            self._expire_later(call.key, arrival.time)
        else:
            self._live[rank][call.serial] = round
        if len(round.arrivals) < docket.size:
            return

        if round.cause is None:
            self._conclude(round.arrivals)
        del lane.rounds[turn]
        if not lane.rounds and lane.banned_by is None:
            del self.lanes[call.key]
            self._expiries.pop(call.key, None)

    def withdraw(self, rank: int, serial: int, reason: str, now: float) -> None:
        if round := self._live[rank].get(serial):
            self._cancel(round, Cause(reason, rank, self._missing(round)))
            self._expire_later(round.arrivals[0].call.key, now)

    def ban(self, rank: int, key: bytes, now: float) -> None:
        lane = self.lanes.setdefault(key, Lane())
        if lane.banned_by is None:
            lane.banned_by = rank
            for round in lane.rounds.values():
                self._cancel(round, Cause("key", rank))
        self._expire_later(key, now)

    def cancel_all(self) -> None:
        """A rank has left, so no round can match any more."""
        cause = self._docket.gone()
        for rounds in self._live.values():
            for round in list(rounds.values()):
                self._cancel(round, cause)

    def report_missing(self, rank: int) -> None:
        for serial, round in self._live[rank].items():
            self._docket.verdicts[rank].append(Missing(serial, self._missing(round)))

    def expire(self, now: float) -> None:
        """Retire the withdrawn keys that have gone unused for long enough."""
        while self._expiries and next(iter(self._expiries.values())) < now:
            key, _ = self._expiries.popitem(last=False)
            lane = self.lanes[key]
            live = any(round.cause is None for round in lane.rounds.values())
            if live or lane.used + KEY_MEMORY_SECONDS >= now:
                self._expiries[key] = now + KEY_MEMORY_SECONDS
            else:
                del self.lanes[key]
                causes = [round.cause.rank for round in lane.rounds.values() if round.cause]
                self.retired[_digest(key)] = causes[0] if lane.banned_by is None else lane.banned_by
                if len(self.retired) > MAX_RETIRED_KEYS:
                    self.retired.popitem(last=False)

    def _expire_later(self, key: bytes, now: float) -> None:
        if key:
            self.lanes[key].used = now
            self._expiries.setdefault(key, now + KEY_MEMORY_SECONDS)

    def _missing(self, round: Round) -> tuple[int, ...]:
        arrived = {arrival.rank for arrival in round.arrivals}
        return tuple(rank for rank in range(self._docket.size) if rank not in arrived)

    def _cancel(self, round: Round, cause: Cause) -> None:
        """The round stays, so that ranks which arrive later count it and learn its fate."""
        if round.cause is None:
            round.cause = cause
            for arrival in round.arrivals:
                self._live[arrival.rank].pop(arrival.call.serial, None)
                self._docket.fail(arrival, cause)

    def _conclude(self, arrivals: list[Arrival]) -> None:
        verdicts = self._docket.verdicts
        for arrival in arrivals:
            del self._live[arrival.rank][arrival.call.serial]
        if len({arrival.call.signature for arrival in arrivals}) > 1:
            calls = tuple(sorted((each.rank, each.call.signature) for each in arrivals))
            for arrival in arrivals:
                verdicts[arrival.rank].append(Disagree(arrival.call.serial, calls))
            return
        order = self._docket.next_order()
        scattered = any(arrival.call.scattered for arrival in arrivals)
        last = arrivals[-_STRAGGLERS:]
        for mine in arrivals:
            later = [(each.rank, each.time - mine.time) for each in last if each.time > mine.time]
            verdicts[mine.rank].append(Start(mine.call.serial, order, scattered, later))
