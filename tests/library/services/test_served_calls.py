"""`group.serve` between ranks that share this process."""

import asyncio
import dataclasses
import gc
import threading
import time
import weakref
from functools import partial

import anyio
import numpy as np
import pytest
from internals.faults import before, instead
from request_rig import LARGE, assert_nothing_is_left, on_each, serving, until

import aiocoll

pytestmark = pytest.mark.anyio


async def total(scope, x):
    return await scope.allreduce(x * (scope.rank + 1))


async def test_every_rank_calls_from_many_tasks_and_announcements_are_batched(groups):
    async def check(service, x):
        assert (await service.call(x) == 6 * x).all()

    async with serving(groups, total) as services, anyio.create_task_group() as tasks:
        assert isinstance(services[0], aiocoll.Service)
        for rank, service in enumerate(services):
            tasks.start_soon(check, service, np.full(LARGE, rank))
            tasks.start_soon(check, service, np.arange(10)[::3])
            for number in range(60):
                tasks.start_soon(check, service, np.full(2, 100.0 * rank + number))
    assert groups[0].stats().operations["send_object"] < 40


async def test_arguments_are_objects_and_are_read_after_calls_that_write_them(groups):
    async def echo(scope, *args):
        return await scope.allgather_object(args)

    async with serving(groups, echo) as services:
        for args in (), (None, {"a": [1, 2.5]}, "text" * 10_000), (np.ones(()), np.ones((0, 2))):
            np.testing.assert_equal(await services[1].call(*args), [args] * 3)
        x = np.ones(2)
        groups[0].allreduce(x)
        async with anyio.create_task_group() as tasks:
            got = []

            async def call():
                got.extend(await services[0].call(x))

            tasks.start_soon(call)
            await anyio.sleep(0.01)
            for group in groups[1:]:
                group.allreduce(np.ones(2))
        assert [args[0].tolist() for args in got] == [[3, 3]] * 3


async def test_an_exception_on_any_rank_reaches_the_caller_and_ends_only_that_call(groups):
    async def handler(scope, rank, when):
        if when == "mismatch":
            await scope.allreduce(np.ones(1 + scope.rank))
        if when == "after":
            await scope.barrier()
            await anyio.sleep(0.01 * (scope.rank == rank))
        if scope.rank == rank:
            raise ValueError(f"bad\n{when}" + "é" * 9000)
        if when == "asleep":
            await anyio.sleep_forever()
        elif when == "receiving":
            await scope.recv(None)
        elif when != "after":
            await scope.barrier()
        return "fine"

    async def check(service, when):
        with pytest.raises(
            aiocoll.RemoteError, match=f"rank 2 raised ValueError: bad {when}"
        ) as caught:
            await service.call(2, when)
        assert caught.value.rank == 2 and "in handler" in caught.value.traceback
        with pytest.raises(ValueError, match=when):
            await service.call(1, when)
        with pytest.raises(aiocoll.MismatchError):
            await service.call(None, "mismatch")
        assert await service.call(None, "after") == "fine"

    async with serving(groups, handler) as services, anyio.create_task_group() as tasks:
        for when in "before", "after", "asleep", "receiving":
            tasks.start_soon(check, services[1], when)


async def test_a_mismatch_is_the_callers_own_even_if_another_rank_reports_it_first(
    groups, monkeypatch
):
    async def handler(scope):
        await scope.allreduce(np.ones(1 + scope.rank))

    async def check(service):
        for _ in range(50):
            with pytest.raises(aiocoll.MismatchError):
                await service.call()

    def delay(*_):
        if threading.get_ident() != loop:
            time.sleep(0.005)

    loop = threading.get_ident()
    before(monkeypatch, "explaining a failure", delay)
    async with serving(groups, handler) as services, anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(check, services[1])


