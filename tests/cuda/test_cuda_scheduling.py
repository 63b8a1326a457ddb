"""CUDA calls are matched like any other, and run in one order."""

import asyncio
import random
import time

import numpy as np
import pytest
import simulator
from group_rig import (
    SETUPS,
    assert_usable,
    cuda_threads,
    failure,
    is_running,
    on,
    outcomes,
    ranks,
    read,
)
from waiting import eventually, results

import aiocoll


def keys_and_messages_in_any_order(setup, options):
    with ranks(3, **options) as groups:
        assert groups[0].backends == SETUPS[setup]
        checks = []
        for group in groups:
            rank, steps = group.rank, [(kind, k) for kind in "achsr" for k in range(4)]
            random.Random(rank).shuffle(steps)
            for kind, k in steps:
                left = (rank - 1) % 3
                if kind == "a":
                    checks.append((group.allreduce(on(rank, [rank + k]), key=k), [3 + 3 * k]))
                elif kind == "c":
                    future = group.allgather(on(rank, [rank * k]), key=f"c{k}")
                    checks.append((future, [[0], [k], [2 * k]]))
                elif kind == "h":
                    checks.append((group.allreduce(np.full(1, k), key=f"h{k}"), [3 * k]))
                elif kind == "s":
                    checks.append((group.send(on(rank, [rank, k]), (rank + 1) % 3, tag=k), None))
                else:
                    out = on(rank, [0, 0]) if k % 2 else None
                    checks.append((group.recv(left if k < 2 else None, tag=k, out=out), [left, k]))
        for future, expected in checks:
            (value,) = results([future])
            if value is not None:
                value = value.tolist() if isinstance(value, np.ndarray) else read(value)
            assert value == expected
        assert [group.stats().pending for group in groups] == [0, 0, 0]


def later_calls_and_host_notes(setup, options):
    with ranks(2, **options) as groups:
        for parts in results(g.allgatherv(on(g.rank, [7] * (g.rank + 1))) for g in groups):
            assert list(map(read, parts)) == [[7], [7, 7]]
        results(group.barrier() for group in groups)
        objects = results(g.allgather_object({"n": "x" * 500 * g.rank}) for g in groups)
        assert objects == [[{"n": ""}, {"n": "x" * 500}]] * 2
        first, second = groups
        got = results([first.send_object([1, np.arange(3)], 1), second.recv_object(0)])[1]
        assert got[1].tolist() == [0, 1, 2]
        for sent in (np.arange(4.0), np.empty(0)):
            got = results([first.send(sent, 1), second.recv(None)])[1]
            assert isinstance(got, np.ndarray) and got.tolist() == sent.tolist()
        arrays = results(g.reduce(np.full(2, g.rank + 1, "int16"), 1) for g in groups)
        assert [each.tolist() for each in arrays] == [[1, 1], [3, 3]]


def messages_to_oneself(setup, options):
    for size in (1, 2):
        with ranks(size, **options) as groups:
            group = groups[0]
            for out in (None, on(0, [0, 0])):
                got = results([group.recv(0, out=out), group.send(on(0, [4, 5]), 0)])[0]
                assert read(got) == [4, 5]
            assert_usable(groups)


def endings_before_the_match_launch_nothing(setup, options):
    with ranks(2, **options) as groups:
        first, second = groups
        mine, theirs = on(0, [1]), on(1, [2])
        launched = len(simulator.kernels())

        for future in [first.allreduce(mine), second.allreduce(np.ones(1, "float32"))]:
            error = failure(future)
            assert isinstance(error, aiocoll.MismatchError) and "on cuda" in str(error)
        for future in [first.send(mine, 1), second.recv(0, out=np.ones(1, "float32"))]:
            assert isinstance(failure(future), aiocoll.MismatchError)

        assert isinstance(failure(first.allreduce(mine, timeout=0.05)), aiocoll.CollectiveTimeout)
        assert isinstance(failure(second.allreduce(theirs)), aiocoll.WithdrawnError)

        (future := first.send(mine, 1)).withdraw()
        assert isinstance(failure(future), aiocoll.WithdrawnError)
        assert isinstance(failure(second.recv(0)), aiocoll.WithdrawnError)

        with pytest.raises(ValueError, match="on cuda:1, but this rank uses cuda:0"):
            first.allreduce(theirs)
        assert isinstance(failure(second.allreduce(theirs)), aiocoll.WithdrawnError)

        assert (read(mine), read(theirs), len(simulator.kernels())) == ([1], [2], launched)
        assert_usable(groups)


