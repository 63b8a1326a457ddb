"""What users see when ranks close, disagree or are late, and when an engine fails."""

import gc
import queue
import threading
import time
import weakref

import numpy as np
import pytest
from commands import status
from internals.faults import cut_control, ignore_reports
from internals.limits import limit, set_limits
from waiting import eventually, raised, results

import aiocoll
from aiocoll.lowlevel import reserve_address
from aiocoll.testing import local_groups


@pytest.fixture
def groups(engines):
    with local_groups(3, backend="strict") as groups:
        yield groups
        groups.abort()


def stall(engine):
    """Has the engine keep its calls, in the queue that is returned."""
    calls = queue.SimpleQueue()
    engine.intercept = calls.put
    return calls


def test_the_group_outlives_a_mismatch_and_a_timeout(groups):
    for future in [group.allreduce(np.ones(1 + group.rank)) for group in groups]:
        raised(future, aiocoll.MismatchError)
    assert set(raised(groups[1].barrier(timeout=0.01), aiocoll.CollectiveTimeout).ranks) == {0, 2}
    for late in (groups[0], groups[2]):
        raised(late.barrier(), aiocoll.WithdrawnError)
    assert [each.wait(30) for each in [g.allreduce(np.ones(1)) for g in groups]] == [3] * 3


def test_messages_outlive_the_hub(groups):
    first, second, third = groups
    receive, barrier = third.recv_object(1), third.barrier()
    first.close().wait(30)
    assert list(raised(barrier, aiocoll.PeerLostError).ranks) == [0]
    second.send_object("hello", 2).wait(30)
    second.close().wait(30)
    assert receive.wait(30) == "hello"


@pytest.mark.parametrize("backend", ["socket", "native"])
def test_each_rank_may_close_as_soon_as_it_is_done(engines, backend):
    for _ in range(5):
        with local_groups(4, backend=backend) as groups:
            futures = [group.allreduce(np.ones(200_000, "f4")) for group in groups]
            for group, future in zip(groups, futures, strict=True):
                future.add_done_callback(lambda _, group=group: group.abort())
            assert [future.wait(30)[-1] for future in futures] == [4] * 4


@pytest.mark.parametrize("closer", [0, 1])
def test_closing_in_mid_transfer_breaks_the_group(groups, engines, closer):
    calls = [stall(engines[rank]) for rank in range(3)]
    futures = [group.allreduce(np.ones(1)) for group in groups]
    calls[closer].get(timeout=30)
    groups[closer].abort()
    raised(futures.pop(closer), aiocoll.GroupClosedError)
    for future in [*futures, groups[2].barrier()]:
        assert list(raised(future, aiocoll.PeerLostError).ranks) == [closer]


@pytest.mark.parametrize("raising", [True, False])
def test_an_engine_error_breaks_the_group(groups, engines, raising):
    def fail(call):
        if raising:
            raise OSError("no carrier")
        call.finish(OSError("no carrier"))

    engines[1].intercept = fail
    futures = [group.allreduce(np.ones(1)) for group in groups]
    assert "no carrier" in str(raised(futures.pop(1), aiocoll.BackendError))
    for future in futures:
        assert list(raised(future, aiocoll.PeerLostError).ranks) == [1]
    assert all(engines[rank].closed.wait(30) for rank in range(3))


def test_a_dead_peer_is_blamed_before_the_engine(groups, engines):
    calls = stall(engines[1])
    stall(engines[2])
    receive, send = groups[1].recv(2), groups[2].send(np.ones(1), 1)
    calls.get(timeout=30).finish(ConnectionResetError())
    cut_control(groups[2])
    assert list(raised(receive, aiocoll.PeerLostError).ranks) == [2]
    groups[2].abort()
    raised(send, aiocoll.CollectiveError)


def test_a_silent_hub_is_blamed_before_the_engine(groups, engines, monkeypatch):
    calls = stall(engines[1])
    stall(engines[2])
    receive, send = groups[1].recv(2), groups[2].send(np.ones(1), 1)
    call = calls.get(timeout=30)
    ignore_reports(monkeypatch, groups[0])
    call.finish(ConnectionResetError())
    time.sleep(limit("blame_seconds") + 0.2)
    cut_control(groups[0])
    for future in receive, send:
        assert list(raised(future, aiocoll.PeerLostError).ranks) == [0]


def test_a_stuck_engine_holds_its_buffers_but_no_future(engines):
    with local_groups(2, backend="strict", heartbeat_timeout=1) as (first, second):
        calls = stall(engines[0])
        release = threading.Event()
        close = engines[0].close
        engines[0].close = lambda: (release.wait(), close())
        array = np.ones(1)
        alive = weakref.ref(array)
        futures = first.send(array, 1, timeout=0.3), second.recv(0)
        finish = calls.get(timeout=30).finish
        assert list(raised(futures[0], aiocoll.CollectiveTimeout).ranks) == [1]
        raised(futures[1], aiocoll.PeerLostError)
    del array, futures
    release.set()
    gc.collect()
    assert alive() is not None
    finish(OSError())
    del finish
    assert eventually(lambda: gc.collect() >= 0 and alive() is None)


@pytest.mark.parametrize("timeout", [None, np.float32(600)], ids=["fast path", "plan"])
@pytest.mark.parametrize("leaver", [0, 1])
def test_a_failure_is_reported_once_the_engine_has_stopped_writing(
    engines, monkeypatch, leaver, timeout
):
    set_limits(monkeypatch, engine_release_seconds=60)
    with local_groups(2, backend="strict") as groups:
        calls, close, array = stall(engines[0]), engines[0].close, np.zeros(8, "u1")
        stall(engines[1])
        receive = groups[0].recv(1, out=array, timeout=timeout)
        send = groups[1].send(np.ones(8, "u1"), 0)
        call = calls.get(timeout=30)

        def close_after_late_data():
            time.sleep(0.2)
            call.outputs[0].array[:] = 1
            close()

        engines[0].close = close_after_late_data
        groups[leaver].abort()
        assert eventually(receive.done)
        assert array.all()
        for future in receive, send:
            raised(future, aiocoll.CollectiveError)
        assert sum(groups[0].stats().failures.values()) == 1


def test_a_late_rank_is_named(engines):
    def waits():
        ranks = [rank for group in status(address)["groups"] for rank in group["ranks"]]
        return [[wait["ranks"] for wait in rank["waits"]] for rank in ranks]

    with reserve_address(None) as address:
        place = {"world_size": 3, "address": address, "backend": "strict"}
        groups = results(aiocoll.join(rank=rank, **place) for rank in range(3))
        futures = [group.barrier() for group in groups[:2]]
        assert eventually(lambda: waits() == [[[2]], [[2]], []])
        results([*futures, groups[2].barrier()])
        waited = groups[1].stats().waited
        results(group.close() for group in groups)
    assert waited[2] > waited[0]
