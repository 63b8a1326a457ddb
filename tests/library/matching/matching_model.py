"""What matching should decide, given the records in the log's order. It knows no handover."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from aiocoll._core.outcomes import Done, Gone, Mismatch, Received, Withdrawn


@dataclass
class Round:
    calls: dict = field(default_factory=dict)
    failure: object = None


class Model:
    """Sets ``expected`` on each call that it decides, and ``sources`` on each that gets data."""

    def __init__(self, size):
        self.size = size
        self.rounds = defaultdict(list)
        self.uses = Counter()
        self.bans = {}
        self.posts = []
        self.departed = []
        self.turns = Counter()
        self.transfers = defaultdict(list)  # The calls that need a backend, by rank.
        self.blamed = ()

    def call(self, made):
        if made.refused:
            made.expected = Withdrawn(made.rank, "refused", (), made.refused, made.kind == "send")
        self._post(made) if made.kind in ("send", "recv") else self._arrive(made)

    def withdraw(self, made, reason):
        if made.expected:
            return
        if made not in self.posts:
            (round,) = (r for r in self.rounds[made.key] if r.calls.get(made.rank) is made)
            return self._cancel(round, Withdrawn(made.rank, reason, self._others(round.calls)))
        missing = self._others([made.rank]) if made.peer is None else (made.peer,)
        made.expected = Withdrawn(made.rank, reason, missing, of_send=made.kind == "send")
        if made.kind == "recv":
            self.posts.remove(made)

    def ban(self, rank, key):
        self.bans.setdefault(key, rank)
        for round in self.rounds[key]:
            self._cancel(round, Withdrawn(rank, "key"))

    def leave(self, rank, lost):
        if lost or not all(made.succeeded for made in self.transfers[rank]):
            self.blamed = tuple(lost) or (rank,)
        else:
            self.depart(rank)

    def depart(self, rank):
        self.departed.append(rank)
        for rounds in self.rounds.values():
            for round in rounds:
                self._cancel(round, Gone(tuple(self.departed)))
        posts, self.posts = self.posts, []
        for made in posts:
            if made.rank != rank:
                self._wait(made)
            elif made.expected:
                self.posts.append(made)

    def _others(self, ranks):
        return tuple(rank for rank in range(self.size) if rank not in ranks)

    def _cancel(self, round, failure):
        if len(round.calls) < self.size and not round.failure:
            round.failure = failure
            _fail(round.calls.values(), failure)

    def _arrive(self, made):
        rounds, use = self.rounds[made.key], self.uses[made.rank, made.key]
        if use == len(rounds):
            if made.key in self.bans:
                return _fail([made], Withdrawn(self.bans[made.key], "key"))
            if self.departed:
                return _fail([made], Gone(tuple(self.departed)))
            rounds.append(Round())
        self.uses[made.rank, made.key] += 1
        round = rounds[use]
        if made.refused:
            self._cancel(round, made.expected)
        round.calls[made.rank] = made
        calls = [round.calls[rank] for rank in sorted(round.calls)]
        if round.failure:
            _fail([made], round.failure)
        elif len(calls) == self.size and len({each.signature for each in calls}) > 1:
            _mismatch(calls)
        elif len(calls) == self.size:
            for each in calls:
                each.expected, each.sources = Done(self._match(each, made, calls)), calls

    def _post(self, made):
        for other in self.posts:
            send, receive = (made, other) if made.kind == "send" else (other, made)
            ends = (send.kind, receive.kind, send.peer, send.key)
            wanted = receive.peer in (None, send.rank)
            if wanted and ends == ("send", "recv", receive.rank, receive.key):
                self.posts.remove(other)
                return self._pair(send, receive)
        self._wait(made)

    def _wait(self, made):
        if made.peer in self.departed:
            _fail([made], Gone((made.peer,)))
        elif made.peer is None and 0 < len(self.departed) == self.size - 1:
            _fail([made], Gone(tuple(self.departed)))
        else:
            self.posts.append(made)

    def _pair(self, send, receive):
        calls = send, receive
        if send.expected or receive.expected:
            return _fail(calls, send.expected or receive.expected)
        if not send.signature.startswith(receive.signature):
            return _mismatch(calls)
        send.expected = Done(turn := self._match(send, send, calls))
        if send.rank != receive.rank:
            turn = self._match(receive, send, calls)
        receive.expected, receive.sources = Received(send.rank, send.signature, None, turn), [send]

    def _match(self, made, leader, calls):
        """Gives the call's turn."""
        if not leader.inlined and len({each.rank for each in calls}) > 1:
            self.transfers[made.rank].append(made)
        if not leader.ordered:
            return None
        self.turns[made.rank] += 1
        return self.turns[made.rank] - 1


def _fail(calls, failure):
    for made in calls:
        made.expected = made.expected or failure


def _mismatch(calls):
    _fail(calls, Mismatch(tuple((made.rank, made.signature) for made in calls)))
