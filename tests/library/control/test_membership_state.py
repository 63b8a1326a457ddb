"""Drives the membership state machines through seeded schedules, with no sockets."""

import asyncio
import random
from collections import deque

import pytest

from aiocoll._control.membership import links
from aiocoll._control.membership.state import Membership
from aiocoll._control.transport.messages import Bye, Failure, Result, decode, encode


class Link:
    """Two ordered streams, in which ``None`` is the end."""

    def __init__(self, caller, callee):
        self.caller, self.callee = caller, callee
        self.up, self.down = deque(), deque()


class Node:
    def __init__(self, world, rank, size):
        self.world, self.rank = world, rank
        self.alive, self.frozen = True, False
        self.dialled, self.accepted = {}, {}
        self.events = deque()
        self.state = Membership(rank, size, self, lambda *it: self.events.append(it))

    def dial(self, rank, briefly):
        self.dialled[rank] = Link(self.rank, rank)
        self.world.links.append(self.dialled[rank])

    def hang_up(self, rank):
        self.dialled.pop(rank).up.append(None)

    def tell(self, rank, message):
        self.dialled[rank].up.append(encode(message))

    def answer(self, ranks, message):
        for rank in ranks:
            if rank in self.accepted:
                self.accepted[rank].down.append(encode(message))

    def stop(self, lose_unsent=False):
        self.alive = False
        streams = [link.up for link in self.dialled.values()]
        for stream in streams + [link.down for link in self.accepted.values()]:
            if lose_unsent and self.world.rng.random() < 0.5:
                stream.clear()
            stream.append(None)

    def heard(self, name):
        return [event[1:] for event in self.events if event[0] == name]


class World:
    def __init__(self, size, seed=0):
        self.rng = random.Random(seed)
        self.links = []
        self.apart = set()  # These ranks and the others cannot reach each other.
        self.nodes = [Node(self, rank, size) for rank in range(size)]
        self.settle()

    def step(self):
        ready = [
            (link, stream)
            for link in self.links
            for stream, reader in ((link.up, link.callee), (link.down, link.caller))
            if stream and not self.nodes[reader].frozen
        ]
        if not ready:
            return False
        link, stream = self.rng.choice(ready)
        frame = stream.popleft()
        node = self.nodes[link.callee if stream is link.up else link.caller]
        if (link.caller in self.apart) != (link.callee in self.apart):
            self.links.remove(link)
            self.time_out(link)
            return True
        if not node.alive:
            if stream is link.up:
                link.down.append(None)
            return True
        if stream is link.down:
            if node.dialled.get(link.callee) is not link:
                return True
            if frame is None:
                node.state.callee_down(link.callee, silent=False)
            else:
                node.state.from_callee(link.callee, decode(frame))
        elif frame is not None:
            node.accepted[link.caller] = link
            node.state.from_caller(link.caller, decode(frame))
        elif node.accepted.get(link.caller) is link:
            node.state.caller_down(link.caller)
        if node.state.left:
            node.stop()
        return True

    def cut(self, ranks):
        self.apart = set(ranks)
        for link in self.links:
            if (link.caller in self.apart) != (link.callee in self.apart):
                link.up.append(None)

    def time_out(self, link):
        caller, callee = self.nodes[link.caller], self.nodes[link.callee]
        if callee.alive and callee.accepted.get(link.caller) is link:
            callee.state.caller_down(link.caller)
        if caller.alive and caller.dialled.get(link.callee) is link:
            # A firewall may refuse the call, which looks like a rank that has closed.
            caller.state.callee_down(link.callee, silent=self.rng.random() < 0.5)

    def settle(self):
        while True:
            for node in self.nodes:
                if node.alive and node.state.left:
                    node.stop()
                elif node.alive and not node.frozen:
                    node.state.announce()
                    node.state.look_for(node.state.awaited())
            if not self.step():
                return


