"""The states of a future that native code ends, as other threads and Ctrl-C find them."""

import asyncio
import gc
import itertools
import threading
from contextlib import suppress

import numpy as np
import pytest
from internals.probes import began_on_fast_path
from operations_helpers import by_awaiting
from waiting import assert_usable, eventually, raised, results

import aiocoll
from aiocoll._core.future import SPIN


@pytest.mark.parametrize("size", [1, 2])
def test_an_outcome_outlives_ctrl_c(ranks, size):
    first, second = ranks(2)
    future, other = first.allreduce(np.ones(1)), second.allreduce(np.ones(size))
    first._dispatcher.poll(future, SPIN)  # Ctrl-C drops what this returns.
    if size == 1:
        assert results([future, other]) == [2, 2]
    else:
        for each in future, other:
            raised(each, aiocoll.MismatchError)


def test_a_call_that_is_polled_at_the_recursion_limit_ends(ranks):
    def poll_at(spare, future):
        try:
            height = poll_at(spare, future)
        except RecursionError:
            return 0
        if height == spare:
            with suppress(RecursionError):
                future.done()
        return height + 1

    groups = ranks(2)
    for spare in range(1, 5):
        futures = [group.allreduce(np.ones(1 + group.rank)) for group in groups]
        poll_at(spare, futures[0])
        for each in futures:
            raised(each, aiocoll.CollectiveError)
    assert eventually(lambda: groups[0].stats().pending == 0)


def test_a_future_that_await_finished_is_like_any_other(ranks):
    (group,) = ranks(1)

    async def main():
        futures = [group.allreduce((np.ones(1),)) for _ in range(50)]
        return futures, [await future for future in futures]

    futures, values = asyncio.run(main())
    assert any(not future._done for future in futures)
    for future, value in zip(futures, values, strict=True):
        called = []
        future.withdraw()
        future.add_done_callback(called.append)
        assert isinstance(future, aiocoll.Future) and called == [future]
        assert future.exception() is None and future.result() is future.wait() is value


def test_a_receive_that_await_finished_is_like_any_other(ranks):
    first, second = ranks(2)
    sends = [first.send_object(number, 1) for number in range(50)]
    receives = [second.recv_object(None) for _ in sends]
    assert by_awaiting(receives) == list(range(50))
    assert any(not future._seen for future in receives)
    for number, future in enumerate(receives):
        called = []
        assert not future.cancel()
        future._wait_cancelled()
        future.add_done_callback(called.append)
        assert (called, future.result(), future.source) == ([future], number, 0)
    # None of them has handed its message back, or keeps later receives off the fast path.
    del receives, future, called
    gc.collect()
    out = np.zeros(1)
    later = [second.recv(0, out=out), first.send(np.ones(1), 1)]
    assert began_on_fast_path(later[0]) and results(later)[0].tolist() == [1]


def test_the_collector_builds_few_objects_in_one_hold_of_the_gil(ranks, monkeypatch):
    first, second = ranks(2)
    native, unfinished, ended = second._dispatcher.native, second._dispatcher.operations, []

    class Counting:
        def __getattr__(self, name):
            return getattr(native, name)

        def take_finished(self):
            before = len(unfinished)
            taken = native.take_finished()
            ended.append(before - len(unfinished))
            return taken

    monkeypatch.setattr(second._dispatcher.log, "native", Counting())
    for _ in range(100):
        second.broadcast_object()
    results(first.broadcast_object([[] for _ in range(3900)]) for _ in range(100))
    assert eventually(lambda: not unfinished)
    assert 0 < max(ended) <= 20


def test_a_callback_that_is_added_during_a_collection_runs(ranks):
    first, second = ranks(2)
    threshold, thread = gc.get_threshold(), threading.get_ident()

    def as_another_thread(phase, _):
        if phase == "start" and threading.get_ident() == thread and next(countdown) == 0:
            added.append(future.add_done_callback(called.append))

    for collections in range(6):
        countdown, added, called = itertools.count(collections, -1), [], []
        future = second.recv(0)
        dicts = [{} for _ in range(200)]  # One that Python has kept spare starts no collection.
        gc.callbacks.append(as_another_thread)
        gc.set_threshold(1)
        try:
            future._wait_cancelled()
        finally:
            gc.set_threshold(*threshold)
            gc.callbacks.remove(as_another_thread)
        del dicts
        assert eventually(lambda added=added, called=called: len(called) == len(added))
    assert_usable([first, second])
