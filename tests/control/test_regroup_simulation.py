"""Drives shrink and grow through seeded schedules of delay, giving up and death, with no sockets.

AIOCOLL_SCHEDULES sets how many.
"""

import os
from collections import Counter

from test_membership_state import World

from aiocoll._control.membership.vote import Intake, Proposal, Regroup
from aiocoll._control.transport.messages import Member

SCHEDULES = int(os.environ.get("AIOCOLL_SCHEDULES", "500"))


class Caller:
    """Stands in for a rank's driver. With a plan or a refusal, it closes the old channel."""

    def __init__(self, node, count, min_size):
        self.node, self.count, self.min_size = node, count, min_size
        self.regroup = Regroup(node.state)
        self.calls = 0
        self.recruiting = False
        self.outcome = None

    @property
    def active(self):
        return self.node.alive and not self.node.state.leaving

    def call(self):
        """Call, or give up on the last call and call again."""
        if self.outcome is None:
            self.regroup.abandon()
            self.calls += 1
            name = f"{self.node.rank}.{self.calls}"
            self.regroup.request(Proposal(name, b"", self.calls, self.count, self.min_size))

    def work(self, rng):
        """Do one thing, and say whether there was any."""
        events = self.node.events
        if events:
            name, *arguments = events.popleft()
            step = self.regroup.advance(arguments[0].parts) if name == "outcome" else None
            if name == "outcome" and self.regroup.step == "lead":
                self.recruiting = True
            elif step is not None:
                assert self.outcome is None
                self.outcome = step
            if name == "abandoned":
                self.regroup.recruited(Intake())
            self.regroup.departed()
        elif self.recruiting:
            self.recruiting = False
            newcomer = Member(b"", rng.randrange(65536), b"", b"")
            self.regroup.recruited(Intake([newcomer] * self.count))
        elif self.outcome is not None:
            self.node.state.leave(clean=True)
        else:
            return False
        return True


def play(seed):
    size = 1 + seed % 6
    world = World(size, seed)
    rng = world.rng
    count, min_size = rng.choice([0, 0, 1, 2]), rng.choice([size // 2 + 1, 1])
    callers = [Caller(node, count, min_size) for node in world.nodes]
    victims = rng.sample(range(size), rng.randrange(size))
    fickle = rng.sample(range(size), rng.choice([0, 0, 1]))
    actions = [("die", r) for r in victims] + [("call", r) for r in [*range(size), *fickle]]
    rng.shuffle(actions)
    for action, rank in actions:
        if action == "die" and callers[rank].node.alive:
            callers[rank].node.stop(lose_unsent=True)
        elif action == "call" and callers[rank].active:
            callers[rank].call()
        for _ in range(rng.randrange(rng.choice([4, 30 * size]))):
            if (caller := rng.choice(callers)).active:
                caller.work(rng)
                caller.node.state.announce()
            world.step()
    for _ in range(1000):
        world.settle()
        if not sum(caller.work(rng) for caller in callers if caller.active):
            return callers, victims, fickle
    raise AssertionError(f"seed {seed} never came to rest")


def test_survivors_agree_on_one_new_channel_or_on_a_refusal():
    endings = Counter()
    for seed in range(SCHEDULES):
        callers, victims, fickle = play(seed)
        survivors = [caller for caller in callers if caller.node.rank not in victims]
        ranks, least = {caller.node.rank for caller in survivors}, callers[0].min_size
        assert all(caller.outcome is not None for caller in survivors), seed
        # One that gave up after its vote has missed that channel, and is on its own.
        steady = [caller for caller in survivors if caller.node.rank not in fickle]
        assert len({caller.outcome.refusal is None for caller in steady}) <= 1, seed
        # Only a grow is called off by a death that leaves enough ranks.
        excuses = {"lost"} if victims and callers[0].count else set()
        if steady and not fickle and len(ranks) >= least:
            assert steady[0].outcome.refusal in {None, *excuses}, seed
        entitled = callers if least > len(callers) / 2 else steady
        plans = [
            caller.outcome for caller in entitled if caller.outcome and not caller.outcome.refusal
        ]
        for plan in plans:
            assert plan == plans[0], seed
            assert list(plan.members) == sorted(plan.members), seed
            assert len(plan.members) >= least and ranks <= plan.members.keys(), seed
            assert len(plan.intake.joiners) == callers[0].count, seed
        for caller in survivors:
            assert caller.outcome.refusal in {None, "too few", *excuses}, seed
            endings["refusal" if caller.outcome.refusal else "plan"] += 1
    assert SCHEDULES < 100 or (endings["plan"] and endings["refusal"])
