"""What the plugin makes up for in Gloo, with all ranks in this process."""

import os
import threading
import time
import warnings
from datetime import timedelta

import numpy as np
import pytest
from components import require
from engines import held_back
from hosts import Hosts
from internals.limits import set_limits
from internals.reference import INTEGERS, OPS, UFUNCS
from waiting import results

import aiocoll
from aiocoll.testing import local_groups

require("gloo")

import torch.distributed  # noqa: E402
from aiocoll_gloo import GlooBackend  # noqa: E402


@pytest.fixture
def groups():
    with local_groups(3, backend="gloo") as groups:
        yield groups


def allreduce(groups, rows, op="sum"):
    return results(g.allreduce(row.copy(), op) for g, row in zip(groups, rows, strict=True))


def test_native_integer_reductions_wrap_and_keep_their_sign(groups):
    rng = np.random.default_rng(0)
    native = [(d, op) for d in INTEGERS for op in OPS[d] if GlooBackend.reduces(d, op)]
    assert ("uint64", "sum") in native
    for dtype, op in native:
        rows = np.frombuffer(rng.bytes(3 * 8 * 101), dtype).reshape(3, -1)
        for result in allreduce(groups, rows, op):
            expected = UFUNCS[op].reduce(rows, dtype=dtype)
            np.testing.assert_array_equal(result, expected, err_msg=f"{dtype} {op}")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["sum", "prod"])
def test_native_float_reductions_give_all_ranks_the_same_bits(groups, dtype, op):
    for count in 1, 7, 1_000_003:
        rows = np.random.default_rng(count).normal(size=(3, count)).astype(dtype)
        found = allreduce(groups, rows, op)
        assert len({each.tobytes() for each in found}) == 1
        np.testing.assert_allclose(found[0], UFUNCS[op].reduce(rows), rtol=1e-5, atol=1e-5)


def test_what_gloo_gets_wrong_is_right(groups):
    nans = np.where(np.eye(3), np.nan, 1).repeat(50, axis=1)
    for op in "min", "max":
        assert np.isnan(allreduce(groups, nans, op)).all()
    # Rounded at each hop, 2048 + 1 + 1 would stay 2048.
    halves = np.where(np.eye(3), 2048, 1).astype("float16").repeat(50, axis=1)
    assert (np.array(allreduce(groups, halves)) == 2050).all()
    assert (np.array(allreduce(groups, np.ones((3, 9), bool))).view("u1") == 1).all()
    reduced = results(group.reduce(np.ones(99), 1) for group in groups)
    assert [set(each) for each in reduced] == [{1}, {3}, {1}]


def test_gloo_gets_the_callers_memory_even_if_it_is_read_only(groups, monkeypatch):
    addresses, share = [], torch.from_numpy

    def spy(array):
        tensor = share(array)
        addresses.append(tensor.data_ptr())
        return tensor

    monkeypatch.setattr(torch, "from_numpy", spy)
    source, target = np.frombuffer(os.urandom(2**20), "u1"), np.zeros(2**20, "u1")
    summed = [np.ones(9) for _ in groups]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results([groups[0].send(source, 2), groups[2].recv(0, out=target)])
    results(group.allreduce(t) for group, t in zip(groups, summed, strict=True))
    assert np.array_equal(source, target)
    assert sorted(addresses) == sorted(each.ctypes.data for each in (source, target, *summed))


def test_torchs_default_group_is_left_alone(groups):
    allreduce(groups, np.ones((3, 1)))
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("dtype", ["float64", "float16"], ids=["by Gloo", "by messages"])
def test_a_late_rank_outlasts_gloos_timeout_at_no_cost(monkeypatch, dtype):
    set_limits(monkeypatch, gloo_connect_timeout=timedelta(seconds=1))
    with local_groups(2, backend="gloo") as (first, second):
        threads = threading.active_count()
        with held_back(GlooBackend, 1):
            sums = [g.allreduce(np.ones(1, dtype)) for _ in range(50) for g in (first, second)]
            before = time.process_time()
            time.sleep(1.5)
            assert time.process_time() - before < 0.15
            assert threading.active_count() < threads + 10
            assert not any(each.done() for each in sums)
        assert results(sums) == [2] * 100


def test_a_rank_that_closes_leaves_its_neighbours_in_the_process_connected(groups):
    groups[1].close().wait(30)
    assert results([groups[0].send_object(7, 2), groups[2].recv_object(0)]) == [None, 7]


def held():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def abort_amid(kind):
    groups = local_groups(2, backend="gloo").wait()
    source, target = np.ones(2**26, "u1"), np.zeros(2**26, "u1")
    if kind == "message":
        futures = [groups[0].send(source, 1), groups[1].recv(0, out=target)]
        while not target[0]:
            time.sleep(0.0005)
        groups.abort()
    else:
        with held_back(GlooBackend, 1):
            futures = [groups[0].allreduce(source), groups[1].allreduce(target)]
            time.sleep(0.02)
            groups.abort()
    groups.close().wait(30)
    assert all(future.done() for future in futures)


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="counts through /proc")
def test_aborting_amid_work_leaks_no_thread_or_descriptor():
    abort_amid("message")
    before = held()
    for kind in ["message", "collective"] * 5:
        abort_amid(kind)
    deadline = time.monotonic() + 20  # The core's idle workers take some seconds to go.
    while any(np.greater(held(), before)):
        assert time.monotonic() < deadline, f"{before} became {held()}"
        time.sleep(0.05)


def abort_within_a_segment():
    group, other = (aiocoll.join(name, backend="gloo").wait() for name in ("aborted", "other"))
    array, bystander = np.ones(2**19), np.ones(2**14)
    future = group.allreduce(array)
    while array.max() == 1 and not future.done():  # The last of the two segments follows the first.
        time.sleep(0.002)
    time.sleep(0.05)
    untouched = other.allreduce(bystander)
    group.abort()
    group.close().wait(30)
    assert future.exception() is not None
    assert untouched.wait(30).min() == 2
    other.close().wait(30)
    deadline = time.monotonic() + 20
    while "aiocoll-gloo" in [thread.name for thread in threading.enumerate()]:
        assert time.monotonic() < deadline, "Gloo's threads are still there"
        time.sleep(0.05)


@pytest.mark.usefixtures("forked_with_torch")
def test_an_allreduce_that_loses_half_a_segment_leaves_no_thread():
    with Hosts(2) as hosts:
        hosts.cap("16mbit")
        env = hosts.meeting()
        with hosts.ranks(abort_within_a_segment, [0, 1], env=env) as job:
            job.results()


def test_an_unknown_interface_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    with pytest.raises(aiocoll.BackendError, match="GLOO_SOCKET_IFNAME names 'nosuch0'"):
        local_groups(2, backend="gloo").wait()
