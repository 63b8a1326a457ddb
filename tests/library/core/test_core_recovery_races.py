"""Shrinks and grows that are cancelled, repeated or overtaken by a loss."""

import asyncio
import os
import signal
import threading
import time

import pytest
from ports import free_port
from test_core_recovery import die, form, work_until_broken
from waiting import PATIENCE, assert_usable, eventually, failure, results

import aiocoll
from aiocoll._control import parse_address
from aiocoll._control.membership import links
from aiocoll._control.status_query import query_status
from aiocoll._core import reactor
from aiocoll._runtime.lifecycle import GroupRuntime
from aiocoll.testing import Ranks

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("forked_ranks")]


@pytest.fixture
def place():
    yield {"address": f"127.0.0.1:{free_port()}"}
    aiocoll.destroy_group("elastic").wait(PATIENCE)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def cancel(pending, once=lambda: True):
    async def wait_and_cancel():
        task = asyncio.ensure_future(pending)
        await asyncio.sleep(0)
        assert eventually(once)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(wait_and_cancel())


def hold_opening(monkeypatch, rank):
    """Stop the rank's next group just before its backend opens."""
    reached, resume, open_on = threading.Event(), threading.Event(), GroupRuntime.open_on

    async def held(team, *rest):
        if team.rank == rank and not reached.is_set():
            reached.set()
            while not resume.is_set():
                await asyncio.sleep(0.005)
        return await open_on(team, *rest)

    monkeypatch.setattr(GroupRuntime, "open_on", held)
    return reached, resume


def waits(place):
    status = reactor.spawn(query_status(parse_address(place["address"]), None, PATIENCE)).result()
    ranks = [rank for group in status.groups for rank in group.ranks]
    return [[(wait.operation, wait.ranks) for wait in rank.waits] for rank in ranks]


def joiners(place):
    return (
        reactor.spawn(query_status(parse_address(place["address"]), None, PATIENCE))
        .result()
        .joiners
    )


@pytest.mark.parametrize(("size", "quitter"), [(2, 0), (2, 1), (3, 0), (3, 1)])
def test_a_rank_that_cancels_after_the_vote_cannot_go_on(place, monkeypatch, size, quitter):
    groups = form(size, **place)
    reached, _ = hold_opening(monkeypatch, quitter)
    pending = [group.shrink(min_size=1) for group in groups]
    cancel(pending.pop(quitter), reached.is_set)
    assert_usable(results(pending))
    error = failure(groups[quitter].shrink(min_size=1))
    assert isinstance(error, aiocoll.PeerLostError) and error.ranks == (quitter,)


def test_a_second_shrink_is_refused_while_the_first_opens(place, monkeypatch):
    groups = form(2, **place)
    reached, resume = hold_opening(monkeypatch, 0)
    pending = [group.shrink() for group in groups]
    assert reached.wait(PATIENCE)
    assert "already in shrink()" in str(failure(groups[0].shrink()))
    resume.set()
    assert_usable(results(pending))


def test_cancelled_waits_for_joiners_share_one_watch(place):
    _, group = form(2, **place)
    assert group.wait_joiners(0).wait(PATIENCE) == 0
    before = descriptors()
    for timeout in [None, 600] * 20:
        cancel(group.wait_joiners(timeout))
    assert group.wait_joiners(0).wait(PATIENCE) == 0
    assert descriptors() < before + 20
    waits = [group.wait_joiners() for _ in range(40)]
    assert group.wait_joiners(0).wait(PATIENCE) == 0
    assert descriptors() < before + 20
    waiting = aiocoll.join_running("elastic", **place)
    assert [each.wait(PATIENCE) for each in waits] == [1] * 40
    cancel(waiting)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_loss_ends_a_grow_and_leaves_the_newcomer_waiting(place, victim):
    groups = form(3, **place)
    waiting = aiocoll.join_running("elastic", **place)
    pending = [group.grow(2) for group in groups]
    assert eventually(lambda: waits(place) == [[("grow(2)", [])]] * 3)
    time.sleep(0.1)  # The last to call may not have heard yet that all have.
    groups.pop(victim).abort()
    failure(pending.pop(victim))
    for error in map(failure, pending):
        assert isinstance(error, aiocoll.PeerLostError) and error.ranks == (victim,)
    small = results(group.shrink() for group in groups)
    assert_usable(results([*(group.grow() for group in small), waiting]))


def test_an_abandoned_grow_holds_neither_a_newcomer_nor_the_next_call(place):
    first, second = form(2, **place)
    growing = first.grow()
    cancel(second.grow(), lambda: waits(place) == [[("grow(1)", [])]] * 2)
    assert eventually(lambda: waits(place) == [[("grow(1)", [1])], []])
    waiting = aiocoll.join_running("elastic", **place)
    assert second.wait_joiners().wait(PATIENCE) == 1
    assert joiners(place) == {"elastic": 1}
    assert_usable(results([growing, second.grow(), waiting]))


def test_status_names_the_ranks_that_a_shrink_waits_for(place):
    groups = form(3, **place)
    pending = groups[1].shrink()
    assert eventually(lambda: waits(place) == [[], [("shrink()", [0, 2])], []])
    results([groups[0].shrink(), pending, groups[2].shrink()])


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


def lose_the_majority_while_opening():
    group = aiocoll.join(heartbeat_timeout=600).wait()
    work_until_broken(group)
    if group.rank == 3:
        GroupRuntime.open_on = die
    error = failure(group.shrink())
    return error.ranks, "needs 3 ranks and found 2 of 4, without ranks 0, 3" in str(error)


def test_a_second_loss_is_reported_in_the_callers_numbering():
    with Ranks(lose_the_majority_while_opening, 4) as job:
        job.expect("ready")
        job.kill(0)
        assert job.results([1, 2]) == [((0, 3), True)] * 2


def freeze_while_opening():
    group = aiocoll.join(heartbeat_timeout=1.5).wait()
    work_until_broken(group)
    if group.rank == 1:
        with group.shrink(min_size=1) as small:
            group.close().wait()
            Ranks.report("shrunk", small.parent_ranks)
            return Ranks.hear("end")
    open_on = GroupRuntime.open_on

    def freeze(*arguments):
        GroupRuntime.open_on = open_on
        os.kill(os.getpid(), signal.SIGSTOP)
        return open_on(*arguments)

    GroupRuntime.open_on = freeze
    return [failure(group.shrink(min_size=1)).ranks for _ in range(2)]


def test_a_rank_that_freezes_during_a_shrink_cannot_go_on():
    with Ranks(freeze_while_opening, 3) as job:
        job.expect("ready")
        job.kill(0)
        assert job.expect("shrunk", [1]) == [[1]]
        job.resume(2)
        assert job.results([2]) == [[(2,), (2,)]]


def die_while_an_engine_waits_to_connect():
    from aiocoll._log.shared_memory import SharedMemory

    opened = SharedMemory.__init__

    def connect_for_ever(self, context):
        if context.world_size == 4:
            context.exchange(b"")
            if context.rank == 3:
                time.sleep(0.1)  # The others have the exchange's result by now.
                die()
            if context.rank == 1:
                threading.Event().wait()
        else:
            opened(self, context)

    group = aiocoll.join().wait()
    SharedMemory.__init__ = connect_for_ever
    work_until_broken(group)
    with group.shrink() as group:
        return group.parent_ranks


def test_an_engine_that_waits_for_a_dead_rank_does_not_hang_the_shrink():
    with Ranks(die_while_an_engine_waits_to_connect, 5) as job:
        job.expect("ready")
        job.kill(4)
        assert job.results([0, 1, 2]) == [[0, 1, 2]] * 3