@pytest.mark.parametrize("deaths", [False, True])
def test_survivors_agree_and_every_exchange_ends(deaths):
    for seed in range(400):
        size = 2 + seed % 5
        world = World(size, seed)
        rng = world.rng
        leavers = rng.sample(range(size), rng.randrange(size))
        actions = [("go", r) for r in leavers] + [("exchange", r) for r in range(size)] * 3
        rng.shuffle(actions)
        for action, rank in actions:
            node = world.nodes[rank]
            if action == "go" and deaths:
                node.stop(lose_unsent=True)
            elif action == "go":
                node.state.leave(clean=True)
            elif node.alive and not node.state.leaving:
                node.state.contribute("tag", bytes([rank]))
            for _ in range(rng.randrange(6)):
                world.step()
        world.settle()

        survivors = [node for node in world.nodes if node.alive]
        assert [node.rank for node in survivors] == sorted(set(range(size)) - set(leavers)), seed
        successes = set()
        for node in survivors:
            assert node.state.hub == survivors[0].rank, seed
            assert sorted(node.state.gone) == sorted(leavers), seed
            assert deaths or not node.heard("peers_lost"), seed
            outcomes = [outcome for (outcome,) in node.heard("outcome")]
            assert sorted(outcome.key[1] for outcome in outcomes) == [0, 1, 2], seed
            for outcome in outcomes:
                if isinstance(outcome, Result):
                    assert outcome.parts == [bytes([rank]) for rank in range(size)], seed
                else:
                    assert outcome.ranks and set(outcome.ranks) <= set(leavers), seed
            successes.add(frozenset(o.key for o in outcomes if isinstance(o, Result)))
        assert len(successes) == 1, seed


def test_a_result_that_reached_one_spoke_reaches_all_after_the_hub_dies():
    world = World(3)
    hub, first, second = world.nodes
    first.state.contribute("tag", b"1")
    second.state.contribute("tag", b"2")
    world.settle()
    hub.state.contribute("tag", b"0")
    hub.accepted[1].down.clear()
    hub.stop()
    world.settle()
    assert [outcome.parts for (outcome,) in first.heard("outcome")] == [[b"0", b"1", b"2"]]


def test_a_closing_hub_hands_its_part_over_and_is_blamed_only_without_one():
    world = World(3)
    world.nodes[0].state.contribute("given", b"0")
    world.nodes[0].state.leave(clean=True)
    world.settle()
    for tag in ("given", "not given"):
        for node in world.nodes[1:]:
            node.state.contribute(tag, b"x")
        world.settle()
    (given,), (not_given,) = world.nodes[2].heard("outcome")
    assert given.parts == [b"0", b"x", b"x"]
    assert not_given == Failure(("not given", 0), [0])


def test_a_spoke_whose_link_broke_is_evicted_and_blames_nobody():
    world = World(3)
    link = world.nodes[1].dialled[0]
    link.up.append(None)
    link.down.append(None)
    world.settle()
    assert list(world.nodes[1].events) == [("evicted",)]
    assert list(world.nodes[2].events) == [("peers_lost", [1])]


def test_a_rank_that_cannot_dial_blames_nobody():
    world = World(3)
    _, successor, spoke = (node.state for node in world.nodes)
    for state in (successor, spoke):
        state.from_callee(0, Bye(clean=True, parts=[]))
    successor.look_for([2])
    successor.callee_down(2, tried=False)
    spoke.callee_down(1, tried=False)
    assert successor.awaited() == [2]
    assert world.nodes[2].events[-1] == ("evicted",)
    assert successor.gone == spoke.gone == {0: True}


def test_a_new_hub_holds_messages_for_a_spoke_that_has_not_called_yet():
    world = World(3)
    world.nodes[0].state.leave(clean=True)
    successor = world.nodes[1].state
    successor.from_callee(0, decode(world.nodes[1].dialled[0].down.popleft()))
    successor.send_from_hub([2], b"owed")
    successor.leave(clean=True)
    world.settle()
    assert world.nodes[2].heard("from_hub") == [(b"owed",)]
    assert world.nodes[2].state.gone == {0: True, 1: True}


@pytest.mark.parametrize("spokes_live", [True, False])
def test_a_hub_that_wakes_asks_before_it_blames_any_of_many_spokes(spokes_live):
    world = World(40)
    hub = world.nodes[0]
    hub.state.was_paused = True
    for node in world.nodes[1:]:
        hub.state.caller_down(node.rank)
        node.alive = spokes_live
    world.settle()
    lost = sorted(rank for (ranks,) in hub.heard("peers_lost") for rank in ranks)
    assert (lost, hub.heard("evicted")) == (([], [()]) if spokes_live else ([*range(1, 40)], []))


def test_only_a_few_old_groups_keep_listening():
    class Fake:
        closed = False

        def go_dormant(self):
            pass

        async def close(self):
            self.closed = True

    lineage, old = links.Lineage(), [Fake() for _ in range(8)]
    lineage.open = len(old)
    for place, each in enumerate(old[:-1]):
        asyncio.run(lineage.leave(each, lost_a_member=place < 6))
    assert [each.closed for each in old[:-1]] == [True] * 2 + [False] * 4 + [True]
    asyncio.run(lineage.leave(old[-1], lost_a_member=True))
    assert all(each.closed for each in old)
