"""What a subgroup shares with its parent, and what it does not."""

import os
from pathlib import Path

import numpy as np
import pytest
from hosts import Hosts
from waiting import PATIENCE, assert_usable, eventually, failure, results

import aiocoll
from aiocoll.lowlevel import join_subgroup
from aiocoll.testing import Ranks


def test_only_the_members_call_and_in_any_order(triple, formed):
    late_hub = [join_subgroup(triple[0], "a", [2, 0])]
    late_spoke = [join_subgroup(triple[0], "b", [0, 1])]
    assert_usable(triple)
    late_spoke.append(join_subgroup(triple[1], "b", [0, 1]))
    late_hub.insert(0, join_subgroup(triple[2], "a", [2, 0]))
    for groups, members in (formed(late_hub), [2, 0]), (formed(late_spoke), [0, 1]):
        assert [(g.rank, g.parent_ranks) for g in groups] == [(0, members), (1, members)]
        assert_usable(groups)


def test_a_name_can_be_used_again(pair, formed):
    joins = [[join_subgroup(group, "same", [0, 1]) for _ in range(2)] for group in pair]
    for groups in map(formed, zip(*joins, strict=True)):
        assert_usable(groups)


def test_an_absent_member_is_named_and_fails_at_once_when_it_comes(triple):
    joins = [join_subgroup(group, "g", [0, 1, 2], join_timeout=0.1) for group in triple[:2]]
    errors = [failure(join) for join in joins]
    assert all(isinstance(error, aiocoll.CollectiveError) for error in errors)
    assert any("rank 2" in str(error) for error in errors)
    assert isinstance(failure(join_subgroup(triple[2], "g", [0, 1, 2])), aiocoll.PeerLostError)
    assert_usable(triple)


@pytest.mark.parametrize("closing", [0, 1])
def test_a_member_that_closes_the_parent_instead_ends_the_wait(triple, formed, closing):
    formed(group.split(0) for group in triple)  # This keeps the connections open.
    join = join_subgroup(triple[1 - closing], "g", [0, 1])
    assert_usable(triple)
    triple[closing].close().wait(PATIENCE)
    assert isinstance(failure(join), aiocoll.PeerLostError)
    assert isinstance(
        failure(join_subgroup(triple[closing], "g", [0, 1])), aiocoll.GroupClosedError
    )


@pytest.mark.parametrize("ranks", [[], [1], [0, 0], [0, 2], [-1, 0]])
def test_bad_members_are_refused(pair, ranks):
    with pytest.raises(ValueError, match="distinct, from 0 to 1, and include this one, 0"):
        join_subgroup(pair[0], "g", ranks)


def test_large_calls_of_several_groups_go_on_together_after_the_parent(triple, formed):
    families = [formed(group.split(0, sign * group.rank) for group in triple) for sign in (1, -1)]
    families.append(formed(join_subgroup(group, "two", [0, 2]) for group in triple[::2]))
    triple.close().wait(PATIENCE)
    calls = [(len(groups), group) for groups in families for group in groups]
    calls.sort(key=lambda call: call[1].rank)
    futures = [(size, group.allreduce(np.ones(2**21))) for size, group in calls]
    assert all((future.wait(PATIENCE) == size).all() for size, future in futures)


def held():
    mapped = Path("/proc/self/maps").read_text().count("memfd:")
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), mapped


def make_many():
    alone = held()[2]
    with aiocoll.join() as world:

        def subgroup(number):
            here = [rank for rank in range(world.world_size) if rank // 2 == world.rank // 2]
            if number % 2:
                group = world.split(world.rank // 2).wait()
            else:
                group = join_subgroup(world, str(number), here).wait()
            assert group.allreduce(np.ones(2**15)).wait().min() == 2
            return group

        groups = [subgroup(0), subgroup(1)]
        before = held()
        groups += map(subgroup, range(2, 12))
        # Those that open a group end a moment later, and the rendezvous is still being called.
        assert eventually(lambda: held()[0] <= before[0] + 5 and held()[1] <= before[1]), before
        world.barrier().wait()
    results(group.close() for group in groups)
    assert eventually(lambda: held()[2] == alone)


def test_subgroups_on_one_host_take_no_descriptors_or_threads():
    Ranks.run(make_many, 2, timeout=100)


def test_so_do_those_within_the_hosts_of_a_larger_group():
    with Hosts(2) as hosts:
        env = {"AIOCOLL_ADDRESS": f"{hosts.ips[0]}:29400", "AIOCOLL_TOKEN": "secret"}
        with hosts.ranks(make_many, [0, 0, 1, 1], timeout=100, env=env) as job:
            job.results()


def outlive_a_stranger():
    world = aiocoll.join(heartbeat_timeout=600).wait()
    members = [[1, 2], [0, 2]]
    groups = {
        tuple(ranks): join_subgroup(world, "g", ranks).wait()
        for ranks in members
        if world.rank in ranks
    }
    world.barrier().wait()
    Ranks.report("ready")
    if world.rank == 0:
        Ranks.hear("never")
    assert failure(world.barrier()).ranks == (0,)
    if world.rank == 2:
        assert isinstance(failure(groups[0, 2].barrier()), aiocoll.PeerLostError)
    with join_subgroup(world, "later", [2, 1]) as later:
        return [g.allreduce(np.ones(2**17)).wait().min() for g in (groups[1, 2], later)]


def test_a_death_breaks_only_the_groups_of_the_dead_rank():
    with Ranks(outlive_a_stranger, 3, timeout=100) as job:
        job.expect("ready")
        job.kill(0)
        assert job.results([1, 2]) == [[2, 2]] * 2


def fork_and_join():
    with aiocoll.join() as world:
        if not (child := os.fork()):
            try:
                error = failure(join_subgroup(world, "g", [world.rank]))
                os._exit(0 if isinstance(error, aiocoll.GroupClosedError) else 1)
            finally:
                os._exit(2)
        status = os.waitpid(child, 0)[1]
        world.barrier().wait()
        return status


def test_a_forked_child_cannot_make_a_subgroup_of_its_parents_group():
    assert Ranks.run(fork_and_join, 1, timeout=100) == [0]
