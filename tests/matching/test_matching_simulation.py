"""Random schedules of delay, withdrawal, bans, departure and death.

AIOCOLL_SCHEDULES sets how many.
"""

import graphlib
import itertools
import os
import random
from collections import defaultdict
from functools import partial

import pytest
from matching_world import World

from aiocoll._core.outcomes import Aborted, Gone, Lost, Mismatch, Received, Withdrawn
from aiocoll.backend import DONE, Done

SCHEDULES = int(os.environ.get("AIOCOLL_SCHEDULES", "500"))
KEYS = [b"", b"a", b"b"]


class Schedule:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.size = rng.randint(1, 5)
        self.world = World(self.size)
        self.turns = defaultdict(list)  # by rank and key; None for a refusal
        self.made = []
        self.troubles = {each for each in ("withdraw", "ban", "close", "die") if rng.random() < 0.4}
        self.scripts = [[] for _ in range(self.size)]
        self.disturbed = False
        for number in range(rng.randint(1, 14)):
            self._write_operation(number)
        for script, rank in zip(self.scripts, self.world.ranks, strict=True):
            rng.shuffle(script)
            for trouble in sorted(self.troubles):
                if rng.random() < (0.15 if trouble == "die" else 0.5):
                    act = partial(getattr(self, trouble), rank)
                    script.insert(rng.randint(0, len(script)), act)

    def _write_operation(self, number):
        rng, ranks = self.rng, self.world.ranks
        key = rng.choice(KEYS)
        if rng.random() < 0.5:
            calls = [(rank, "allreduce", None, "xy"[rng.random() < 0.05]) for rank in ranks]
        else:
            sender, receiver = rng.choice(ranks), rng.choice(ranks)
            source = None if key == b"b" else sender.number
            calls = [
                (sender, "send", receiver.number, f"m{number}"),
                (receiver, "recv", source, "m"),
            ]
        for rank, kind, peer, signature in calls:
            self.scripts[rank.number].append(partial(self.call, rank, kind, key, peer, signature))

    def call(self, rank, kind, key, peer, signature):
        made = None
        if "withdraw" in self.troubles and self.rng.random() < 0.05:
            rank.ledger.refuse(kind, key, peer, "bad")
        else:
            made = rank.submit(kind, key, peer, signature)
            self.made.append(made)
        if kind == "allreduce":
            self.turns[rank.number, key].append(made)

    def withdraw(self, rank):
        for made in self.made:
            if made.rank is rank and self.rng.random() < 0.4:
                made.withdraw()

    def ban(self, rank):
        rank.ledger.ban(self.rng.choice(KEYS[1:]))

    def close(self, rank):
        self.disturbed = True
        rank.ledger.close()

    def die(self, rank):
        self.disturbed = True
        rank.ledger.close([rank.number])
        if self.rng.random() < 0.5:
            while rank.ledger.batch():
                pass
            rank.flush()
            rank.leave(clean=False)

    def run(self):
        world = self.world
        eagerness = self.rng.choice([0.1, 0.5, 0.9])
        while True:
            world.now += 0.001
            steps = world.steps()
            scripts = [
                s for s, r in zip(self.scripts, world.ranks, strict=True) if s and not r.gone
            ]
            if scripts and (not steps or self.rng.random() < eagerness):
                self.rng.choice(scripts).pop(0)()
            elif steps:
                self.rng.choice(steps)()
            else:
                return

    def check_progress(self):
        ranks = self.world.ranks
        assert all(rank.gone for rank in ranks if rank.ledger.ending)
        if any(isinstance(rank.ledger.ending, Lost) for rank in ranks):
            assert self.disturbed
            assert all(rank.gone for rank in ranks)
        for made in self.made:
            if made.outcome is None:
                # Only a message may still wait: for a partner that was taken back, or never made.
                assert made.kind != "allreduce" and made.order is None
                assert self.troubles & {"withdraw", "close", "die"}
                assert made.peer is None or not ranks[made.peer].gone
        waiting = [made for made in self.made if made.outcome is None]
        for send in (each for each in waiting if each.kind == "send"):
            assert not any(
                (each.kind, each.rank.number, each.key) == ("recv", send.peer, send.key)
                and each.peer in (None, send.rank.number)
                for each in waiting
            )

    def check_agreement(self):
        for key in KEYS:
            lanes = [self.turns[rank, key] for rank in range(self.size)]
            for turn in range(max(map(len, lanes))):
                self._check_round([lane[turn] if turn < len(lane) else None for lane in lanes])
        by_order = defaultdict(list)
        for made in self.made:
            if made.order is not None:
                by_order[made.order].append(made)
        delivered = defaultdict(list)
        for order, calls in by_order.items():
            kinds = {made.kind: made for made in calls}
            assert len({made.key for made in calls}) == 1
            assert "allreduce" not in kinds or len(kinds) == 1
            if "recv" in kinds and isinstance(outcome := kinds["recv"].outcome, Received):
                send = kinds["send"]
                assert (outcome.source, outcome.signature) == (
                    send.rank.number,
                    send.call.signature,
                )
                delivered[outcome.source, send.peer, send.key].append((order, send.serial))
        for messages in delivered.values():
            serials = [serial for _, serial in sorted(messages)]
            assert serials == sorted(serials)

    def _check_round(self, calls):
        heard = [c for c in calls if c and (c.order or not isinstance(c.outcome, Aborted | Lost))]
        if any(made.order for made in heard):
            assert all(calls) and len({made.call.signature for made in calls}) == 1
            assert len({made.order for made in heard}) == 1
            assert all(made.outcome == DONE or self.disturbed for made in heard)
        elif not self.disturbed:
            assert len({made.outcome for made in heard}) <= 1
            assert all(isinstance(made.outcome, Withdrawn | Mismatch) for made in heard)
        else:
            # Those that come too late for a round get whichever reason stands by then.
            late = (Gone, Withdrawn) if "ban" in self.troubles else Gone
            assert len({Gone if isinstance(m.outcome, late) else m.outcome for m in heard}) <= 1


