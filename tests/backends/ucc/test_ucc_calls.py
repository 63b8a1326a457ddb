"""What UCC is trusted to get right, and when it is polled."""

import os
import time

import numpy as np
import pytest
from aiocoll_ucc import UccBackend
from components import require
from engines import held_back
from internals.reference import OPS, UFUNCS
from ucc_ranks import note_polls

from aiocoll.testing import Ranks, local_groups


def everywhere(groups, call):
    return [future.wait(30) for future in [call(group) for group in groups]]


@pytest.fixture(scope="module")
def five():
    require("ucc")
    with local_groups(5, backend="ucc") as groups:
        yield groups


@pytest.mark.parametrize("dtype", UccBackend.dtypes)
def test_each_reduction_that_is_claimed_is_exact(five, dtype):
    random = np.random.default_rng(0)
    if dtype.startswith("float"):
        table = random.integers(-9, 9, (5, 35)).astype(dtype)
        table[range(5), range(5)] = np.nan
    else:
        table = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (5, 35), dtype)
    for op in (op for op in OPS[dtype] if UccBackend.reduces(dtype, op)):
        expected = UFUNCS[op].reduce(table, dtype=dtype)
        whole = everywhere(five, lambda g, op=op: g.allreduce(table[g.rank].copy(), op))
        np.testing.assert_array_equal(whole, [expected] * 5)
        parts = everywhere(five, lambda g, op=op: g.reduce_scatter(table[g.rank], op))
        np.testing.assert_array_equal(np.concatenate(parts), expected)


@pytest.mark.parametrize("count", [1, 3, 500, 700_001])
def test_a_sum_has_the_same_bits_everywhere_and_a_reduce_changes_only_the_root(five, count):
    for seed in range(8 if count < 5 else 1):
        table = np.random.default_rng(seed).normal(size=(5, count)).astype("f4")
        sums = everywhere(five, lambda g, table=table: g.allreduce(table[g.rank].copy()))
        assert len({each.tobytes() for each in sums}) == 1
        np.testing.assert_allclose(sums[0], table.sum(0), atol=1e-5)
    reduced = everywhere(five, lambda g: g.reduce(table[g.rank].copy(), 3))
    np.testing.assert_allclose(reduced.pop(3), table.sum(0), atol=1e-5)
    np.testing.assert_array_equal(reduced, np.delete(table, 3, 0))


def test_messages_keep_their_order_and_pass_a_collective_that_waits(five):
    sizes = [1, 300_000, 2, 2_000, 300_000, 1] * 3
    early = [five[rank].broadcast(np.full(1, -rank), root=4) for rank in (1, 3, 4)]
    for source, target in (1, 4), (4, 1), (4, 0):
        sends = [five[source].send(np.full(n, k), target) for k, n in enumerate(sizes)]
        for k, receive in enumerate([five[target].recv(source) for _ in sizes]):
            np.testing.assert_array_equal(receive.wait(30), np.full(sizes[k], k), strict=True)
        assert [send.wait(30) for send in sends] == [None] * len(sizes)
    late = [five[rank].broadcast(np.full(1, -rank), root=4) for rank in (0, 2)]
    assert [future.wait(30)[0] for future in early + late] == [-4] * 5


def test_a_group_of_one():
    with local_groups(1, backend="ucc") as (group,):
        assert group.allreduce(np.arange(3)).wait().tolist() == [0, 1, 2]


def test_polling_slows_for_a_late_peer_and_stops_with_the_work(monkeypatch):
    def count_polls_in_a_while(groups):
        time.sleep(0.7)
        polls.clear()
        time.sleep(0.3)
        return polls.count(groups[0].rank)

    with local_groups(2, backend="ucc") as groups:
        polls = note_polls(monkeypatch)
        with held_back(UccBackend, 1):
            sums = [group.allreduce(np.ones(2**19)) for group in groups]
            assert 0 < count_polls_in_a_while(groups) < 500  # Spinning makes tens of thousands.
        assert [each.wait(30)[-1] for each in sums] == [2, 2]
        assert count_polls_in_a_while(groups) == 0


def resources_over_cycles():
    def cycle():
        with local_groups(3, backend="ucc") as groups:
            everywhere(groups, lambda g: g.allreduce(np.ones(100_000)))

    def resources():
        with open("/proc/self/maps") as maps:
            segments = maps.read().count("/SYSV")
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), segments

    cycle()
    before = resources()
    for _ in range(5):
        cycle()
    deadline = time.monotonic() + 10
    while (grown := max(np.subtract(resources(), before))) > 0 and time.monotonic() < deadline:
        time.sleep(0.05)
    return grown


@pytest.mark.parametrize("env", [{}, {"UCX_TLS": "tcp,self"}], ids=["memory", "tcp"])
def test_joining_and_closing_leaks_nothing(env):
    assert Ranks.run(resources_over_cycles, 1, env=env)[0] <= 0
