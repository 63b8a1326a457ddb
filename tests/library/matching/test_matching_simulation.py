"""Random schedules of delay, withdrawal, refusal, bans, closes and death, against the model.

AIOCOLL_SCHEDULES sets how many.
"""

import os
import random
from collections import Counter
from functools import partial

import pytest
from matching_world import SLICE, World
from msgspec.structs import astuple

from aiocoll._core.outcomes import Aborted, Lost

SCHEDULES = int(os.environ.get("AIOCOLL_SCHEDULES", "300"))
KEYS = [b"", b"a", b"any source", b"ordered", b"large"]
TROUBLES = {"withdraw": 0.4, "refuse": 0.4, "ban": 0.3, "close": 0.4, "abort": 0.1, "die": 0.15}


class Schedule:
    """With ``leavers``, that many of the first ranks close, and the others only send messages."""

    def __init__(self, rng, world, leavers):
        self.rng, self.world, self.leavers = rng, world, leavers
        self.made = []
        self.culprits = set()
        self.troubles = [each for each, chance in TROUBLES.items() if rng.random() < chance]
        self.scripts = [[] for _ in world.ranks]
        for number in range(rng.randint(1, 16)):
            self._write_operation(number)
        for script, rank in zip(self.scripts, world.ranks, strict=True):
            rng.shuffle(script)
            for trouble in self.troubles:
                if trouble != "refuse" and rng.random() < 0.4:
                    act = partial(getattr(self, trouble), rank)
                    script.insert(rng.randint(0, len(script)), act)
            if rank.number < leavers or ("close" in self.troubles and rng.random() < 0.5):
                script.append(partial(self.close, rank))

    def _write_operation(self, number):
        rng, ranks = self.rng, self.world.ranks
        key = rng.choice(KEYS)
        if rng.random() < (0.1 if self.leavers else 0.5):
            calls = [(rank, "allreduce", None, "xy"[rng.random() < 0.05]) for rank in ranks]
        else:
            sender, receiver = rng.choices(ranks[self.leavers * (rng.random() < 0.9) :], k=2)
            source = None if key == b"any source" and rng.random() < 0.7 else sender.number
            calls = [
                (sender, "send", receiver.number, f"m{number}"),
                (receiver, "recv", source, "mn"[rng.random() < 0.05]),
            ]
        for rank, kind, peer, signature in calls:
            self.scripts[rank.number].append(partial(self.call, rank, kind, key, peer, signature))

    def call(self, rank, kind, key, peer, signature):
        if "refuse" in self.troubles and self.rng.random() < 0.1:
            return rank.refuse(kind, key, peer)
        options = {"ordered": key == b"ordered" and kind != "recv"}
        options["slices"] = 3 if key == b"large" else 1
        self.made.append(rank.submit(kind, key, peer, signature, **options))

    def withdraw(self, rank):
        for made in self.made:
            if made.owner is rank and self.rng.random() < 0.4:
                made.withdraw(self.rng.choice(["withdrawn", "timeout"]))

    def ban(self, rank):
        rank.ban(self.rng.choice(KEYS[1:]))

    def close(self, rank):
        rank.close()

    def abort(self, rank):
        if not rank.closed:
            self.culprits.add(rank.number)
            rank.close([rank.number])

    def die(self, rank):
        self.culprits.add(rank.number)
        rank.die()

    def run(self):
        rng, world = self.rng, self.world
        eagerness = rng.choice([0.05, 0.3, 0.9])
        pace = [rng.choice([1, 1, 0.1]) for _ in world.ranks]
        while True:
            steps = world.steps()
            ready = [r.number for r in world.ranks if self.scripts[r.number] and not r.gone]
            if ready and (not steps or rng.random() < eagerness):
                (number,) = rng.choices(ready, [pace[each] for each in ready])
                self.scripts[number].pop(0)()
            elif steps:
                rng.choice(steps)()
            elif not self._announce_break():
                return

    def _announce_break(self):
        """As `LogLink` does, for a rank whose last record came too late for a sequencer."""
        ranks, model = self.world.ranks, self.world.model
        staying = [rank for rank in ranks if not rank.closed]
        stranded = {g for r in staying for g in r.known_gone if r.native.progress_with(g)}
        for gone in stranded:
            assert not all(made.succeeded for made in model.transfers[gone])
        self.culprits |= stranded
        if model.blamed or not staying or not self.culprits:
            return False
        assert ranks[0].closed
        for rank in staying:
            rank.close([min(self.culprits)])
        return True

    def check(self):
        model = self.world.model
        blamed = self.culprits | set(model.blamed)
        for made in self.made:
            outcome = made.outcome
            if isinstance(outcome, Aborted):
                assert made.owner.leaving
            elif isinstance(outcome, Lost):
                assert outcome.ranks and set(outcome.ranks) <= blamed
            elif outcome is None:
                assert made.expected is None and not blamed and not made.owner.closed
            else:
                assert type(outcome) is type(made.expected)
                assert astuple(outcome) == astuple(made.expected)
                wanted = sum(each.values for each in made.sources or [made])
                assert made.array[::SLICE].tolist() == wanted.tolist()


@pytest.mark.timeout(120 + SCHEDULES)
@pytest.mark.parametrize("handovers", [False, True], ids=["anything", "handovers"])
def test_every_call_ends_as_the_model_says(handovers):
    seen = Counter()
    for seed in range(SCHEDULES):
        rng = random.Random(seed)
        size = rng.randint(3, 6) if handovers else rng.randint(1, 5)
        try:
            with World(size, bypass=rng.random() < 0.6) as world:
                schedule = Schedule(rng, world, rng.randint(1, size - 2) if handovers else 0)
                schedule.run()
                schedule.check()
                seen.update(type(made.outcome).__name__ for made in schedule.made)
                seen["several handovers"] += world.handovers > 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    print(dict(seen))
    for each in ("Done", "Received", "Mismatch", "Withdrawn", "Gone", "Lost", "several handovers"):
        assert seen[each], f"no schedule came to {each}"
