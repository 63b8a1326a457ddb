"""Keys, and the ways in which an operation ends before its match."""

import math
import random
import threading
import time

import anyio
import numpy as np
import pytest
from core_helpers import strided
from internals.faults import before, instead
from waiting import PATIENCE, assert_usable, eventually, failure, in_threads, results

from aiocoll import CollectiveTimeout, MismatchError, WithdrawnError


def shuffled(items, seed):
    return random.Random(seed).sample(list(items), len(items))


@pytest.mark.anyio
async def test_keys_pair_tasks_that_run_in_different_orders(triple):
    totals = {}

    async def request(group, key):
        await anyio.sleep(random.Random(key * 3 + group.rank).random() / 50)
        first = await group.allreduce(np.full(2, key), key=key)
        totals[group.rank, key] = (await group.allgather(first[:1], key=key)).sum()

    async with anyio.create_task_group() as tasks:
        for group in triple:
            for key in shuffled(range(100), group.rank):
                tasks.start_soon(request, group, key)
    assert totals == {(rank, key): 9 * key for rank in range(3) for key in range(100)}


def test_keys_pair_threads(pair):
    def worker(job):
        group, key = job
        for use in range(30):
            value = 100 * key + use
            array = (
                strided(value, 40_000) if (use + group.rank) % 3 else np.full(40_000, 1.0 * value)
            )
            summed = group.allreduce(array, key=key)
            listed = group.allgather_object([value] * (group.rank + 1), key=key)
            assert (summed.wait(PATIENCE) == 2 * value).all()
            assert listed.wait(PATIENCE) == [[value], [value] * 2]

    in_threads(worker, [(group, key) for group in pair for key in range(6)])


def test_a_waiting_operation_holds_up_no_other_and_keys_keep_their_type(pair):
    number, text = pair[0].allreduce(np.ones(1), key=1), pair[1].allreduce(np.ones(1), key="1")
    assert_usable(pair)
    assert not number.done() and not text.done()
    pair[1].allreduce(np.full(1, 10.0), key=1), pair[0].allreduce(np.full(1, 20.0), key="1")
    assert results([number, text]) == [11, 21]


def test_ranks_walk_a_set_in_different_orders(pair):
    sizes = {"a": 1, "b": 2, "c": 3, "d": 4}
    walks = [(pair[0], list(sizes)), (pair[1], list(sizes)[::-1])]
    keyed = [(k, g.allreduce(np.ones(sizes[k]), key=k)) for g, walk in walks for k in walk]
    assert all(future.wait(PATIENCE).tolist() == [2] * sizes[key] for key, future in keyed)
    unkeyed = [g.allreduce(np.ones(sizes[k])) for g, walk in walks for k in walk]
    assert all(isinstance(failure(future), MismatchError) for future in unkeyed)


def ones(size=100, dtype="float32"):
    return np.ones(size, dtype)


DISAGREEMENTS = {
    "size": (lambda g, t: g.allreduce(ones(200)), "float32[200]"),
    "dtype": (lambda g, t: g.allreduce(ones(dtype="int32")), "int32[100]"),
    "shape": (lambda g, t: g.allreduce(t.reshape(10, 10)), "[10,10]"),
    "op": (lambda g, t: g.allreduce(t, "max"), "max"),
    "kind": (lambda g, t: g.broadcast(t), "broadcast"),
    "fused": (lambda g, t: g.allreduce({"weight": t}), "weight"),
}


@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_ranks_that_disagree_all_see_both_calls(triple, case):
    odd, shown = DISAGREEMENTS[case]
    arrays = [ones() for _ in triple]
    futures = [triple[0].allreduce(arrays[0]), triple[1].allreduce(arrays[1], timeout=100)]
    for error in map(failure, [*futures, odd(triple[2], arrays[2])]):
        assert isinstance(error, MismatchError)
        assert "ranks 0, 1: allreduce(float32[100], sum)" in str(error)
        assert shown in error.calls[2] and error.calls[2] in str(error)
        assert "'default'" in str(error)
    assert all((array == 1).all() for array in arrays)
    assert_usable(triple)


def test_roots_and_dict_keys_must_agree(pair):
    futures = [group.broadcast(ones(), group.rank) for group in pair]
    futures += [group.allreduce({f"k{group.rank}": ones()}) for group in pair]
    assert [type(failure(future)) for future in futures] == [MismatchError] * 4


