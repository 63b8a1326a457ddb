"""Taking in newcomers while the rendezvous restarts or is frozen."""

import os
import signal

import psutil
import pytest
from hosts import Hosts
from ports import free_port
from waiting import eventually, failure

import aiocoll
from aiocoll.testing import Ranks

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("forked_ranks")]


def host_rendezvous(**options):
    return aiocoll.join("host", rank="auto", world_size=1, **options)


def replace_across_a_cut():
    """Ranks 0 and 1 are the halves. The third process has the rendezvous and the spares."""
    rank = int(os.environ["AIOCOLL_RANK"])
    if rank == 2:
        for turn in range(2):
            with host_rendezvous():
                Ranks.report(f"rendezvous {turn}")
                aiocoll.join_running().wait()
                Ranks.hear(f"end {turn}")
        return None
    Ranks.hear("join")
    group = aiocoll.join(rank=rank, world_size=2, heartbeat_timeout=1).wait()
    Ranks.report("ready")
    group.wait_lost().wait()
    if rank == 1:
        Ranks.hear("restarted")
        with pytest.raises(aiocoll.RendezvousError, match=r"restarted.*min_size"):
            group.replace().wait()
    with group.replace(min_size=1 if rank == 1 else None) as replaced:
        return replaced.parent_ranks


def test_a_rendezvous_that_has_restarted_does_not_let_the_second_half_go_on():
    with Hosts(3) as hosts:
        env = hosts.meeting(AIOCOLL_BACKEND="zmq")
        with hosts.ranks(replace_across_a_cut, [1, 2, 0], env=env) as job:
            job.expect("rendezvous 0", [2])
            job.tell("join")
            job.expect("ready", [0, 1])
            hosts.separate(1, 2)
            assert job.results([0]) == [[0, None]]
            job.tell("end 0")
            job.expect("rendezvous 1", [2])
            job.tell("restarted")
            assert job.results([1]) == [[None, 1]]


def freeze_when_a_newcomer_waits(address):
    group = host_rendezvous(address=address).wait()
    Ranks.report("ready")
    group.wait_joiners().wait()
    os.kill(os.getpid(), signal.SIGSTOP)


def test_a_frozen_rendezvous_is_named_to_all_who_wait_for_it():
    options = {"address": f"127.0.0.1:{free_port()}", "join_timeout": 1}
    with (
        Ranks(freeze_when_a_newcomer_waits, 1, options["address"]) as job,
        aiocoll.join(rank=0, world_size=1, **options) as alone,
    ):
        job.expect("ready")
        early = aiocoll.join_running("host", **options)
        assert eventually(lambda: psutil.Process(job.processes[0].pid).status() == "stopped")
        for call in early, aiocoll.join_running(**options), alone.grow():
            error = failure(call)
            assert type(error) is aiocoll.RendezvousError and "may be frozen" in str(error)