class OrderedSchedule(Schedule):
    """Barriers under two keys, and half of the sends, are ordered."""

    def call(self, rank, kind, key, peer, signature):
        ordered = key != b"a" if kind == "allreduce" else kind == "send" and self.rng.random() < 0.5
        made = rank.submit(kind, key, peer, signature, ordered=ordered)
        self.made.append(made)
        if kind == "allreduce":
            self.turns[rank.number, key].append(made)

    def check_agreement(self):
        # A match is known by its send's signature, or by which use of its key it is.
        names = {
            made: (key, use)
            for (_, key), lane in self.turns.items()
            for use, made in enumerate(lane)
        }
        sends = {made.call.signature: made for made in self.made if made.kind == "send"}
        taken = defaultdict(set)
        for made in self.made:
            if not isinstance(outcome := made.outcome, Done | Received):
                continue
            leader = sends[outcome.signature] if made.kind == "recv" else made
            assert (outcome.sequence is not None) == leader.call.ordered
            if leader.call.ordered:
                taken[made.rank].add((outcome.sequence, names.get(made, leader.call.signature)))
        before = graphlib.TopologicalSorter()
        for matches in map(sorted, taken.values()):
            assert [turn for turn, _ in matches] == list(range(len(matches)))
            for (_, earlier), (_, later) in itertools.pairwise(matches):
                before.add(later, earlier)
        before.prepare()  # Raises unless one order of all the matches fits every rank's.


@pytest.mark.parametrize("kind", [Schedule, OrderedSchedule])
def test_ranks_agree_and_make_progress(kind):
    for seed in range(SCHEDULES):
        schedule = kind(seed)
        try:
            schedule.run()
            schedule.check_progress()
            schedule.check_agreement()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
