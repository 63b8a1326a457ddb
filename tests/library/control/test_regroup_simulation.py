"""Drives shrink, grow and replace through seeded schedules, with no sockets.

Ranks are slow, give up, die, close, freeze and are cut off. AIOCOLL_SCHEDULES sets how many.
"""

import os
from collections import Counter

import pytest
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
        self.has_successor = False

    @property
    def active(self):
        return self.node.alive and not self.node.frozen and not self.node.state.leaving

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
                self.outcome, self.has_successor = step, not step.refusal
            if name == "abandoned":
                self.regroup.recruited(Intake())
            self.regroup.departed()
        elif self.recruiting:
            self.recruiting = False
            newcomer = Member(b"", rng.randrange(65536), b"", b"")
            count = rng.randrange(3) if self.count == "waiting" else self.regroup.search.count
            self.regroup.recruited(Intake([newcomer] * count))
        elif self.has_successor or (
            self.outcome is not None and self.outcome.refusal != "unchanged"
        ):
            self.close()
        else:
            return False
        return True

    def close(self):
        self.node.state.leave(clean=True, retires=not self.has_successor)


def run_a_little(world, callers):
    rng = world.rng
    for _ in range(rng.randrange(rng.choice([4, 30 * len(callers)]))):
        if (caller := rng.choice(callers)).active:
            caller.work(rng)
            caller.node.state.announce()
        world.step()


def run_to_rest(world, callers):
    for _ in range(1000):
        world.settle()
        if not sum(caller.work(world.rng) for caller in callers if caller.active):
            return
    raise AssertionError("it never came to rest")


def in_any_order(world, callers, actions):
    world.rng.shuffle(actions)
    for caller, action in actions:
        if caller.active:
            action(caller)
        run_a_little(world, callers)
    run_to_rest(world, callers)


def begin(seed, count=0, min_size=0):
    world = World(2 + seed % 6, seed)
    return world, [Caller(node, count, min_size) for node in world.nodes]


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
        run_a_little(world, callers)
    run_to_rest(world, callers)
    return callers, victims, fickle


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


@pytest.mark.parametrize("count", ["vacant", "waiting"])
def test_deaths_do_not_end_a_replace_or_a_grow_by_whoever_waits(count):
    for seed in range(SCHEDULES // 2):
        world, callers = begin(seed, count, min_size=1)
        victims = world.rng.sample(callers, world.rng.randrange(len(callers)))
        deaths = [(each, lambda it: it.node.stop(lose_unsent=True)) for each in victims]
        in_any_order(world, callers, deaths + [(each, Caller.call) for each in callers])
        plan, *others = [each.outcome for each in callers if each not in victims]
        assert all(other == plan for other in others), seed
        assert {each.node.rank for each in callers if each not in victims} <= plan.members.keys()
        size = len(plan.members) + len(plan.intake.joiners)
        same = count == "waiting" and size == len(plan.members) == len(callers)
        assert plan.refusal == ("unchanged" if same else None), seed
        assert count == "waiting" or size == len(callers), seed


def test_all_drop_the_union_of_the_excluded_whether_those_answer_or_not():
    for seed in range(SCHEDULES // 2):
        world, callers = begin(seed, min_size=1)
        rng = world.rng
        dropped = rng.sample(range(len(callers)), rng.randrange(1, len(callers)))
        kept = [each for each in callers if each.node.rank not in dropped]
        names = {each: set(rng.sample(dropped, rng.randrange(len(dropped) + 1))) for each in kept}
        names[rng.choice(kept)].update(dropped)
        for rank in dropped:
            world.nodes[rank].frozen = rng.random() < 0.5

        def call(caller, names=names):
            caller.node.state.exclude(names.get(caller, ()))
            caller.call()

        in_any_order(world, callers, [(each, call) for each in callers])
        for each in kept:
            assert each.outcome and not each.outcome.refusal, seed
            assert list(each.outcome.members) == [it.node.rank for it in kept], seed
        for rank in dropped:
            assert callers[rank].outcome is None, seed
            # Behind a frozen hub, it takes a heartbeat timeout to hear of it.
            deaf = any(node.frozen for node in world.nodes[: rank + 1])
            assert deaf or world.nodes[rank].state.leaving, seed


def test_ranks_that_closed_do_not_count_against_the_majority():
    for seed in range(SCHEDULES // 2):
        world, callers = begin(seed)
        for node in world.nodes:
            node.state.shares_host = lambda rank: True
        closing = world.rng.sample(callers, world.rng.randrange(len(callers)))
        actions = [(each, Caller.close if each in closing else Caller.call) for each in callers]
        in_any_order(world, callers, actions)
        ranks = [each.node.rank for each in callers if each not in closing]
        for rank in ranks:
            assert callers[rank].outcome.refusal is None, seed
            assert list(callers[rank].outcome.members) == ranks, seed


def test_two_sides_never_both_go_on_whoever_has_closed():
    went_on = 0
    for seed in range(SCHEDULES):
        world, callers = begin(seed)
        rng = world.rng
        side = rng.sample(range(len(callers)), rng.randrange(1, len(callers)))
        actions = [(each, rng.choice([Caller.close, Caller.call, Caller.call])) for each in callers]
        actions.append((rng.choice(callers), lambda _, world=world, side=side: world.cut(side)))
        in_any_order(world, callers, actions)
        # A group works only if every one of its ranks has begun it.
        plans = Counter(tuple(each.outcome.members) for each in callers if each.has_successor)
        whole = [members for members, ranks in plans.items() if ranks == len(members)]
        assert len(whole) <= 1, seed
        went_on += len(whole)
    assert went_on > SCHEDULES // 10