async def test_a_deadline_or_a_cancellation_ends_the_call_everywhere_and_leaves_nothing(groups):
    live, began = weakref.WeakValueDictionary(), []

    async def handler(scope, x):
        live[id(x)] = live[id(scope)] = x
        began.append(scope.rank)
        scope.send(x, 2)
        await (anyio.sleep_forever() if scope.rank == 2 else scope.allreduce(x * 1))

    async with serving(groups, handler) as services:
        with pytest.raises(aiocoll.CollectiveTimeout, match=r"waiting for rank.* 2") as caught:
            await services[0].call(np.ones(2), timeout=0.05)
        assert 2 in caught.value.ranks
        del caught
        async with anyio.create_task_group() as tasks:
            began.clear()
            for size in [2, LARGE] * 3:
                tasks.start_soon(services[1].call, np.ones(size))
            await until(lambda: len(began) >= 18)
            tasks.cancel_scope.cancel()
        await until(lambda: (gc.collect(), not live)[1])


async def test_the_limit_holds_for_the_whole_group_and_no_rank_starves(groups):
    running, most, order = [0] * 3, [], []

    async def handler(scope, caller):
        running[scope.rank] += 1
        most.append(running[scope.rank])
        try:
            await scope.barrier()
            await anyio.sleep(0.001)
        finally:
            running[scope.rank] -= 1

    async def call(service, caller, timeout):
        with anyio.move_on_after(timeout):
            await service.call(caller)
            order.append(caller)

    async with serving(groups, handler, limit=2) as services, anyio.create_task_group() as tasks:
        for caller, count in (0, 25), (2, 2):
            for _ in range(count):
                tasks.start_soon(call, services[caller], caller, None)
        for number in range(10):
            tasks.start_soon(call, services[1], 1, number / 1000)
    assert max(most) == 2 and order.count(0) == 25 and order.count(2) == 2 and order[-1] == 0


async def test_one_caller_gets_the_whole_limit_and_a_further_call_can_time_out(groups):
    began, release = [], anyio.Event()

    async def handler(scope):
        began.append(scope.rank)
        await release.wait()

    async with serving(groups, handler, limit=7) as services, anyio.create_task_group() as tasks:
        for _ in range(7):
            tasks.start_soon(services[2].call)
        await until(lambda: len(began) == 21)
        with pytest.raises(aiocoll.CollectiveTimeout, match="the 7 calls that the limit allows"):
            await services[0].call(timeout=0.01)
        release.set()


async def test_abandoned_calls_do_not_pile_up_on_a_stuck_rank_which_is_named(groups, setting):
    began, release = [], anyio.Event()

    async def handler(scope):
        began.append(scope.rank)
        with anyio.CancelScope(shield=scope.rank == 2):
            await (release.wait() if scope.rank == 2 else scope.recv_object(scope.rank + 1))

    async with serving(groups, handler, limit=1) as services:
        while not release.is_set():
            with pytest.raises(aiocoll.CollectiveTimeout) as caught:
                await services[0].call(timeout=0.05)
            # A sequencer takes seconds to say who is missing.
            if "before it began" in str(caught.value) and (
                setting[2] or caught.value.ranks == (2,)
            ):
                assert began.count(2) == 1
                release.set()


async def test_a_handler_can_call_at_the_limit_and_after_every_body_has_ended(groups):
    services, results = {}, []

    async def handler(scope, depth):
        await anyio.sleep(0.005)
        inner = await services[scope.rank].call(depth - 1) if depth else 1
        return (await scope.allreduce(np.full(1, inner)))[0]

    async def call(service):
        results.append(await service.call(2))

    async def work(group):
        async with (
            anyio.create_task_group() as tasks,
            group.serve(handler, limit=1) as services[group.rank],
        ):
            if group.rank == 1:
                for _ in range(2):
                    tasks.start_soon(call, services[1])
                await anyio.sleep(0.001)
        with pytest.raises(RuntimeError, match="service 'default' has ended"):
            await services[group.rank].call(0)

    assert await on_each(groups, work) == [None] * 3
    assert results == [27, 27]
    await assert_nothing_is_left(groups)


