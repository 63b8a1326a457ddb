"""No call succeeds after an endpoint error. The core is left out, since it would hide outcomes."""

import queue
import threading
import time

import pytest
from components import require
from ucc_ranks import KINDS, call_for, cut, open_over

from aiocoll.backend import Call
from aiocoll.testing import Ranks

PENDING = "pending"


def run(backends, kind, count):
    """For each rank: its error, `PENDING`, or whether the data of its success is right."""
    reports, calls = queue.SimpleQueue(), []
    for rank, backend in enumerate(backends):
        call, value = call_for(kind, rank, len(backends), count)
        call.finish = lambda error=None, rank=rank: reports.put((rank, error))
        calls.append((call, value))
        backend.start(call)
    outcomes, seconds = [PENDING] * len(backends), 20
    try:
        while PENDING in outcomes:
            rank, error = reports.get(timeout=seconds)
            call, value = calls[rank]
            last = [*call.inputs, *call.outputs][-1:]
            outcomes[rank] = str(error or all((each.array == value).all() for each in last))
            seconds = 0.03 if error else seconds
    except queue.Empty:
        pass
    for backend in backends:
        backend.close()
    return outcomes


def is_error(outcome):
    return outcome.startswith("UCC failed")


def with_no_route():
    cases = [(kind, count) for kind in KINDS for count in (1, 20_000)]
    return {f"{k} {n}": run(open_over(["tcp", "sysv"]), k, n) for k, n in cases}


def with_a_third_rank():
    """Ranks 0 and 2 cannot connect, and rank 1, which has no error, hears from both."""
    return [run(open_over(["tcp", "tcp,sysv", "sysv"]), "allreduce", n) for n in (1, 6)]


def after_a_cut():
    found = {}
    for kind in KINDS:
        backends = open_over(["tcp"] * 2)
        done = threading.Semaphore(0)
        for backend in backends:
            backend.start(Call("barrier", finish=lambda error=None, done=done: done.release()))
        assert done.acquire(timeout=20) and done.acquire(timeout=20)
        time.sleep(0.02)
        cut(backends[1])
        found[kind] = run(backends, kind, 1)
    return found


def everything():
    return with_no_route(), with_a_third_rank(), after_a_cut()


@pytest.fixture(scope="module")
def outcomes():
    require("ucc")
    # A user's wish for silence must not hide the errors.
    return Ranks.run(everything, 1, env={"UCC_LOG_LEVEL": "fatal"}, timeout=120)[0]


def test_no_call_succeeds_if_ranks_cannot_connect(outcomes):
    for case, ranks in outcomes[0].items():
        assert any(map(is_error, ranks)), (case, ranks)
        assert all(is_error(each) or each == PENDING for each in ranks), (case, ranks)


def test_a_rank_with_no_error_does_not_take_wrong_data_from_one_with(outcomes):
    for ranks in outcomes[1]:
        assert all(is_error(each) or each == PENDING for each in ranks), ranks


def test_no_call_succeeds_once_a_connection_has_broken(outcomes):
    for case, ranks in outcomes[2].items():
        assert any(map(is_error, ranks)), (case, ranks)
        assert all(is_error(each) or each == PENDING for each in ranks), (case, ranks)
