"""Shrinking and growing, with ranks that are really killed and frozen."""

import numpy as np
import pytest
from internals import FOR_GOOD
from internals.faults import before, die
from ports import free_port
from waiting import PATIENCE, assert_usable, eventually, failure, results

import aiocoll
from aiocoll.testing import Ranks

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("forked_ranks")]

TOKEN = "0123456789abcdef" * 2


def total(group, value):
    return int(group.allreduce(np.full(1, value)).wait()[0])


def work_until_broken(group):
    total(group, 1)
    Ranks.report("ready")
    with pytest.raises(aiocoll.PeerLostError):
        while True:
            total(group, 1)


def shrink_then_grow(backend):
    old = aiocoll.join(backend=backend, heartbeat_timeout=600).wait()
    work_until_broken(old)
    small = old.shrink().wait()
    Ranks.report("shrunk", (small.rank, small.parent_ranks, total(small, 10**old.rank), old.closed))
    assert small.wait_joiners().wait() == 1
    with small.grow() as big:
        return big.rank, big.parent_ranks, total(big, 1), small.closed


def newcomer(backend):
    with aiocoll.join_running(backend=backend) as group:
        return group.rank, group.parent_ranks, total(group, 1), True


@pytest.mark.parametrize(
    ("victim", "scheme", "token"),
    [(0, "tcp", ""), (0, "file", TOKEN), (0, "ipc", ""), (2, "tcp", TOKEN)],
)
def test_survivors_shrink_and_admit_a_replacement(backend, victim, scheme, token, tmp_path_factory):
    place = f"127.0.0.1:{free_port()}" if scheme == "tcp" else tmp_path_factory.mktemp("r") / "at"
    env = {"AIOCOLL_ADDRESS": f"{scheme}://{place}", "AIOCOLL_TOKEN": token}
    survivors = [rank for rank in range(3) if rank != victim]
    with (
        Ranks(shrink_then_grow, 3, backend, env=env) as job,
        Ranks(newcomer, 1, backend, env=env) as late,
    ):
        job.expect("ready")
        job.kill(victim)
        expected = sum(10**rank for rank in survivors)
        assert job.expect("shrunk", survivors) == [(r, survivors, expected, True) for r in (0, 1)]
        grown = job.results(survivors) + late.results()
        assert grown == [(rank, [0, 1, None], 3, True) for rank in range(3)]
        assert [job.stderr(rank) for rank in survivors] + [late.stderr(0)] == [""] * 3


def die_while_shrinking(backend, second, moment):
    group = aiocoll.join(backend=backend, heartbeat_timeout=600).wait()
    work_until_broken(group)
    if group.rank == second:
        before(FOR_GOOD, moment, die)
    with group.shrink(min_size=2) as small:
        return small.parent_ranks, total(small, 10**group.rank)


@pytest.mark.parametrize(
    ("second", "moment"), [(1, "voting"), (3, "voting"), (1, "reconnecting"), (2, "opening")]
)
def test_a_second_rank_dies_during_the_shrink(backend, second, moment):
    survivors = [rank for rank in (1, 2, 3) if rank != second]
    with Ranks(die_while_shrinking, 4, backend, second, moment) as job:
        job.expect("ready")
        job.kill(0)
        assert job.results(survivors) == [(survivors, sum(10**r for r in survivors))] * 2


def be_a_minority(backend):
    group = aiocoll.join(backend=backend, heartbeat_timeout=600).wait()
    work_until_broken(group)
    refusals = [failure(group.shrink()), failure(group.shrink(min_size=3))]
    with group.shrink(min_size=2) as small:
        return [(type(each), each.ranks) for each in refusals], small.parent_ranks, total(small, 1)


def test_half_a_group_goes_on_only_when_told_to(backend):
    with Ranks(be_a_minority, 4, backend) as job:
        job.expect("ready")
        job.kill(0)
        job.kill(2)
        assert job.results([1, 3]) == [([(aiocoll.PeerLostError, (0, 2))] * 2, [1, 3], 2)] * 2


