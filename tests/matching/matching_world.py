"""Ledgers and hubs joined by queues, which deliver only when they are told to."""

from collections import deque
from functools import partial

import numpy as np
from aiocoll._matching.hub import Hub
from aiocoll._matching.ledger import Ledger
from aiocoll._matching.protocol import Pair, decode_batch, decode_bulletin, encode

from aiocoll._core.outcomes import Received
from aiocoll.backend import DONE, Buffer, Call


class Made:
    """A call, and what became of it."""

    def __init__(self, rank, kind, key, peer, signature, ordered):
        self.rank, self.kind, self.key, self.peer = rank, kind, key, peer
        self.outcome = self.order = None
        inputs = [Buffer(np.zeros(1, "u1"), "uint8")] if kind == "send" else []
        self.call = Call(kind, inputs, peer=peer, key=key, signature=signature, finish=self)
        self.call.ordered = ordered

    def __call__(self, outcome):
        assert self.outcome is None, "reported twice"
        self.outcome = outcome

    def withdraw(self, reason="withdrawn"):
        self.rank.ledger.withdraw(self.serial, reason)


class Rank:
    """Stands for a `MatchedBackend`, its team, and an engine that blocks in each call."""

    def __init__(self, world, number, size, unchecked):
        self.world, self.number = world, number
        self.ledger = Ledger(number, size, self._launch, unchecked=unchecked)
        self.hub = Hub(0, size, None, 0) if number == 0 else None
        self.hub_number = 0
        self.known_gone = set()
        self.gone = False
        self.jobs = deque()
        self.launched = set()

    def submit(
        self, kind="allreduce", key=b"", peer=None, signature="x", skip_match=False, ordered=False
    ):
        made = Made(self, kind, key, peer, signature, ordered)
        made.serial = self.ledger.submit(made.call, self.world.now, skip_match=skip_match)
        return made

    def _launch(self, entries, match):
        for entry in entries:
            entry.call.finish.order = entry.order
        if match is not None:
            assert match.order > max(self.launched, default=0)
            self.launched.add(match.order)
            self.jobs.append((entries, match))

    def can_finish(self):
        """A job ends once all who take part have started it, and none has given it up."""
        if not self.jobs or self.ledger.ending:
            return False
        match = self.jobs[0][1]
        ranks = self.world.ranks
        if isinstance(match, Pair):
            ranks = [ranks[match.send.rank], ranks[match.receive.rank]]
        return all(each._serves(match.order) for each in ranks)

    def _serves(self, order):
        if order not in self.launched:
            return False
        head = self.jobs[0][1].order if self.jobs else order + 1
        return head > order or (head == order and not self.ledger.ending)

    def finish(self):
        entries, match = self.jobs.popleft()
        outcome = DONE
        if isinstance(match, Pair):
            outcome = Received(match.send.rank, match.send.call.signature, None)
        self.ledger.reports += self.ledger.finish(entries, outcome)

    def flush(self):
        while batch := self.ledger.batch():
            self.world.post(self.number, self.hub_number, "from_rank", encode(batch))
        while self.ledger.reports:
            call, outcome = self.ledger.reports.popleft()
            call.finish(outcome)

    def can_leave(self):
        return self.ledger.ending and not self.ledger.owes_word and not self.ledger.has_output

    def leave(self, clean=True):
        if self.hub and clean:
            self.hub.retire(self.world.now)
            self._publish()
        self.gone = True
        for other in self.world.ranks:
            self.world.post(self.number, other.number, "departed", clean)

    def from_rank(self, sender, data):
        self.hub.receive(sender, decode_batch(data), self.world.now)
        self._publish()

    def from_hub(self, sender, data):
        self.ledger.receive(decode_bulletin(data))

    def departed(self, sender, clean):
        self.known_gone.add(sender)
        if not clean:
            self.ledger.close([sender])
        else:
            self.ledger.peer_closed(sender)
            if self.hub:
                self.hub.leave(sender)
        if sender == self.hub_number:
            self.hub_number = min(set(range(len(self.world.ranks))) - self.known_gone)
            self.ledger.hub_changed()
            if self.hub_number == self.number:
                size, now = len(self.world.ranks), self.world.now
                self.hub = Hub(self.number, size, self.ledger.handover, now)
                self.hub.take_over(self.ledger.departed)
        if self.hub:
            self._publish()

    def _publish(self):
        for rank, bulletin in self.hub.bulletins():
            self.world.post(self.number, rank, "from_hub", encode(bulletin))


class World:
    def __init__(self, size, unchecked=False):
        self.now = 0.0
        self.messages = 0
        self.ranks = [Rank(self, number, size, unchecked) for number in range(size)]
        self._links = {}

    def post(self, sender, receiver, event, data):
        self.messages += 1
        self._links.setdefault((sender, receiver), deque()).append((event, data))

    def steps(self):
        """All that could happen next."""
        steps = []
        for (sender, number), link in self._links.items():
            if link and not self.ranks[number].gone and self._is_due(sender, number, link[0][0]):
                steps.append(partial(self._deliver, sender, self.ranks[number], link))
        for rank in self.ranks:
            if not rank.gone:
                steps += [rank.flush] if rank.ledger.has_output else []
                steps += [rank.finish] if rank.can_finish() else []
                steps += [rank.leave] if rank.can_leave() else []
        return steps

    def settle(self):
        while steps := self.steps():
            steps[0]()

    def _is_due(self, sender, number, event):
        """As in a team, news of a hub, or for one, waits until the hubs before it have gone."""
        hub = self.ranks[number].hub_number
        if event == "from_rank":
            return hub == number
        if event == "from_hub" or sender == hub or hub == number:
            return sender == hub or event == "departed"
        # A spoke hears of another's going from the hub, after all that the hub sent before.
        path = self._links.get((hub, number))
        return sender in self.ranks[hub].known_gone and not path

    def _deliver(self, sender, rank, link):
        event, data = link.popleft()
        getattr(rank, event)(sender, data)
