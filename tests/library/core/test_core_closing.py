import gc
import threading
import time
import weakref

import anyio
import numpy as np
import pytest
from core_helpers import strided
from internals.probes import log_of
from waiting import PATIENCE, eventually, failure, in_threads, results

from aiocoll import CollectiveError, GroupClosedError, PeerLostError
from aiocoll.testing import local_groups


@pytest.mark.anyio
async def test_close_lets_started_operations_finish(pair):
    a, b = pair
    started = [a.allreduce(np.ones(1)), a.allreduce(strided(1)), a.send(np.ones(1), 1)]
    closing = a.close()
    assert a.closed
    await anyio.sleep(0.05)
    assert not closing.done()
    theirs = [b.allreduce(np.ones(1)), b.allreduce(strided(1)), b.recv(0)]
    await closing
    assert [future.exception() for future in started] == [None] * 3
    assert [(await future)[0] for future in theirs] == [2, 2, 1]


def test_close_does_not_wait_for_a_receive(pair, log):
    receive = pair[0].recv(1)
    pair[0].recv(None, tag=1)
    pair[0].close(10 * PATIENCE).wait(PATIENCE)
    assert isinstance(receive.exception(), GroupClosedError)
    gc.collect()
    assert not log.records


@pytest.mark.parametrize("how", ["deadline", "abort"])
def test_what_is_left_fails_here_and_there(triple, how):
    a, b, c = triple
    array = np.ones(2)
    mine = [a.allreduce(array), a.barrier(key=1), a.send(np.ones(1), 1), a.recv(2)]
    theirs = [b.allreduce(np.ones(2)), c.recv(0, tag=5), c.send(np.ones(1), 0, tag=5)]
    if how == "abort":
        a.abort()
    a.close(0.02).wait(PATIENCE)
    assert [type(future.exception()) for future in mine] == [GroupClosedError] * 4
    for error in map(failure, theirs):
        assert isinstance(error, PeerLostError) and error.ranks == (0,)
    assert (array == 1).all()


@pytest.mark.parametrize("leaver", [0, 2])
def test_only_one_rank_closes(triple, leaver):
    triple.pop(leaver).close().wait(PATIENCE)
    a, b = triple
    error = failure(a.barrier())
    assert isinstance(error, PeerLostError) and error.ranks == (leaver,)
    assert results([a.send_object("hi", b.rank), b.recv_object(a.rank)]) == [None, "hi"]
    assert not a.closed


def test_the_rest_of_a_large_group_go_on_when_many_close_with_its_hub(make_groups):
    *leavers, sender, receiver = make_groups(32, heartbeat_timeout=120)
    closings = [group.close() for group in leavers]
    received = receiver.recv_object(sender.rank)
    sender.send_object("late", receiver.rank).wait(120)
    assert received.wait(120) == "late"
    for closing in closings:
        closing.wait(120)
    error = failure(sender.barrier())
    assert isinstance(error, PeerLostError) and "closed" in str(error)
    assert set(error.ranks) <= set(range(30))


def test_use_after_close(pair):
    a = pair[0]
    assert results([a.close(), a.close()]) == [None, None]
    a.abort()
    calls = [a.barrier, lambda: a.allreduce(np.ones(1)), lambda: a.recv(1), lambda: a.split(0)]
    for call in [*calls, lambda: a.withdraw("key")]:
        with pytest.raises(GroupClosedError, match="'default'"):
            call()


@pytest.mark.anyio
@pytest.mark.parametrize("cancelled", [False, True])
async def test_leaving_on_an_exception_skips_the_wait(backend, cancelled):
    with anyio.CancelScope() as scope, pytest.raises(KeyError):
        async with local_groups(2, backend=backend) as groups:
            pending, left = groups[0].barrier(), time.monotonic()
            if cancelled:
                scope.cancel()
                await anyio.sleep_forever()
            raise KeyError
    assert time.monotonic() - left < 10  # A close would give the barrier that long.
    assert scope.cancelled_caught == cancelled
    assert all(group.close().done() for group in groups)
    assert isinstance(pending.exception(), GroupClosedError)


@pytest.mark.parametrize("how", ["close", "abort"])
def test_closing_races_other_threads_that_start_operations(make_groups, how):
    def run(job):
        group, key = job
        try:
            while True:
                array = strided(1, 40_000) if key == 0 else np.ones(2)
                assert (group.allreduce(array, key=key).wait(PATIENCE) == 2).all()
        except CollectiveError as error:
            return type(error)

    for attempt in range(5):
        groups = make_groups(2)
        threading.Timer(0.005 * attempt, getattr(groups[0], how)).start()
        errors = in_threads(run, [(group, key) for group in groups for key in range(3)])
        assert errors == [GroupClosedError] * 3 + [PeerLostError] * 3


def test_unawaited_work_on_a_broken_group_is_logged_and_let_go(pair, log):
    pair[1].shrink(exclude=[0]).wait(PATIENCE).close().wait(PATIENCE)
    assert isinstance(failure(pair[0].barrier()), PeerLostError)
    time.sleep(0.05)
    log.clear()
    array = np.ones(1)
    alive = weakref.ref(array)
    pair[0].allreduce(array)
    del array
    assert eventually(lambda: alive() is None and "PeerLostError" in log.text)


def test_a_closed_group_is_freed_with_all_it_held(backend):
    with local_groups(2, backend=backend) as groups:
        array = np.ones(1)
        groups[0].allreduce(array), groups[0].allreduce(array, timeout=100), groups[0].recv(1)
        groups[0].abort()
    references = [weakref.ref(each) for each in (array, groups[0], log_of(groups[0]))]
    del groups, array
    assert eventually(lambda: gc.collect() >= 0 and all(each() is None for each in references))