@pytest.mark.parametrize("key", [None, "k"])
def test_a_live_peer_never_joins_a_broadcast(triple, key):
    arrays = [np.full(3, rank) for rank in range(3)]
    early = triple[1].broadcast(arrays[1], key=key)
    error = failure(triple[0].broadcast(arrays[0], key=key, timeout=0.2))
    assert isinstance(error, CollectiveTimeout) and isinstance(error, TimeoutError)
    assert error.ranks == (2,) and "rank 2" in str(error)
    for other in (early, triple[2].broadcast(arrays[2], key=key)):
        assert isinstance(failure(other), WithdrawnError)
    assert [array[0] for array in arrays] == [0, 1, 2]
    assert results(group.barrier(key=key) for group in triple) == [None] * 3


def test_op_timeout_is_the_default_and_inf_lifts_it(make_groups):
    a, b = make_groups(2, op_timeout=0.05)
    patient = a.barrier(key="patient", timeout=math.inf)
    for future in (a.allreduce(ones()), a.recv(1), a.send(ones(), 1, tag=1)):
        assert failure(future).ranks == (1,)
        assert isinstance(future.exception(), CollectiveTimeout)
    assert results([b.barrier(key="patient", timeout=math.inf), patient]) == [None, None]


@pytest.mark.parametrize("how", ["deadline", "withdraw"])
@pytest.mark.parametrize("size", [2, 50_000])
def test_ranks_see_one_outcome_when_calling_off_races_an_arrival(pair, how, size):
    def rank(group):
        chance, seen = random.Random(group.rank), []
        for _ in range(150):
            group.barrier().wait(PATIENCE)
            array = strided(1, size) if chance.random() < 0.3 else np.ones(size)
            time.sleep(chance.random() * 0.002)
            limit = chance.random() * 0.001
            future = group.allreduce(array, timeout=limit if how == "deadline" else None)
            if how == "withdraw":
                time.sleep(limit)
                future.withdraw()
            error = failure(future)
            assert error is None or isinstance(error, CollectiveTimeout | WithdrawnError)
            assert (array == (1 if error else 2)).all()
            seen.append(error is None)
        return seen

    first, second = in_threads(rank, pair)
    assert first == second
    assert_usable(pair)


def test_a_call_that_is_withdrawn_as_it_is_packed_may_end_as_it_is_submitted(pair, monkeypatch):
    def submit_and_end(submit, future, call):
        submit(future, call)
        if call.kind == "allreduce":
            assert eventually(future.done)  # As any other thread may find it, at this moment.

    (first := pair[1].barrier()).withdraw()
    assert isinstance(failure(first), WithdrawnError)  # The log has it, so nothing can mismatch.
    theirs, withdrawn = pair[1].barrier(), threading.Event()
    before(monkeypatch, "packing an array", lambda *_: withdrawn.wait(PATIENCE))
    instead(monkeypatch, "submitting", submit_and_end)
    mine, queued = pair[0].allreduce(strided(1)), pair[0].barrier()
    mine.withdraw()
    withdrawn.set()
    assert isinstance(failure(mine), WithdrawnError)
    assert results([queued, theirs]) == [None, None]


@pytest.mark.parametrize("make", [ones, lambda: strided(1)], ids=["plain", "packed"])
def test_withdraw_reaches_early_and_late_ranks(triple, make):
    arrays = [make() for _ in triple]
    early, mine = triple[1].allreduce(arrays[1]), triple[0].allreduce(arrays[0])
    mine.withdraw()
    assert isinstance(failure(mine), WithdrawnError)
    for error in map(failure, [early, triple[2].allreduce(arrays[2])]):
        assert isinstance(error, WithdrawnError) and error.ranks == (0,)
    assert all((array == 1).all() for array in arrays)
    assert_usable(triple)


def test_a_withdrawn_key_fails_its_unmatched_and_later_uses(triple):
    waiting = [triple[0].allreduce(ones(), key="gone"), triple[1].barrier(key="gone")]
    triple[0].withdraw("gone")
    assert [type(failure(future)) for future in waiting] == [WithdrawnError] * 2
    later = [group.barrier(key="gone") for group in triple for _ in range(2)]
    assert [type(failure(future)) for future in later] == [WithdrawnError] * 6
    assert results(group.barrier(key="other") for group in triple) == [None] * 3


BAD_CALLS = {
    "op": lambda g: g.allreduce(ones(), "median"),
    "array": lambda g: g.allreduce("text"),
    "read-only": lambda g: g.allreduce(np.frombuffer(bytes(8))),
    "root": lambda g: g.broadcast(ones(), 2),
    "timeout": lambda g: g.allreduce(ones(), timeout=-1),
    "object": lambda g: g.allgather_object(object()),
    "color": lambda g: g.split(1.5),
}


