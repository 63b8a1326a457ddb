"""`group.scope` between ranks that share this process."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from internals.faults import before, log_over_network
from internals.limits import set_limits
from internals.probes import remembered
from request_rig import LARGE, PATIENCE, assert_nothing_is_left, on_each, until

import aiocoll
from aiocoll.lowlevel import unlogged
from aiocoll.testing import local_groups

pytestmark = pytest.mark.anyio


async def test_calls_that_look_alike_pair_only_within_their_scope(groups):
    async def request(group, key, value):
        right, left = (group.rank + 1) % 3, (group.rank - 1) % 3
        async with group.scope(key) as scope:
            assert isinstance(scope, aiocoll.Scope)
            assert (scope.rank, scope.world_size) == (group.rank, 3)
            assert await scope.allreduce(np.full(1, value)) == 3 * value
            assert await scope.allreduce(np.full(1, value), key="k") == 3 * value
            scope.send(np.full(1, value), right)
            scope.send_object(value, right, tag="t")
            assert await scope.recv(left, out=np.zeros(1, int)) == value
            assert await scope.recv_object(None, tag="t") == value
            assert await scope.allgather_object("x" * 300 * value) == ["x" * 300 * value] * 3
            assert (await scope.allreduce(np.full(LARGE, value)[::2]) == 3 * value).all()

    async def work(group):
        outside = group.allreduce(np.full(1, 100), key="k") if group.rank else None
        keys = list(enumerate([1, "1", "", "1/k", "é" * 128]))
        random.Random(group.rank).shuffle(keys)
        async with anyio.create_task_group() as tasks:
            for value, key in keys:
                tasks.start_soon(request, group, key, value)
        return await (outside or group.allreduce(np.full(1, 100), key="k"))

    assert await on_each(groups, work) == [300] * 3
    await assert_nothing_is_left(groups)


async def test_an_exception_releases_those_that_wait_and_those_that_come_later(groups):
    waiting = groups[1].scope("r")
    scope = await waiting.__aenter__()
    calls = [scope.recv(2), scope.recv(None, tag=1), scope.barrier(key=7), scope.send_object(1, 2)]
    with pytest.raises(KeyError):
        async with groups[0].scope("r"):
            raise KeyError("no such user")
    for call in calls:
        with pytest.raises(
            aiocoll.WithdrawnError, match=r"in scope 'r'.*rank 0.*KeyError: 'no such"
        ):
            await call
    await waiting.__aexit__(None, None, None)

    async def again(group):
        if group.rank == 2:  # The others are in the key's second use by now.
            await until(lambda: groups[0].stats().pending and groups[1].stats().pending)
            with pytest.raises(aiocoll.WithdrawnError, match="rank 0") as caught:
                async with group.scope("r") as late:
                    await late.recv(1)
            assert caught.value.ranks == (0,)
        async with group.scope("r") as scope:
            return await scope.allreduce(np.ones(1))

    assert await on_each(groups, again) == [3] * 3
    await assert_nothing_is_left(groups)


async def test_its_calls_share_one_deadline_which_names_who_is_missing(groups):
    failed = anyio.Event()

    async def work(group):
        async with group.scope(1, timeout=0.05 if group.rank == 0 else None) as scope:
            if group.rank == 2:
                await failed.wait()
            try:
                await (scope.recv(2) if group.rank else scope.recv_object(2, timeout=600))
            finally:
                failed.set()

    for error in await on_each(groups, work):
        assert isinstance(error, aiocoll.CollectiveTimeout), error
        assert isinstance(error, aiocoll.WithdrawnError)
        assert error.ranks == (2,)
    await assert_nothing_is_left(groups)


async def test_nobody_waits_for_a_rank_that_has_left_and_its_messages_are_dropped(groups):
    async def work(group):
        async with group.scope("a") as scope:
            for peer in range(3):
                scope.send(np.ones(LARGE)[::2], peer, tag="unread")
                scope.send_object("unread", peer)
            with anyio.move_on_after(0):
                await scope.recv(0, tag="unread")
            scope.recv(None, tag="unsent")
        async with group.scope("a") as scope:
            if group.rank == 1:
                await scope.recv(0, tag="unread")
            elif group.rank == 2:
                await scope.allreduce(np.ones(1))

    first, *errors = await on_each(groups, work)
    assert first is None
    for error in errors:
        assert isinstance(error, aiocoll.WithdrawnError) and "left the scope" in str(error)
    await assert_nothing_is_left(groups)


async def test_no_array_is_written_once_a_cancelled_scope_has_been_left(groups, setting):
    arrays = [np.ones(2_000_000) for _ in groups]
    started = []

    async def request(group):
        async with group.scope("big") as scope:
            started.append(scope.allreduce(arrays[group.rank]))
            started.append(scope.allreduce(arrays[group.rank]))  # It waits for the first.
            await anyio.sleep_forever()

    async def work(group):
        if setting[0] == "trio":
            with anyio.move_on_after(0.001):
                await request(group)
        else:
            task = asyncio.create_task(request(group))
            await asyncio.sleep(0.001)
            while not task.done():
                task.cancel()
                await asyncio.sleep(0)
            assert task.cancelled()
        arrays[group.rank][:] = -1

    assert await on_each(groups, work) == [None] * 3
    assert len(started) == 6 and all(future.done() for future in started)
    await assert_nothing_is_left(groups)
    assert all((array == -1).all() for array in arrays)


async def test_leaving_waits_for_calls_that_nobody_awaited_and_raises_their_failure(groups):
    async def work(group):
        total = np.ones(LARGE)
        async with group.scope(1) as scope:
            scope.allreduce(total)
            scope.allreduce(total)
        assert (total == 9).all()
        async with group.scope(2) as scope:
            failing = scope.allreduce(np.ones(1 + group.rank))
            await until(failing.done)

    assert all(isinstance(each, aiocoll.MismatchError) for each in await on_each(groups, work))
    await assert_nothing_is_left(groups)


async def leave_as_another_thread_fails_a_call(groups, monkeypatch, step, treat):
    """Rank 0 leaves while that thread stands at ``step``. ``treat`` is given the call's future."""
    loop, held = threading.get_ident(), []
    reached, resume = threading.Event(), threading.Event()

    def hold(future):
        if future in held and threading.get_ident() != loop:
            reached.set()
            resume.wait(PATIENCE)

    def start(scope):
        return scope.allreduce(np.ones(4 + 2 * scope.rank)[::2])

    before(monkeypatch, step, hold)
    async with groups[1].scope("r") as one, groups[2].scope("r") as two:
        try:
            async with groups[0].scope("r") as scope:
                held.append(future := start(scope))
                treat(future)
                others = [start(one), start(two)]
                await until(reached.is_set)
        finally:
            resume.set()
            for other in others:
                with pytest.raises(aiocoll.MismatchError):
                    await other


