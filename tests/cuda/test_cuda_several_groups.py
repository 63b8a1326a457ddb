"""Any number of groups share a GPU, whatever the order of their calls and however a rank ends."""

import asyncio
import itertools
import os
import random
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import simulator
from group_rig import assert_usable, failure, on, outcomes, ranks, read
from simulator.jobs import SimulatedRanks
from waiting import PATIENCE, eventually, results

import aiocoll
from aiocoll.testing import Ranks

# Each group's devices. The pairs form a ring, where agreement within each would not be enough.
MEMBERS = ((0, 1, 2), (2, 1, 0), (0, 1), (1, 2), (2, 0))


async def one_call(group, device, step):
    """Sizes differ, so that first launches, which wait for their peers, come at any time."""
    n, rank, count = group.world_size, group.rank, (1, 2, 2, 900)[step // 4 % 4]
    array = on(device, [step + rank] * count)
    if step % 4 < 2:
        got, expected = await group.allreduce(array, key=step), n * step + sum(range(n))
    elif step % 4 == 2:
        got, expected = await group.broadcast(array, n - 1, key=step), step + n - 1
    else:
        left, out = (rank - 1) % n, on(device, [0] * count) if step % 8 == 3 else None
        sent = group.send(array, (rank + 1) % n, tag=step)
        got, expected = await group.recv(left, tag=step, out=out), step + left
        await sent
    assert read(got) == [expected] * count


def call_from_tasks(groups, device, steps):
    calls = list(itertools.product(groups, steps))
    shuffling = random.Random(f"{device} {steps}")
    shuffling.shuffle(calls)

    async def task(group, step):
        await asyncio.sleep(shuffling.choice((0, 0, 0.003, 0.02)))
        await one_call(group, device, step)

    async def run():
        async with asyncio.timeout(3 * PATIENCE):
            return await asyncio.gather(*itertools.starmap(task, calls), return_exceptions=True)

    return [(group, error) for (group, _), error in zip(calls, asyncio.run(run()), strict=True)]


def open_all(stack, options, members=MEMBERS):
    """For each device, its ranks in all the groups."""
    found = [[], [], []]
    for number, devices in enumerate(members):
        groups = stack.enter_context(ranks(devices, f"group-{number}", **options))
        for device, group in zip(devices, groups, strict=True):
            found[device].append(group)
    return found


def errors_of(endings):
    return [(group, error) for each in endings for group, error in each if error]


def shuffled_calls_from_many_tasks(setup, options):
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        groups = open_all(stack, options)
        endings = pool.map(lambda d: call_from_tasks(groups[d], d, range(16)), range(3))
        assert errors_of(endings) == []


def a_group_opens_while_another_has_calls_under_way(setup, options):
    stop, rounds = threading.Event(), []

    def keep_calling(groups):
        while not stop.is_set():
            futures = [g.allreduce(on(g.rank, [k])) for g in groups for k in range(3)]
            assert list(map(read, results(futures))) == [[0], [3], [6]] * 3
            rounds.append(None)

    # Only some of the busy group's ranks get company. With None, it opens at its first call.
    for devices, used in ((2, 1), (2, 1)), ((None, None), (0, 2)):
        with ranks(3, "busy", **options) as busy, ThreadPoolExecutor(1) as pool:
            stop.clear()
            rounds.clear()
            calling = pool.submit(keep_calling, busy)
            try:
                assert eventually(lambda: len(rounds) > 2)
                with ranks(devices, "late", **options) as late:
                    for _ in range(4):
                        assert_usable(late, used)
            finally:
                stop.set()
            calling.result()


def a_group_opens_behind_calls_that_are_held_up(setup, options):
    with ranks(2, "busy", **options) as busy, ExitStack() as stack:
        for _ in range(2):
            assert_usable(busy)
        late = stack.enter_context(ranks([None, None], "late", **options))
        with simulator.held(device=1):
            futures = [group.allreduce(on(group.rank, [1])) for group in busy]
            futures += [group.allreduce(on(group.rank, [2])) for group in late]
            futures += [group.allreduce(on(group.rank, [3])) for group in busy[::-1]]
        assert list(map(read, results(futures))) == [[2], [2], [4], [4], [6], [6]]


def a_join_takes_its_turn_and_may_be_given_up(setup, options):
    for gives_up in (False, True):
        with ranks(2, "busy", **options) as busy, tempfile.TemporaryDirectory() as folder:
            place = {"world_size": 2, "address": f"ipc://{folder}/late", **options}
            launched = len(simulator.kernels())
            with simulator.held(device=1):
                futures = [group.allreduce(on(group.rank, [1])) for group in busy]
                assert eventually(lambda: len(simulator.kernels()) == launched + 2)  # noqa: B023
                joins = [aiocoll.join("late", rank=r, device=r, **place) for r in range(2)]
                assert eventually(lambda: len(simulator.kernels()) == launched + 4)  # noqa: B023
                if gives_up:
                    results([joins[0]._give_up()])
                    assert all(map(failure, joins))
                futures += [group.allreduce(on(group.rank, [1])) for group in busy]
            assert list(map(read, results(futures))) == [[2]] * 4
            if not gives_up:
                assert_usable(late := results(joins))
                results(group.close() for group in late)


def a_rank_leaves_in_the_midst(setup, options):
    members = (0, 1, 2), (0, 1), (1, 2)
    for leave in (lambda group: group.abort(), lambda group: group.close(0)):
        with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
            groups = open_all(stack, options, members)
            launched = simulator.calls("cuEventRecord")
            calling = [pool.submit(call_from_tasks, groups[d], d, range(12)) for d in range(2)]
            pool.submit(call_from_tasks, groups[2], 2, range(8))
            assert eventually(lambda: simulator.calls("cuEventRecord") > launched + 60)  # noqa: B023
            for group in groups[2]:
                leave(group)
            errors = errors_of(each.result() for each in calling)
            assert {group.name for group, _ in errors} == {"group-0", "group-2"}, errors
            assert all(isinstance(error, aiocoll.CollectiveError) for _, error in errors), errors
            assert_usable([groups[0][1], groups[1][1]])


SCENARIOS = (
    shuffled_calls_from_many_tasks,
    a_group_opens_while_another_has_calls_under_way,
    a_group_opens_behind_calls_that_are_held_up,
    a_join_takes_its_turn_and_may_be_given_up,
    a_rank_leaves_in_the_midst,
)


CHOSEN = {
    "shm-nccl": SCENARIOS,
    "shm-staged": (shuffled_calls_from_many_tasks, a_rank_leaves_in_the_midst),
}


@pytest.mark.parametrize(
    ("setup", "name"), [(setup, each.__name__) for setup in CHOSEN for each in CHOSEN[setup]]
)
def test_several_groups(setup, name):
    problem = outcomes(CHOSEN[setup], setup)[name]
    assert problem is None, problem


def outlive_rank_2():
    device, groups = int(os.environ["AIOCOLL_RANK"]), []
    for number, members in enumerate(MEMBERS):
        if device in members:
            place = {"rank": members.index(device), "world_size": len(members)}
            address = f"{os.environ['AIOCOLL_ADDRESS']}-{number}"
            options = {"address": address, "device": device, "backend": {"cuda": "nccl"}}
            groups.append(aiocoll.join(f"group-{number}", **place, **options))
    groups = [each.wait() for each in groups]
    assert errors_of([call_from_tasks(groups, device, range(8))]) == []
    launched = len(simulator.kernels())
    if device == 2:
        simulator.hold(device=2)
        held = [group.allreduce(on(2, [1, 1]), key=8) for group in groups]
        assert eventually(lambda: len(simulator.kernels()) > launched)
        Ranks.report("launched")
        Ranks.hear("never")
        return held
    errors = errors_of([call_from_tasks(groups, device, range(8, 16))])
    for group, error in errors:
        lost = MEMBERS[int(group.name[-1])].index(2)
        assert isinstance(error, aiocoll.PeerLostError) and error.ranks == (lost,), repr(error)
    with groups[0].shrink() as shrunk:
        assert errors_of([call_from_tasks([shrunk, groups[2]], device, range(16, 20))]) == []
    assert failure(groups[2].barrier()) is None
    return sorted({group.name for group, _ in errors})


def test_a_killed_rank_fails_only_its_own_groups():
    with SimulatedRanks(outlive_rank_2, 3, devices=3, timeout=110) as job:
        job.expect("launched", [2])
        job.kill(2)
        assert job.results([0, 1]) == [["group-0", "group-1", f"group-{n}"] for n in (4, 3)]
