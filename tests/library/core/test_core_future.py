import asyncio
import gc
import sys
import threading
import time
import types
import weakref

import anyio
import numpy as np
import pytest
from core_helpers import strided
from internals.faults import before
from waiting import PATIENCE, assert_usable, eventually, failure, in_threads, results

import aiocoll
from aiocoll.lowlevel import ThreadScopes

MAX_PENDING = 65_536
LOOPS = [("asyncio", {}), ("asyncio", {"use_uvloop": True}), ("trio", {})]


@pytest.fixture(params=["plain", "deadline", "packed"])
def start(request):
    """Starts an allreduce of ones, by each of the routes through the core."""

    def start(group):
        array = strided(1) if request.param == "packed" else np.ones(4)
        return group.allreduce(array, timeout=100 if request.param == "deadline" else None)

    return start


@pytest.mark.anyio
async def test_many_tasks_await_one_future_many_times(pair, start):
    future, seen = start(pair[0]), []

    async def waiter():
        seen.extend([await future, await future])

    async with anyio.create_task_group() as tasks:
        for _ in range(600):
            tasks.start_soon(waiter)
        await anyio.sleep(0.02)
        assert not seen
        start(pair[1])
    assert len(seen) == 1200
    assert all(each is future.result() for each in seen)
    assert (future.result() == 2).all()


def test_threads_and_loops_wait_for_one_future(pair, start):
    future = start(pair[0])

    async def awaiting():
        return await future

    def waiter(loop):
        if loop is None:
            return future.wait(PATIENCE)
        return anyio.run(awaiting, backend=loop[0], backend_options=loop[1])

    threading.Timer(0.2, start, [pair[1]]).start()
    assert all(each is future.result() for each in in_threads(waiter, [None, *LOOPS] * 2))


def test_a_group_moves_from_loop_to_loop(pair):
    async def step():
        threading.Timer(0.01, pair[1].allreduce, [np.ones(1)]).start()
        return (await pair[0].allreduce(np.ones(1)))[0]

    assert [anyio.run(step, backend=b, backend_options=o) for b, o in LOOPS * 2] == [2] * 6


def test_no_wake_up_is_lost_between_loops_in_lockstep(triple):
    async def count(group):
        return sum([(await group.allreduce(np.ones(1)))[0] for _ in range(500)])

    def run(rank):
        name, options = LOOPS[rank]
        return anyio.run(count, triple[rank], backend=name, backend_options=options)

    assert in_threads(run, range(3)) == [1500] * 3


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", LOOPS[:2], ids=["asyncio", "uvloop"])
async def test_asyncio_helpers_take_it(pair, start):
    future = start(pair[0])
    assert not asyncio.isfuture(future)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(future, 0.01)
    task = asyncio.ensure_future(future)
    first, second = await asyncio.gather(future, start(pair[1]))
    assert first is await task is await asyncio.wait_for(future, PATIENCE)
    assert (first == 2).all() and (second == 2).all()


def test_awaiting_works_while_another_thread_imports_trio(pair, monkeypatch):
    async def main():
        future = pair[0].barrier()
        asyncio.get_running_loop().call_later(0.01, pair[1].barrier)
        return await future

    monkeypatch.setitem(sys.modules, "trio", types.ModuleType("trio"))
    assert asyncio.run(main()) is None


def test_before_and_after_it_is_done(pair, start):
    future = start(pair[0])
    assert not future.done()
    for read in (future.result, future.exception):
        with pytest.raises(RuntimeError, match="not done"):
            read()
    with pytest.raises(TimeoutError) as caught:
        future.wait(0.01)
    assert not isinstance(caught.value, aiocoll.CollectiveError)
    start(pair[1])
    assert eventually(future.done)
    assert future.exception() is None and future.source is None
    future.withdraw()
    assert (future.result() == 2).all()


@pytest.mark.anyio
async def test_a_failure_is_raised_every_time(pair, start):
    future = start(pair[0])
    pair[1].barrier().add_done_callback(aiocoll.Future.exception)
    for _ in range(2):
        with pytest.raises(aiocoll.MismatchError) as caught:
            await future
        assert caught.value is future.exception() is failure(future)


def test_callbacks_run_once_and_in_order_with_nobody_waiting(pair, start):
    future, calls = start(pair[0]), []
    for number in range(3):
        future.add_done_callback(lambda done, number=number: calls.append((number, done)))
    start(pair[1])
    assert eventually(lambda: len(calls) == 3)
    future.add_done_callback(lambda done: calls.append((3, done)))
    assert calls == [(number, future) for number in range(4)]
    with pytest.raises(TypeError):
        future.add_done_callback(None)


def test_callbacks_that_race_the_result_all_run(pair):
    calls = []

    def rank(group):
        for _ in range(2000):
            future = group.allreduce(np.ones(1))
            future.add_done_callback(calls.append)
            future.add_done_callback(calls.append)

    in_threads(rank, pair)
    assert eventually(lambda: len(calls) >= 8000)
    assert len(calls) == 8000 and len(set(calls)) == 4000


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
def test_a_callback_that_raises_harms_nothing(pair, log, error):
    def bad(_):
        raise error

    calls = []
    for count in (1, 2):
        future = pair[0].barrier()
        future.add_done_callback(bad)
        future.add_done_callback(calls.append)
        pair[1].barrier()
        assert eventually(lambda count=count: len(calls) == count)
    assert log.text.count("the done callback") == 2