async def test_leaving_raises_a_failure_that_another_thread_is_just_reporting(groups, monkeypatch):
    def watch(future):
        future.add_done_callback(id)

    with pytest.raises(aiocoll.MismatchError):
        await leave_as_another_thread_fails_a_call(
            groups, monkeypatch, "completing a future", watch
        )


async def test_leaving_ignores_an_unlogged_failure_whose_callbacks_are_late(groups, monkeypatch):
    await leave_as_another_thread_fails_a_call(groups, monkeypatch, "calling back", unlogged)
    await assert_nothing_is_left(groups)


async def test_bad_input(groups):
    async def work(group):
        with pytest.raises(TypeError, match="key must be a str or an int"):
            group.scope(b"r")
        async with group.scope("r") as scope:
            with pytest.raises(ValueError, match="scope 'r' is open already"):
                await group.scope("r").__aenter__()
            with pytest.raises(TypeError, match="key must be"):
                scope.barrier(key=b"@r")
            with pytest.raises(TypeError, match="tag must be"):
                scope.send(np.ones(1), 0, tag=None)
            await scope.barrier()
        with pytest.raises(RuntimeError, match="scope 'r' has been left"):
            scope.allreduce(np.ones(1))
        async with group.scope("r", timeout=-1 if group.rank == 1 else None) as scope:
            await scope.barrier()

    for error in await on_each(groups, work):
        assert "timeout must be zero or more" in str(error)
    await assert_nothing_is_left(groups)


