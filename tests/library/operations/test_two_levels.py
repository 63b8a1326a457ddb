"""Every operation in two levels, among ranks of this process that take themselves to be apart."""

import gc
import os
import threading
import time
import weakref
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import numpy as np
import pytest
from components import require
from internals.faults import place_on_hosts
from internals.reference import cases, compare, dtype_of
from waiting import PATIENCE, raised, results

import aiocoll
from aiocoll.lowlevel import convert_floats
from aiocoll.testing import local_groups


@pytest.fixture
def placed(monkeypatch, socket_plugin):
    """``placed("0010")`` gives the groups of four ranks, of which rank 2 has a host to itself."""
    monkeypatch.setenv("AIOCOLL_BYPASS", "0")

    def join(hosts, backend="socket"):
        place_on_hosts(monkeypatch, hosts)
        return stack.enter_context(local_groups(len(hosts), backend=backend))

    with ExitStack() as stack:
        yield join


@pytest.mark.parametrize(
    ("hosts", "backend"),
    [
        ("0011", "socket"),
        ("012021", "socket"),
        ("01211", "socket"),
        ("0101", "ucc"),
        ("011", "gloo"),
    ],
)
def test_every_operation(placed, hosts, backend):
    if backend != "socket":
        require(backend)
    groups = placed(hosts, backend)
    for index, case in enumerate(cases.CASES):
        for seed in range(4):
            compare(groups, case, 100 * index + seed)


def test_more_slices_than_the_window_holds(placed):
    groups = placed("0101")
    arrays = [[np.full(2**21 + 1, group.rank + key, "f4") for key in range(3)] for group in groups]
    results(
        group.allreduce(array, key=key)
        for group, own in zip(groups, arrays, strict=True)
        for key, array in list(enumerate(own))[:: -1 if group.rank % 2 else 1]
    )
    for own in arrays:
        assert [(array.min(), array.max()) for array in own] == [(6, 6), (10, 10), (14, 14)]


@pytest.mark.parametrize("hosts", ["0011", "0112"])
@pytest.mark.parametrize(("dtype", "big"), [("float16", 2048), ("bfloat16", 256)])
def test_halves_are_rounded_once(placed, hosts, dtype, big):
    """Each 1 is lost if it is added to the big number in 16 bits."""
    groups = placed(hosts)

    def own(group, count=5):
        return np.full(count, [1, big, 1, 0][group.rank], dtype_of(dtype))

    totals = results(group.allreduce(own(group)) for group in groups)
    totals += results(group.reduce(own(group), 3) for group in groups)[3:]
    totals += results(group.reduce_scatter(own(group, (4, 5))) for group in groups)
    assert [set(total.astype("f4").flat) for total in totals] == [{big + 2}] * 9


@pytest.fixture(params=["portable", "avx2", "avx512"])
def simd(request):
    """A join chooses the kernels, for the whole process."""
    with mock.patch.dict(os.environ, AIOCOLL_SHM_SIMD=request.param):
        try:
            aiocoll.join().wait().close().wait()
        except aiocoll.BackendUnavailableError as error:
            pytest.skip(str(error))
    yield
    aiocoll.join().wait().close().wait()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_conversions_agree_with_numpy(dtype, simd):
    halves = np.arange(2**16 + 3).astype("u2").view(dtype_of(dtype))
    floats = np.random.default_rng(0).integers(0, 2**32, 2**18 + 5, "u4")
    ties = np.arange(2**20, dtype="u4") << 12
    for source, to in (halves, "f4"), (np.r_[floats, ties].view("f4"), halves.dtype):
        convert_floats(source, target := np.empty(source.size, to), dtype)
        with np.errstate(all="ignore"):
            expected = source.astype(to)
            numbers = ~np.isnan(expected)
            assert np.isnan(target[~numbers]).all()
        assert target[numbers].tobytes() == expected[numbers].tobytes()