@pytest.mark.parametrize("how", ["raises", "is cancelled", "closes"])
async def test_a_block_that_ends_early_on_one_rank_releases_the_others(groups, how):
    began, callers = [], []

    async def handler(scope):
        began.append(scope.rank)
        await anyio.sleep_forever()

    async def call(service):
        for _ in range(3):  # One runs, one waits for the limit, and the rest come too late.
            with pytest.raises(aiocoll.CollectiveError) as caught:
                await service.call()
            callers.append(caught.value)

    async def work(group):
        with anyio.CancelScope() as cancel:
            async with group.serve(handler, limit=1) as service:
                if group.rank == 2:
                    outside.start_soon(call, service)
                    outside.start_soon(call, service)
                    await anyio.sleep_forever()
                elif group.rank == 1:
                    await until(lambda: len(began) == 3)
                    if how == "raises":
                        raise KeyError("broken")
                    cancel.cancel() if how == "is cancelled" else group.close()
                    await anyio.sleep_forever()

    async with anyio.create_task_group() as outside:
        follower, cause, caller = await on_each(groups, work)
    own, others = {
        "raises": (KeyError, aiocoll.RemoteError),
        "is cancelled": (type(None), aiocoll.WithdrawnError),
        "closes": (aiocoll.GroupClosedError, aiocoll.PeerLostError),
    }[how]
    assert isinstance(cause, own), cause
    for error in follower, caller, *callers:
        assert isinstance(error, others) and "rank 1" in str(error), error
    assert len(callers) == 6
    if how != "closes":
        await assert_nothing_is_left(groups)
        async with serving(groups, total) as services:
            assert await services[2].call(np.ones(1)) == 6


async def test_ranks_that_disagree_or_give_bad_input_all_get_the_cause(groups):
    async def other(scope, x):
        pass

    async def work(handlers, limits, group):
        async with group.serve(handlers[group.rank], limit=limits[group.rank]):
            raise AssertionError

    for handlers, limits, expected in [
        ([total, partial(total), other], [4] * 3, "other"),
        ([total] * 3, [4, 5, 4], "limit=5"),
        ([total] * 3, [4, 0, 4], "limit must be from 1 to"),
        ([total, total, None], [4] * 3, "handler must be an async function"),
    ]:
        errors = await on_each(groups, partial(work, handlers, limits))
        assert all(expected in str(error) for error in errors), errors
        assert "must" in expected or all(type(each) is aiocoll.MismatchError for each in errors)
    async with serving(groups, total), serving_too(groups) as services:
        with pytest.raises(ValueError, match="service 'default' is open already"):
            await groups[0].serve(total).__aenter__()
        with pytest.raises(RuntimeError, match="another thread"):
            await anyio.to_thread.run_sync(anyio.run, services[0].call, np.ones(1))
        assert await services[0].call(np.ones(1)) == 6


def serving_too(groups):
    return serving(groups, total, name="other", alone=False)


@dataclasses.dataclass
class Query:
    text: str


async def test_arguments_that_cannot_travel_fail_only_their_own_call(groups, monkeypatch):
    async def handler(scope, query):
        return await scope.allreduce(np.ones(1))

    async def check(service, query, error, match):
        with pytest.raises(error, match=match):
            await service.call(query)

    async def succeed(service):
        assert await service.call("query") == 3

    # The ranks share their registry here, so the receivers are shown another type's name.
    aiocoll.register_type(Query)
    instead(monkeypatch, "building an object", lambda build, name, it: build(b"Other" + name, it))
    async with serving(groups, handler) as (service, *_), anyio.create_task_group() as tasks:
        for _ in range(2):
            tasks.start_soon(succeed, service)
            tasks.start_soon(check, service, {"q": object()}, TypeError, r"args\[0\]\['q'\]")
            tasks.start_soon(check, service, Query("a"), aiocoll.RemoteError, "Query.*regist")
            tasks.start_soon(check, service, Query("a" * LARGE), aiocoll.RemoteError, "Query")
        with pytest.raises(TypeError, match="timeout must be"):
            await service.call(1, timeout="5")


async def test_a_handler_that_awaits_a_cancelled_task_fails_only_its_call(groups, setting):
    if setting[0] == "trio":
        pytest.skip("only asyncio raises another task's cancellation")

    async def handler(scope, fails):
        if fails and scope.rank:
            (future := asyncio.Future()).cancel()
            await future
        await scope.barrier()

    async with serving(groups, handler) as services:
        with pytest.raises(aiocoll.WithdrawnError, match="handler was cancelled on rank"):
            await services[0].call(True)
        await services[0].call(False)