@pytest.mark.parametrize("case", BAD_CALLS)
@pytest.mark.parametrize("behind_packing", [False, True])
def test_a_refused_call_still_counts(pair, case, behind_packing):
    before = [group.allreduce(strided(1)) for group in pair] if behind_packing else []
    with pytest.raises((ValueError, TypeError)):
        BAD_CALLS[case](pair[0])
    error = failure(pair[1].allreduce(ones()))
    assert isinstance(error, WithdrawnError) and "refused" in str(error)
    assert all((array == 2).all() for array in results(before))
    assert_usable(pair)


@pytest.mark.anyio
async def test_cancelling_the_task_ends_only_the_wait(pair):
    array = ones()
    futures = [pair[0].allreduce(array), pair[0].send(ones(), 1)]
    for future in futures:
        with anyio.move_on_after(0.01) as scope:
            await future
        assert scope.cancelled_caught
    assert (await pair[1].allreduce(ones()) == 2).all()
    assert (await pair[1].recv(0) == 1).all()
    assert await futures[0] is array and (array == 2).all()


def test_key_limits(pair):
    assert results(group.barrier(key="k" * 256) for group in pair) == [None, None]
    for key, error in [("k" * 257, ValueError), ("é" * 129, ValueError), (1.5, TypeError)]:
        with pytest.raises(error):
            pair[0].allreduce(ones(), key=key)
    assert_usable(pair)


def test_unchecked_groups_refuse_keys(make_groups):
    groups = make_groups(2, check=False)
    with pytest.raises(ValueError, match="check=False"):
        groups[0].allreduce(ones(), key="k")
    assert_usable(groups)


@pytest.mark.timeout(300)
def test_the_pending_limit(pair):
    arrays = np.ones((2, 65_536, 1))
    mine = [pair[0].allreduce(array) for array in arrays[0]]
    with pytest.raises(ValueError, match="65536"):
        pair[0].allreduce(ones())
    results([*(pair[1].allreduce(array) for array in arrays[1]), *mine])
    assert (arrays == 2).all()
    assert isinstance(failure(pair[1].allreduce(ones())), WithdrawnError)
    assert_usable(pair)


@pytest.mark.parametrize(
    "key", [0, -7, 2**63 - 1, 2**70, np.int64(300), "", "7", "größe", "\ud800", "k" * 256]
)
def test_a_key_is_the_same_on_the_fast_path_and_off_it(pair, key):
    other = pair[0].allreduce(np.ones(2), key=7)
    futures = pair[0].allreduce(np.ones(2), key=key), pair[1].allreduce(strided(2, 2), key=key)
    assert [each.tolist() for each in results(futures)] == [[3, 3]] * 2
    assert not other.done()
    other.withdraw()


@pytest.mark.anyio
async def test_a_success_that_nobody_asked_about_is_found_in_every_way(pair):
    futures = [[group.allreduce(np.full(2, n)) for n in range(600)] for group in pair]
    assert eventually(lambda: not any(group.stats().pending for group in pair))
    called = []
    futures[0][0].add_done_callback(called.append)
    assert called == futures[0][:1] and futures[0][1].done() and futures[0][2].exception() is None
    assert [each.wait(0)[0] for each in futures[0]] == list(range(0, 1200, 2))
    for _ in range(2):
        assert [(await each)[0] for each in futures[1]] == list(range(0, 1200, 2))


@pytest.mark.parametrize("first", [0, 1])
def test_two_ranks_that_each_sum_for_themselves_get_the_same_bits(pair, first):
    rng = np.random.default_rng(first)
    order = [pair[first], pair[1 - first]]

    def arrays():
        return [rng.random(5001, np.float32), rng.random(3).astype(np.float16), rng.random(4000)]

    withdrawn = order[0].allreduce(arrays(), key="k")
    withdrawn.withdraw()
    assert isinstance(failure(withdrawn), WithdrawnError)
    assert isinstance(failure(order[1].allreduce(arrays(), key="k")), WithdrawnError)
    # More than either rank may have unmatched in the log, in opposite orders.
    inputs = [[arrays() for _ in range(700)] for _ in order]
    expected = [[a + b for a, b in zip(*both, strict=True)] for both in zip(*inputs, strict=True)]
    futures = [order[0].allreduce(each, key=key) for key, each in enumerate(inputs[0])]
    futures += [order[1].allreduce(inputs[1][key], key=key) for key in reversed(range(700))]
    results(futures)
    for found in inputs:
        for got, wanted in zip(found, expected, strict=True):
            assert [each.tobytes() for each in got] == [each.tobytes() for each in wanted]