def a_cancelled_receive_passes_its_message_on(setup, options):
    async def cancel(future):
        task = asyncio.ensure_future(future)
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    with ranks(2, **options) as (first, second):
        for out in (None, on(1, [0])):
            arrays = on(0, [1]), on(0, [2])
            with simulator.held(device=0):
                sends = [first.send(array, 1) for array in arrays]
                cancelled = second.recv(0)
                assert eventually(lambda: is_running(cancelled))  # noqa: B023
                asyncio.run(cancel(cancelled))
                receives = [second.recv(0, out=out), second.recv(0)]
            assert list(map(read, results(receives))) == [[1], [2]]
            results(sends)


def nobody_has_to_await(setup, options):
    with ranks(2, **options) as (first, second):
        received = second.recv(0)
        results([first.send(on(0, [3]), 1)])
        other = second.allreduce(on(1, [1]))
        assert read(first.allreduce(on(0, [1])).wait(20)) == [2]
        assert list(map(read, results([received, other]))) == [[3], [2]]


def running_calls_are_counted(setup, options):
    with ranks(2, **options) as groups:
        arrays = [on(rank, [1, 1]) for rank in (0, 1)]
        with simulator.held(device=1):
            futures = [g.allreduce(a, key="k") for g, a in zip(groups, arrays, strict=True)]
            assert eventually(lambda: all(map(is_running, futures)))
            time.sleep(0.05)
            futures[0].withdraw()  # Too late.
            stats = groups[0].stats()
            assert (stats.pending, stats.bytes, stats.operations) == (1, 8, {"allreduce": 1})
            ((label, _, awaited),) = groups[0]._runtime.report()
            assert (label, awaited) == ("allreduce with key 'k'", [1])
            assert not futures[0].done()
        assert list(map(read, results(futures))) == [[2, 2]] * 2


def calls_on_the_same_memory_run_in_call_order(setup, options):
    with ranks(2, **options) as (first, second):
        for written, taken in (1, 1), (1, 2), (2, 1), (2, 2):  # A step of 2 needs a copy.
            array, theirs = on(0, [1] * 4), on(1, [2] * (4 // written))
            # The later calls could match first, since the peer's allreduce comes last.
            futures = [
                first.allreduce(array[::written], key="k"),
                first.send(array[::taken], 1),
                first.send_object(array[::taken], 1, tag=1),
                first.allgatherv(array[::taken]),
            ]
            got = [second.recv(0), second.recv_object(0, tag=1), second.allgatherv(on(1, [0]))]
            time.sleep(0.02)
            results([second.allreduce(theirs, key="k"), *futures])
            sent, inside, (gathered, _) = results(got)
            expected = ([3] * 4 if written == 1 else [3, 1] * 2)[::taken]
            assert [read(sent), read(inside), read(gathered)] == [expected] * 3


def new_groups_inherit_the_device(setup, options):
    with ranks([2, 0, 1], **options) as groups:
        halves = results(group.split(group.rank // 2) for group in groups)
        assert halves[0].backends == SETUPS[setup]
        got = results([halves[1].send(on(0, [1]), 0), halves[0].recv(1)])[1]
        assert got.device.id == 2
        results(half.close() for half in halves)


def nothing_outlives_the_groups(setup, options):
    assert eventually(lambda: not cuda_threads())
    assert not (left := simulator.violations(leaks=True)), left


SCENARIOS = (
    keys_and_messages_in_any_order,
    later_calls_and_host_notes,
    messages_to_oneself,
    endings_before_the_match_launch_nothing,
    a_cancelled_receive_passes_its_message_on,
    nobody_has_to_await,
    running_calls_are_counted,
    calls_on_the_same_memory_run_in_call_order,
    new_groups_inherit_the_device,
    nothing_outlives_the_groups,
)


@pytest.mark.parametrize("name", [each.__name__ for each in SCENARIOS])
@pytest.mark.parametrize("setup", SETUPS)
def test_scheduling(setup, name):
    problem = outcomes(SCENARIOS, setup)[name]
    assert problem is None, problem