async def test_a_scope_outlives_the_rank_that_orders_the_log(groups):
    async with groups[1].scope("live") as one, groups[2].scope("live") as two:
        sent, from_closed = one.send_object("kept", 2), two.recv(0)
        with pytest.raises(KeyError), groups[1].scope("failed"):
            raise KeyError
        for each in [group.barrier() for group in groups]:
            await each
        await groups[0].close()
        with pytest.raises(aiocoll.PeerLostError):
            await from_closed
        assert await two.recv_object(1) == "kept"
        await sent
    with pytest.raises(aiocoll.WithdrawnError, match="KeyError"):
        async with groups[2].scope("failed") as late:
            await late.recv(1)
    await until(lambda: not any(map(remembered, groups[1:])))


def test_in_plain_code_on_the_fast_path():
    def work(group):
        with group.scope("r") as scope:
            future = scope.allreduce(np.ones(1))
            outside = group.barrier()
            assert type(future) is type(outside)
            outside.wait()
            total = future.wait()
        with pytest.raises((KeyError, aiocoll.WithdrawnError)), group.scope("r") as scope:
            scope.recv(1).wait(60) if group.rank == 0 else {}[0]
        return total

    with local_groups(2, backend="shm") as ranks, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(work, ranks)) == [2, 2]


@pytest.mark.parametrize("backend", ["shm", "zmq"])
def test_a_scope_that_a_rank_never_enters_is_retired(backend, monkeypatch):
    """The late rank's calls fail, and so do those of a new use, which they could otherwise meet."""
    set_limits(monkeypatch, key_memory_seconds=0.01)
    log_over_network(monkeypatch, when=lambda: backend != "shm")
    with local_groups(2, backend=backend) as (first, second), first.scope("long") as long:
        waiting = long.barrier()
        with pytest.raises(aiocoll.CollectiveTimeout), first.scope("alone", timeout=0) as early:
            early.allreduce(np.ones(1)).wait(60)
        assert remembered(first) == 2
        while remembered(first) > 1:
            for group in first, second:
                with group.scope("other"):
                    pass
        with first.scope("alone") as again, second.scope("alone") as late:
            for scope in again, late:
                arrays, peer = [np.ones(1), np.ones(LARGE)], 1 - scope.rank
                calls = [*map(scope.allreduce, arrays), scope.allgather_object(None)]
                calls += [scope.send(np.ones(1), peer), scope.recv(peer), scope.recv_object(None)]
                for call in calls:
                    with pytest.raises(aiocoll.WithdrawnError, match="for too long"):
                        call.wait(60)
                assert all((array == 1).all() for array in arrays)
        with second.scope("long") as scope:
            scope.barrier()
        waiting.wait(60)


def test_a_scope_stays_retired_when_the_rank_that_orders_the_log_closes(monkeypatch):
    set_limits(monkeypatch, key_memory_seconds=0.01)
    log_over_network(monkeypatch)
    with local_groups(3, backend="zmq") as (sequencer, first, second):
        with first.scope("alone"):
            pass
        first.send_object(None, 0)
        sequencer.recv_object(1).wait(60)
        while remembered(sequencer):
            with sequencer.scope("other"), first.scope("other"), second.scope("other"):
                pass
            for each in [group.barrier() for group in (sequencer, first, second)]:
                each.wait(60)
        sequencer.close().wait(60)
        with first.scope("alone") as again, second.scope("alone") as late:
            for call in [again.send_object("for its second use", 2), late.recv_object(1)]:
                with pytest.raises(aiocoll.WithdrawnError, match=r"by rank 1, .* for too long"):
                    call.wait(60)