@pytest.mark.parametrize("hosts", ["001", "0112"])
def test_halves_in_several_chunks(placed, hosts):
    groups = placed(hosts)
    for case in cases.allreduce, cases.reduce, cases.reduce_scatter:
        count = 2**21 + 7 if case is not cases.reduce_scatter else 2**19 + 7
        compare(groups, case, 0, dtype="bfloat16", shape=(count,), layout="plain")


def test_an_average_of_halves_does_not_overflow_within_a_host(placed):
    groups = placed("0011")
    averages = results(group.allreduce(np.full(3, 60_000, "f2"), "avg") for group in groups)
    assert [list(each) for each in averages] == [[60_000] * 3] * 4


@contextmanager
def stuck_between_hosts(groups, leader, make=np.ones):
    """Start a sum, whose part between the hosts that leader holds back until the block ends."""
    from socket_backend import SocketBackend

    held, released = threading.Event(), threading.Event()

    def start(engine, call, start=SocketBackend.start):
        if engine.context.rank == leader:
            held.set()
            released.wait(PATIENCE)
        start(engine, call)

    with mock.patch.object(SocketBackend, "start", start):
        sums = [group.allreduce(make(2**21)) for group in groups]
        try:
            assert held.wait(PATIENCE)
            yield sums
        finally:
            released.set()


def test_a_message_within_a_host_does_not_wait_for_the_engine(placed):
    groups = placed("001")
    with stuck_between_hosts(groups, 2) as sums:
        sent = groups[1].send(np.arange(100_000), 0)
        assert groups[0].recv(1).wait(PATIENCE / 2)[-1] == 99_999
        sent.wait(PATIENCE)
    assert [total.min() for total in results(sums)] == [3] * 3


@pytest.mark.parametrize("victim", [0, 1, 2, 3])
def test_a_rank_that_aborts_in_mid_transfer_is_named(placed, victim):
    groups = placed("0101")
    with stuck_between_hosts(groups, 1) as sums:
        groups[victim].abort()
        raised(sums.pop(victim), aiocoll.GroupClosedError)
        assert [list(raised(each, aiocoll.PeerLostError).ranks) for each in sums] == [[victim]] * 3


def test_an_error_waits_for_the_engine_while_another_thread_breaks_the_group(placed):
    groups = placed("011")
    dispatcher = groups[1]._runtime.dispatcher
    with stuck_between_hosts(groups, 1) as sums:
        dispatcher.broken = True  # That thread has come only this far.
        with mock.patch.object(dispatcher.link, "on_break"):
            groups[2].abort()
            with suppress(TimeoutError, aiocoll.PeerLostError):
                sums[1].wait(0.3)
            assert not sums[1].done()
    dispatcher.break_group([2])
    raised(sums[1], aiocoll.PeerLostError)
    raised(sums[2], aiocoll.GroupClosedError)
    with suppress(aiocoll.PeerLostError):
        sums[0].wait(PATIENCE)


@pytest.mark.parametrize("hosts", ["010", "012"])
def test_a_break_frees_the_arrays_without_the_garbage_collector(placed, request, hosts):
    groups, arrays = placed(hosts), []

    def make(count):
        arrays.append(weakref.ref(array := np.ones(count)))
        return array

    request.addfinalizer(gc.enable)
    gc.disable()
    with stuck_between_hosts(groups, 1, make) as sums:
        groups[2].abort()
    results(group.close() for group in groups)
    for group in groups:
        with suppress(aiocoll.CollectiveError):
            sums.pop().wait(PATIENCE)
        group._runtime.dispatcher.log.blamed_errors.clear()  # A traceback holds arrays too.
    end = time.monotonic() + PATIENCE
    while any(array() is not None for array in arrays):
        assert time.monotonic() < end
        time.sleep(0.01)


def test_without_shared_memory_the_engine_carries_all(placed, monkeypatch, caplog):
    monkeypatch.setattr(os, "posix_fallocate", mock.Mock(side_effect=OSError("no memory")))
    groups = placed("001")
    assert "within its host too" in caplog.text
    assert [each.min() for each in results(g.allreduce(np.ones(9)) for g in groups)] == [3] * 3
