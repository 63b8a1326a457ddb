"""Excluding and replacing ranks that are really stuck or killed."""

import asyncio
import os

import pytest
from hosts import Hosts
from internals import FOR_GOOD
from internals.faults import before, die, freeze
from internals.limits import set_limits
from ports import free_port
from test_core_recovery import TOKEN, form, total
from waiting import PATIENCE, assert_usable, eventually, failure, results

import aiocoll
from aiocoll.testing import Ranks

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("forked_ranks")]


def drop_one(backend, victim):
    # No heartbeat ends within the test, so only the exclusion can remove the rank.
    group = aiocoll.join(backend=backend, heartbeat_timeout=600).wait()
    total(group, 1)
    Ranks.report("ready")
    if group.rank == victim:

        async def block_the_loop():
            Ranks.hear("done")
            return await group.wait_lost()

        assert victim in asyncio.run(block_the_loop())
        errors = failure(group.barrier()), failure(group.shrink(min_size=1))
        return [type(error) for error in errors]
    pending = group.barrier()
    Ranks.hear("go")
    with group.shrink(exclude=[victim] if group.rank == 3 else []) as small:
        assert failure(pending).ranks == (victim,)
        Ranks.report("shrunk", (small.parent_ranks, total(small, 1)))
        Ranks.hear("end")


@pytest.mark.parametrize(("victim", "frozen"), [(0, True), (0, False), (1, True)])
def test_a_stuck_rank_is_excluded_without_its_help(backend, victim, frozen):
    others = [rank for rank in range(4) if rank != victim]
    with Ranks(drop_one, 4, backend, victim) as job:
        job.expect("ready")
        if frozen:
            job.stop(victim)
        job.tell("go")
        assert job.expect("shrunk", others) == [(others, 3)] * 3
        job.resume(victim)
        job.tell("done")
        assert job.results([victim]) == [[aiocoll.PeerLostError] * 2]
        job.tell("end")
        job.results(others)


def drop_the_other():
    with aiocoll.join(heartbeat_timeout=600) as group:
        Ranks.report("ready")
        if group.rank == 1:
            set_limits(FOR_GOOD, retire_seconds=0.1)
            Ranks.hear("go")
            Ranks.report("refused", str(failure(group.shrink(exclude=[0]))))
        return total(group, 1)


def test_one_of_two_does_not_exclude_a_rank_that_may_only_be_cut_off():
    with Ranks(drop_the_other, 2) as job:
        job.expect("ready")
        job.stop(0)
        job.tell("go")
        assert "so it has excluded none" in job.expect("refused", [1])[0]
        job.resume(0)
        assert job.results() == [2, 2]


def fail_on_the_way_in(address, moment):
    step, fault = ("opening", freeze) if moment == "frozen" else (moment, die)
    before(FOR_GOOD, step, fault)
    aiocoll.join_running("elastic", address=address, label="doomed").wait()


@pytest.mark.parametrize(
    ("call", "moment"),
    [
        *(("replace", moment) for moment in ("admitted", "connecting", "opening")),
        *(("grow", moment) for moment in ("admitted", "frozen")),
        ("grow by two", "opening"),
    ],
)
def test_a_newcomer_that_fails_on_its_way_in_is_passed_over(call, moment, monkeypatch, log):
    set_limits(monkeypatch, newcomer_return_seconds=PATIENCE)
    address = f"127.0.0.1:{free_port()}"
    options = {"address": address, "heartbeat_timeout": 1 if moment == "frozen" else 600}
    groups, late = form(3, **options), []
    if call == "replace":
        groups.pop(0).close().wait(PATIENCE)
    with Ranks(fail_on_the_way_in, 1, address, moment):
        for count in range(1, 4 if call == "grow by two" else 3):
            if count > 1:  # With the lost rank's label, which is the default, it would go first.
                late.append(aiocoll.join_running("elastic", label=str(count), **options))
            assert eventually(lambda count=count: groups[0].wait_joiners().wait(PATIENCE) == count)
        count = 2 if call == "grow by two" else None
        calls = [group.replace() if call == "replace" else group.grow(count) for group in groups]
        groups = sorted(results([*calls, *late]), key=lambda group: group.rank)
    assert len(groups) == groups[0].world_size and "doomed" not in groups[0].labels
    assert "starts again without 'doomed', which died or froze" in log.text
    assert_usable(groups)
    results([group.close() for group in groups])


def test_closes_count_after_a_grow_whose_only_newcomer_died():
    address = f"127.0.0.1:{free_port()}"
    *closing, last = groups = form(3, address=address)
    with Ranks(fail_on_the_way_in, 1, address, "admitted"):
        assert last.wait_joiners().wait(PATIENCE) == 1
        assert results([group.grow(None) for group in groups]) == groups
    results([group.close() for group in closing])
    last.shrink().wait(PATIENCE).close().wait(PATIENCE)


def serve(restarted, auto):
    if restarted and not auto:
        group = aiocoll.join_running(label="first").wait()
    elif auto:
        group = aiocoll.join(rank="auto", world_size=2).wait()
    else:
        group = aiocoll.join(label=["first", "second"][int(os.environ["AIOCOLL_RANK"])]).wait()
    if not restarted:
        Ranks.report("ready", group.rank)
        assert group.wait_lost().wait() == [0]
        group = group.replace().wait()
    answer = group.rank, group.parent_ranks, total(group, 1)
    group.close().wait()
    return answer


def replace_the_host():
    group = aiocoll.join(heartbeat_timeout=600).wait()
    if group.rank == 0:
        return Ranks.hear("never")
    late = aiocoll.join_running()
    with group.replace(exclude=[0]) as replaced, late:
        return replaced.parent_ranks


def test_one_of_two_replaces_a_stuck_rank_that_runs_the_rendezvous():
    with Ranks(replace_the_host, 2) as job:
        assert job.results([1]) == [[None, 1]]


def test_a_restarted_worker_takes_its_place_with_the_same_call(tmp_path_factory):
    env = {"AIOCOLL_ADDRESS": f"ipc://{tmp_path_factory.mktemp('r')}/at"}
    with Ranks(serve, 2, False, True, env=env) as job:
        job.kill(victim := job.expect("ready").index(0))
        assert Ranks.run(serve, 1, True, True, env=env) == [(0, [None, 1], 2)]
        assert job.results([1 - victim]) == [(1, [None, 1], 2)]


def test_a_replacement_hosts_the_rendezvous_that_no_survivor_can():
    with Hosts(2) as hosts:
        env = {"AIOCOLL_ADDRESS": f"{hosts.ips[0]}:29500", "AIOCOLL_TOKEN": TOKEN}
        env["AIOCOLL_BACKEND"] = "zmq"
        with hosts.ranks(serve, [0, 1], False, False, env=env) as job:
            job.expect("ready")
            job.kill(0)
            with hosts.ranks(serve, [0], True, False, env=env) as late:
                assert late.results() + job.results([1]) == [(r, [None, 1], 2) for r in (0, 1)]