def test_a_callback_may_start_an_operation_but_not_block_for_it(pair):
    seen = []

    def callback(_):
        future = pair[0].allreduce(np.ones(1))
        with pytest.raises(RuntimeError, match="deadlock"):
            future.wait()
        seen.append(future)

    pair[0].barrier().add_done_callback(callback)
    pair[1].barrier()
    assert eventually(lambda: seen)
    assert results([pair[1].allreduce(np.ones(1)), *seen]) == [2, 2]


@pytest.mark.parametrize("size", [4, 1_000_000])
@pytest.mark.parametrize("timeout", [None, 100])
@pytest.mark.parametrize("step", [1, 2])
def test_unawaited_work_keeps_its_arrays_and_then_lets_go(pair, size, timeout, step):
    array = np.ones(size * step)
    alive = weakref.ref(array)
    gc.disable()
    try:
        pair[0].allreduce(array[::step], timeout=timeout)
        del array
        assert alive() is not None
        assert (pair[1].allreduce(np.ones(size)).wait(PATIENCE) == 2).all()
        assert eventually(lambda: alive() is None)
    finally:
        gc.enable()


def test_unawaited_work_is_let_go_while_the_caller_stays_busy(pair):
    array = np.ones(4)
    alive = weakref.ref(array)
    pair[0].allreduce(array)
    del array
    pair[1].allreduce(np.ones(4)).wait(PATIENCE)
    end = time.monotonic() + PATIENCE
    while alive() is not None:
        assert time.monotonic() < end
        assert_usable(pair)


@pytest.mark.parametrize("backend", ["shm"], indirect=True)
def test_unawaited_work_that_has_finished_does_not_fill_the_pending_limit(make_groups, monkeypatch):
    (group,) = make_groups(1)
    array, caught_up = np.ones(1), threading.Event()
    # As when the thread that reports calls gets no core for a while.
    before(monkeypatch, "collecting", lambda _: caught_up.wait(PATIENCE))
    try:
        for _ in range(3 * MAX_PENDING):
            group.allreduce(array)
        with ThreadScopes("test").open("off the fast path").entered():
            assert group.allreduce(array).wait(PATIENCE) == 1
    finally:
        caught_up.set()
    assert eventually(lambda: group.stats().pending == 0)


def test_a_failed_future_lets_go_of_its_arrays(pair):
    array = np.ones(4)
    alive = weakref.ref(array)
    futures = [pair[0].allreduce(array), pair[0].recv(1, out=array), pair[0].send(array, 1)]
    del array
    for future in futures:
        future.withdraw()
        assert isinstance(failure(future), aiocoll.WithdrawnError)
    assert eventually(lambda: alive() is None)


def test_only_an_unread_failure_is_logged(pair, start, log):
    pair[0].barrier(key="withdrawn").withdraw()
    start(pair[0])
    assert isinstance(failure(pair[1].barrier()), aiocoll.MismatchError)
    assert eventually(lambda: log.records)
    gc.collect()
    (record,) = log.records
    assert "MismatchError" in record.message and "allreduce" in record.message


@pytest.mark.anyio
async def test_a_tight_loop_lets_other_tasks_run_and_can_be_cancelled(make_groups):
    (group,) = make_groups(1)
    array, turns = np.ones(1), 0

    async def spin(operation):
        while True:
            await operation()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(spin, lambda: group.allreduce(array))
        tasks.start_soon(spin, group.barrier)
        while turns < 10:
            await anyio.sleep(0.001)
            turns += 1
        tasks.cancel_scope.cancel()
    assert_usable([group])


def test_packing_is_off_the_caller_and_keeps_the_order_of_calls(pair, monkeypatch):
    threads, go = set(), threading.Event()

    def hold(*_):
        threads.add(threading.current_thread())
        assert go.wait(PATIENCE)

    before(monkeypatch, "packing an array", hold)
    mine = [pair[0].allreduce(t) for t in (strided(1), np.full(200_000, 2.0), strided(3))]
    theirs = [pair[1].allreduce(np.full(200_000, value)) for value in (10.0, 20.0, 30.0)]
    results(group.barrier(key="not held up") for group in pair)
    assert not any(future.done() for future in mine + theirs)
    go.set()
    assert [set(each) for each in results(mine + theirs)] == [{11}, {22}, {33}] * 2
    assert threads and threading.current_thread() not in threads


def test_a_failure_to_pack_still_counts(pair, monkeypatch):
    def no_memory(*_):
        raise MemoryError("none left")

    before(monkeypatch, "packing an array", no_memory)
    mine, theirs = pair[0].allreduce(strided(1)), pair[1].allreduce(np.ones(200_000))
    assert "none left" in str(failure(mine))
    assert isinstance(failure(theirs), aiocoll.WithdrawnError)
    assert_usable(pair)
