"""Shrinks and grows that are cancelled, repeated or overtaken by a loss."""

import os
import threading
import time

import pytest
from commands import status
from internals import FOR_GOOD
from internals.faults import before, die, freeze, hold_opening, instead, on_call
from ports import free_port
from test_core_recovery import form, work_until_broken
from waiting import PATIENCE, assert_usable, cancel_waits, eventually, failure, results

import aiocoll
from aiocoll.testing import Ranks

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("forked_ranks")]


@pytest.fixture
def place():
    yield {"address": f"127.0.0.1:{free_port()}"}
    aiocoll.destroy_group("elastic").wait(PATIENCE)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def cancel(pending, once=lambda: True):
    reached = []
    (task,) = cancel_waits([pending], lambda: reached.append(eventually(once)))
    assert reached == [True] and task.cancelled()


def waits(place):
    ranks = [rank for group in status(place["address"])["groups"] for rank in group["ranks"]]
    return [[(wait["operation"], wait["ranks"]) for wait in rank["waits"]] for rank in ranks]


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
    at_first = descriptors()
    for timeout in [None, 600] * 20:
        cancel(group.wait_joiners(timeout))
    assert group.wait_joiners(0).wait(PATIENCE) == 0
    assert descriptors() < at_first + 20
    waits = [group.wait_joiners() for _ in range(40)]
    assert group.wait_joiners(0).wait(PATIENCE) == 0
    assert descriptors() < at_first + 20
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
    assert status(place["address"])["joiners"] == {"elastic": 1}
    assert_usable(results([growing, second.grow(), waiting]))


def test_status_names_the_ranks_that_a_shrink_waits_for(place):
    groups = form(3, **place)
    pending = groups[1].shrink()
    assert eventually(lambda: waits(place) == [[], [("shrink()", [0, 2])], []])
    results([groups[0].shrink(), pending, groups[2].shrink()])


def lose_the_majority_while_opening():
    group = aiocoll.join(heartbeat_timeout=600).wait()
    work_until_broken(group)
    if group.rank == 3:
        before(FOR_GOOD, "opening", die)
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
    before(FOR_GOOD, "opening", on_call(0, freeze))
    return [failure(group.shrink(min_size=1)).ranks for _ in range(2)]


def test_a_rank_that_freezes_during_a_shrink_cannot_go_on():
    with Ranks(freeze_while_opening, 3) as job:
        job.expect("ready")
        job.kill(0)
        assert job.expect("shrunk", [1]) == [[1]]
        job.resume(2)
        assert job.results([2]) == [[(2,), (2,)]]


def die_while_an_engine_waits_to_connect():
    def connect_for_ever(opened, self, context):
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
    instead(FOR_GOOD, "sharing memory", connect_for_ever)
    work_until_broken(group)
    with group.shrink() as group:
        return group.parent_ranks


def test_an_engine_that_waits_for_a_dead_rank_does_not_hang_the_shrink():
    with Ranks(die_while_an_engine_waits_to_connect, 5) as job:
        job.expect("ready")
        job.kill(4)
        assert job.results([0, 1, 2]) == [[0, 1, 2]] * 3