def freeze_and_come_back(backend, victim):
    options = {"backend": backend, "heartbeat_timeout": 1.5}
    group = aiocoll.join(**options).wait()
    work_until_broken(group)
    if group.rank == victim:
        error = failure(group.shrink(min_size=1))
        assert isinstance(error, aiocoll.PeerLostError) and error.ranks == (victim,)
        group.close().wait()
        joining = aiocoll.join_running(**options)
    else:
        small = group.shrink().wait()
        group.close().wait()
        Ranks.report("shrunk")
        while not small.broadcast_object(small.wait_joiners(0.05).wait()).wait():
            assert total(small, 1) == 2
        joining = small.grow()
    with joining as big:
        return big.allgather_object(group.rank).wait()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_wakes_cannot_go_on_but_can_be_admitted(backend, victim):
    survivors = [rank for rank in range(3) if rank != victim]
    with Ranks(freeze_and_come_back, 3, backend, victim) as job:
        job.expect("ready")
        job.stop(victim)
        job.expect("shrunk", survivors)
        job.resume(victim)
        assert job.results() == [[*survivors, victim]] * 3


def join_twice(backend, restarted):
    if not restarted:
        with aiocoll.join(backend=backend) as group:
            work_until_broken(group)
    with aiocoll.join(backend=backend) as group:
        return total(group, 1)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_restarted_process_joins_the_same_name(backend, victim):
    env = {"AIOCOLL_ADDRESS": f"127.0.0.1:{free_port()}"}
    again = {**env, "AIOCOLL_RANK": str(victim), "AIOCOLL_WORLD_SIZE": "2"}
    source = f"import test_core_recovery as t; print(t.join_twice({backend!r}, True))"
    with Ranks(join_twice, 2, backend, False, env=env) as job:
        job.expect("ready")
        job.kill(victim)
        with Ranks(source, 1, env=again) as restarted:
            assert (job.results([1 - victim]), restarted.results()) == ([2], ["2\n"])


@pytest.fixture
def place(backend):
    yield {"address": f"127.0.0.1:{free_port()}", "backend": backend}
    aiocoll.destroy_group("elastic").wait(PATIENCE)


def form(size, **options):
    return results(aiocoll.join("elastic", rank=r, world_size=size, **options) for r in range(size))


def test_a_group_of_one_grows_and_admits_in_order_of_arrival(place):
    (alone,) = form(1, **place)
    assert alone.wait_joiners(0).wait(PATIENCE) == 0
    waiting = []
    for count in (1, 2, 3):
        waiting.append(aiocoll.join_running("elastic", **place))
        assert eventually(lambda count=count: alone.wait_joiners().wait(PATIENCE) == count)
    three = results([alone.grow(2), *waiting[:2]])
    assert [(g.rank, g.parent_ranks) for g in three] == [(r, [0, None, None]) for r in range(3)]
    assert three[2].wait_joiners().wait(PATIENCE) == 1
    four = results([*(group.grow() for group in three), waiting[2]])
    assert_usable(four)


def test_calls_that_fail_leave_the_group_usable(place):
    groups = form(2, join_timeout=1, **place)
    late = failure(groups[0].shrink())
    assert isinstance(late, aiocoll.CollectiveTimeout) and late.ranks == (1,)
    for error in map(failure, [group.grow(group.rank + 1) for group in groups]):
        assert error.calls == {0: "grow(1)", 1: "grow(2)"}
    for error in map(failure, [group.grow() for group in groups]):
        assert isinstance(error, aiocoll.RendezvousError) and "only 0 of 1" in str(error)
    assert "grow()" in str(failure(aiocoll.join_running("elastic", join_timeout=0.3, **place)))
    assert_usable(groups)
    assert_usable(results(group.shrink() for group in groups))


def test_closing_ends_a_wait_for_joiners_and_a_shrink(place):
    first, _ = form(2, **place)
    pending = [first.wait_joiners(), first.shrink()]
    assert "already in shrink()" in str(failure(first.shrink()))
    first.close().wait(PATIENCE)
    assert [type(failure(each)) for each in pending] == [aiocoll.GroupClosedError] * 2


def test_a_newcomer_needs_the_token(place):
    form(2, token=TOKEN, **place)
    error = failure(aiocoll.join_running("elastic", token=TOKEN[::-1], **place))
    assert isinstance(error, aiocoll.RendezvousError) and "different token" in str(error)


def test_a_group_with_no_address_can_shrink_but_not_grow(backend):
    with aiocoll.join(backend=backend) as group:
        assert "address=" in str(failure(group.grow()))
        with group.shrink() as same:
            assert same.parent_ranks == [0]
