"""Every rank of an operation gets the same error, so the same handler keeps them in step."""

import pickle
import time

import numpy as np
import pytest
from internals.limits import set_limits
from waiting import PATIENCE, failure, in_threads, results

from aiocoll import CollectiveTimeout, WithdrawnError
from aiocoll.testing import local_groups

CALLS = {
    "allreduce": lambda group, **options: group.allreduce(np.ones(2), **options),
    "allgatherv": lambda group, **options: group.allgatherv(np.ones(2), **options),
    "broadcast_object": lambda group, **options: group.broadcast_object("x", **options),
}


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_early_and_late_ranks_get_the_error_of_the_one_that_timed_out(triple, call, key):
    early = call(triple[1], key=key)
    errors = [failure(call(triple[0], key=key, timeout=0.2)), failure(early)]
    errors.append(failure(call(triple[2], key=key)))
    errors.append(pickle.loads(pickle.dumps(errors[0])))
    assert len({(type(error), str(error), error.ranks) for error in errors}) == 1
    assert isinstance(errors[0], CollectiveTimeout) and isinstance(errors[0], WithdrawnError)
    assert 2 in errors[0].ranks
    assert [group.stats().failures for group in triple] == [{"CollectiveTimeout": 1}] * 3


@pytest.mark.parametrize("retried", [CollectiveTimeout, WithdrawnError])
@pytest.mark.parametrize("kind", ["allreduce", "message"])
def test_ranks_that_retry_on_one_error_stay_in_step(pair, retried, kind):
    def attempt(group, step):
        if kind == "allreduce":
            return group.allreduce(np.array([step / 2]), timeout=0.05).wait(PATIENCE)[0]
        if group.rank:
            return group.recv(0).wait(PATIENCE)[0]
        return group.send(np.array([step]), 1, timeout=0.05).wait(PATIENCE) or step

    def rank(group):
        time.sleep(0.2 * group.rank)
        seen = []
        while len(seen) < 5:
            try:
                seen.append(attempt(group, len(seen)))
            except retried:
                continue
        return seen

    assert in_threads(rank, pair) == [[0, 1, 2, 3, 4]] * 2


def test_a_receive_that_times_out_is_no_withdrawal_since_its_message_is_still_to_come(pair):
    error = failure(pair[1].recv(0, timeout=0.01))
    assert isinstance(error, CollectiveTimeout) and not isinstance(error, WithdrawnError)
    assert results([pair[0].send_object(7, 1), pair[1].recv_object(0)]) == [None, 7]


@pytest.mark.parametrize("how", ["timeout", "withdraw"])
def test_a_very_late_call_never_meets_a_new_use_of_its_key(make_groups, monkeypatch, how):
    set_limits(monkeypatch, key_memory_seconds=0.05)
    first, late = make_groups(2)
    old = first.allreduce(np.array([1]), key="k", timeout=0.01 if how == "timeout" else None)
    if how == "withdraw":
        first.withdraw("k")
    assert isinstance(failure(old), WithdrawnError)
    for _ in range(2):
        time.sleep(0.1)
        results([first.barrier(), late.barrier()])
    futures = [late.allreduce(np.array([1]), key="k"), first.allreduce(np.array([10]), key="k")]
    for error in map(failure, futures):
        assert isinstance(error, WithdrawnError) and "cannot be used again" in str(error)
    assert results(group.barrier(key="another") for group in (first, late)) == [None, None]


def test_a_key_stays_retired_however_many_follow_it(monkeypatch):
    def retire(keys):
        for key in keys:
            first.withdraw(key)
        for _ in range(2):
            time.sleep(0.03)
            results([first.barrier(), late.barrier()])

    set_limits(monkeypatch, key_memory_seconds=0.01)
    with local_groups(2, backend="shm") as (first, late):
        assert isinstance(failure(first.allreduce(1, key="k", timeout=0)), CollectiveTimeout)
        late.withdraw("by 1")
        retire([])
        retire(range(300_000))
        for key in "k", "by 1", *range(0, 300_000, 997):
            for group in late, first:
                error = failure(group.allreduce(np.ones(1), key=key, timeout=1))
                assert "cannot be used again" in str(error) and error.ranks == (key == "by 1",)
        for key in range(300_000, 300_300):
            results([first.barrier(key=key), late.barrier(key=key)])
