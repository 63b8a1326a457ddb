"""Peers that die, freeze or sit idle, and the ways that data takes to them."""

import queue
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from hosts import Hosts
from ucc_ranks import cut, open_backends

import aiocoll
from aiocoll.backend import Buffer, Call
from aiocoll.testing import Ranks

pytestmark = pytest.mark.usefixtures("forked_ranks")

TRANSPORTS = pytest.mark.parametrize("env", [{}, {"UCX_TLS": "tcp,self"}], ids=["memory", "tcp"])


def threads_left():
    deadline = time.monotonic() + 15
    while True:
        left = [each.name for each in threading.enumerate() if each.name.startswith("aiocoll-ucc")]
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.02)


def reduce_until_lost():
    with aiocoll.join(backend="ucc", heartbeat_timeout=2) as group:
        t = np.zeros(2**21)
        group.allreduce(t).wait()
        Ranks.report("ready")
        with pytest.raises(aiocoll.PeerLostError) as caught:
            while True:
                group.allreduce(t).wait()
    return list(caught.value.ranks), threads_left()


@TRANSPORTS
@pytest.mark.parametrize("harm", ["kill", "stop"])
def test_a_peer_that_is_lost_mid_run_is_named_and_holds_nothing_up(env, harm):
    with Ranks(reduce_until_lost, 3, env=env) as job:
        job.expect("ready")
        getattr(job, harm)(2)
        assert job.results([0, 1]) == [([2], [])] * 2


def close_in_turn():
    group = aiocoll.join(backend="ucc").wait()
    group.allreduce(np.zeros(2**16)).wait()
    Ranks.report("ready")
    Ranks.hear(f"close {group.rank}")
    group.close().wait()
    return threads_left()


@TRANSPORTS
def test_closing_needs_no_answer_from_an_idle_or_a_frozen_peer(env):
    with Ranks(close_in_turn, 3, env=env) as job:
        job.expect("ready")
        job.stop(2)
        for rank in 1, 0:
            job.tell(f"close {rank}")
            assert job.results([rank]) == [[]]
            assert job.stdout(rank) + job.stderr(rank) == ""


def leave_a_call_running():
    group = aiocoll.join(backend="ucc").wait()
    group.barrier().wait()
    if group.rank == 0:
        Ranks.hear("frozen")
    running = group.allreduce(np.zeros(2**20))
    Ranks.report("called")
    time.sleep(60 if group.rank else 0.1)  # Time for rank 0's call to reach UCC.
    return running.done()


def test_the_interpreter_exits_with_a_call_running():
    with Ranks(leave_a_call_running, 2) as job:
        job.expect("called", [1])
        job.stop(1)
        job.tell("frozen")
        assert job.results([0]) == [False]


def bytes_sent():
    rows = (row.split() for row in Path("/proc/self/net/dev").read_text().splitlines()[2:])
    return {row[0].rstrip(":"): int(row[9]) for row in rows}


def traffic_of_an_allreduce():
    with aiocoll.join(backend="ucc") as group:
        before = bytes_sent()
        assert (group.allreduce(np.ones(2**20)).wait() == 2).all()
        group.barrier().wait()
        return [name for name, count in bytes_sent().items() if count - before[name] > 2**22]


@pytest.mark.parametrize(
    ("placement", "ipv6", "interfaces"),
    [([0, 0], False, []), ([0, 1], False, ["eth0"]), ([0, 1], True, ["eth0"])],
)
def test_memory_is_shared_within_a_host_only(placement, ipv6, interfaces):
    with Hosts(2) as hosts:
        env = hosts.meeting(ipv6)
        with hosts.ranks(traffic_of_an_allreduce, placement, env=env) as job:
            assert job.results() == [interfaces] * 2


@pytest.mark.parametrize("kinds", [("send", "recv"), ("broadcast", "broadcast")], ids="-".join)
def test_a_transfer_that_is_cut_short_never_succeeds(kinds, monkeypatch):
    """Without the core, which usually hears of the loss first and would hide the outcome."""
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    sender, receiver = open_backends(2)
    source, target = np.ones(2**27, "u1"), np.zeros(2**27, "u1")
    outcomes = queue.SimpleQueue()
    taking = Call(kinds[1], outputs=[Buffer(target, "uint8")], peer=0)
    taking.finish = lambda outcome=None: outcomes.put(outcome)
    receiver.start(taking)
    sender.start(Call(kinds[0], [Buffer(source, "uint8")], peer=int(kinds[0] == "send")))
    while not target[0]:
        time.sleep(0.0001)
    cut(sender)
    time.sleep(0.5)
    sender.close()
    receiver.close()
    assert isinstance(outcomes.get(timeout=30), Exception) or target.all()
