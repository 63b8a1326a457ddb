"""A team that ends in mid-transfer leaves nothing behind, and lets go of its arrays.

``UCC_BREAKS=100`` makes a long run.
"""

import ctypes
import gc
import itertools
import os
import queue
import random
import threading
import time
import weakref

import pytest
from ucc_ranks import KINDS, call_for, cut, open_backends, team_of

from aiocoll.testing import Ranks

BREAKS = int(os.environ.get("UCC_BREAKS", len(KINDS)))


class MallocInfo(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_int * 10)]


def resources():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = MallocInfo
    fields = mallinfo().fields
    with open("/proc/self/maps") as maps:
        segments = maps.read().count("/SYSV")
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "segments": segments,
        "KiB": (fields[4] + fields[7]) // 1024,
    }


def break_once(kind, harm, polls):
    """Rank 1 stands still after some polls. Return weak references to the calls' arrays."""
    backends, met = open_backends(3), threading.Semaphore(0)
    for rank, backend in enumerate(backends):
        call, _ = call_for("alltoall", rank, 3, 1)
        call.finish = met.release
        backend.start(call)
    assert all(met.acquire(timeout=60) for _ in backends)
    team, frozen, thawed = team_of(backends[1]), threading.Event(), threading.Event()
    poll, count = team.poll, itertools.count()

    def poll_or_freeze():
        if next(count) >= polls:
            frozen.set()
            thawed.wait(120)
        poll()

    def finish(array, error=None):
        array.fill(7)  # Its owner may use it again at once.
        outcomes.put(error)

    team.poll = poll_or_freeze
    outcomes, arrays = queue.SimpleQueue(), []
    for rank, backend in enumerate(backends[:2] if kind == "send" else backends):
        for _ in range(3):
            call, _ = call_for(kind, rank, 3, 3 * 2**17)
            arrays.append([*call.inputs, *call.outputs][-1].array)
            call.finish = lambda error=None, array=arrays[-1]: finish(array, error)
            backend.start(call)
    while not frozen.wait(0.01) and outcomes.qsize() < len(arrays):
        pass
    if harm == "cut":
        cut(backends[1])
    if harm != "frozen":
        thawed.set()
    for rank in (1, 0, 2) if harm == "gone" else (0, 2):
        backends[rank].close()
    thawed.set()
    time.sleep(0.01)  # Time for rank 1 to send what it can.
    backends[1].close()
    failed = sum(outcomes.get_nowait() is not None for _ in arrays)
    assert all((each == 7).all() for each in arrays)
    return [weakref.ref(each) for each in arrays], failed


def growth_over_breaks(breaks):
    choose = random.Random(0)
    cases = zip(itertools.cycle(["frozen", "cut", "gone"]), itertools.cycle(KINDS))
    break_once("reduce", "cut", 3)
    before, arrays, failed = resources(), [], 0
    for harm, kind in itertools.islice(cases, breaks):
        references, failures = break_once(kind, harm, choose.randrange(6))
        arrays += references
        failed += bool(failures)
    grown = {name: value - before[name] for name, value in resources().items()}
    return grown, sum(each() is not None for each in arrays), failed


@pytest.mark.parametrize("env", [{}, {"UCX_TLS": "tcp,self"}], ids=["memory", "tcp"])
def test_breaks_leave_nothing_and_no_array_is_written_after_its_call_has_failed(env):
    # Freed memory is overwritten, so that a use of it crashes. UCC's pool of scratch memory, which
    # grows up to a limit, would hide a leak.
    env = {**env, "MALLOC_PERTURB_": "165", "UCC_MC_CPU_MPOOL_MAX_ELEMS": "0"}
    with Ranks(growth_over_breaks, 1, BREAKS, env=env, timeout=30 * BREAKS) as job:
        ((grown, arrays, failed),) = job.results()
        assert "WARN" not in job.stdout(0) + job.stderr(0)
    assert grown.pop("KiB") < 1024
    assert max(grown.values()) <= 0, grown
    assert arrays == 0
    assert failed > 0


def meet_peers_that_have_gone():
    backends, outcomes = open_backends(3), queue.SimpleQueue()
    for rank, backend in enumerate(backends):
        call, _ = call_for("alltoall", rank, 3, 1)
        call.finish = lambda error=None: outcomes.put(error)
        backend.start(call)
        time.sleep(0.05)  # Time to send, and to read what the others have left.
        backend.close()
    return [type(outcomes.get_nowait()) for _ in backends]


def test_a_first_message_from_a_peer_that_has_gone_does_not_crash():
    assert Ranks.run(meet_peers_that_have_gone, 1, timeout=120) == [[RuntimeError] * 3]


def close_in_mid_read():
    backends, outcomes = open_backends(2), queue.SimpleQueue()
    calls = [call_for("send", rank, 2, 2**22)[0] for rank in range(2)]
    target, team = calls[1].outputs[0].array, team_of(backends[1])
    team.poll = lambda poll=team.poll: target[0] or poll()
    calls[0].finish, calls[1].finish = lambda error=None: None, outcomes.put
    for backend, call in zip(backends, calls, strict=True):
        backend.start(call)
    while not target[0]:
        time.sleep(0.001)
    backends[1].close()
    backends[0].close()
    return type(outcomes.get_nowait())


def test_closing_in_the_middle_of_reading_a_peers_array_does_not_crash():
    env = {"UCC_TL_UCP_NPOLLS": "1"}  # Or one poll would read all of it.
    assert Ranks.run(close_in_mid_read, 1, env=env, timeout=120) == [RuntimeError]
