"""Ranks that die, freeze, fork or exit."""

import asyncio
import ctypes
import os
import signal
import time

import numpy as np
import pytest
from core_helpers import strided
from ports import free_port
from waiting import PATIENCE, failure

import aiocoll
from aiocoll.testing import Ranks


def lose_a_rank(backend, victim, state, heartbeat_timeout):
    group = aiocoll.join(backend=backend, heartbeat_timeout=heartbeat_timeout).wait()
    array = np.zeros(4_000_000 if state == "copying" else 1)
    group.allreduce(array).wait()
    try:
        if state == "copying":
            Ranks.report("ready")
            while True:
                group.allreduce(array).wait()
        elif state == "matching" and group.rank != victim:
            future = group.allreduce(array)
            Ranks.report("ready")
            future.wait()
        else:
            Ranks.report("ready")
            Ranks.hear("woken" if group.rank == victim else "struck")
            group.allreduce(array).wait()
    except aiocoll.PeerLostError as error:
        later = failure(group.barrier())
        Ranks.report("lost", (error.ranks, type(later), later.ranks))
    # A survivor that left early could be blamed as well.
    Ranks.hear("end")
    group.close().wait()


@pytest.mark.parametrize("state", ["idle", "matching", "copying"])
@pytest.mark.parametrize(("how", "victim"), [("kill", 0), ("kill", 2), ("stop", 0), ("stop", 2)])
@pytest.mark.usefixtures("forked_ranks")
def test_survivors_name_a_lost_rank(backend, how, victim, state):
    survivors = [rank for rank in range(3) if rank != victim]
    named = ((victim,), aiocoll.PeerLostError, (victim,))
    with Ranks(lose_a_rank, 3, backend, victim, state, 1 if how == "stop" else 600) as job:
        job.expect("ready")
        getattr(job, how)(victim)
        if state == "idle":
            os.waitid(os.P_PID, job.processes[victim].pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        job.tell("struck")
        assert job.expect("lost", survivors) == [named] * 2
        if how == "stop":
            job.resume(victim)
            job.tell("woken")
            assert job.expect("lost", [victim])[0][1] is aiocoll.PeerLostError
        job.tell("end")
        assert job.results(survivors) == [None] * 2


@pytest.mark.world_size(2, join=False)
@pytest.mark.usefixtures("forked_ranks")
async def test_a_worker_waits_far_longer_than_the_heartbeat_for_a_busy_rank(backend):
    async with aiocoll.join(backend=backend, heartbeat_timeout=0.8) as group:
        await group.barrier()
        if group.rank == 0:
            ctypes.PyDLL(None).sleep(3)  # Holds the GIL throughout.
            await group.send_object("work", 1)
        else:
            before = time.process_time()
            assert await group.recv_object(0) == "work"
            assert time.process_time() - before < 0.15


def fork_with_work_pending(backend, port):
    group = aiocoll.join(backend=backend).wait()
    if group.rank == 1:
        Ranks.hear("forked")
    pending = [group.allreduce(np.ones(1)), group.allreduce(strided(1, 5_000_000))]
    pending.append(group.recv_object(1 - group.rank))
    if group.rank == 0:
        joining = aiocoll.join("unformed", address=f"127.0.0.1:{port}")
        if (child := os.fork()) == 0:
            errors = [type(failure(each)) for each in (*pending, joining)]
            assert errors == [aiocoll.GroupClosedError] * 4, errors
            assert group.closed and not aiocoll.is_initialized()
            with pytest.raises(aiocoll.GroupClosedError):
                group.allreduce(np.ones(1))
            group.close().wait(PATIENCE)
            with aiocoll.join(world_size=1, backend=backend) as own:
                assert own.allreduce(strided(3), timeout=PATIENCE).wait()[0] == 3
            raise SystemExit  # With exit handlers and all.
        Ranks.report("child", os.waitpid(child, 0)[1])
    group.send_object("still here", 1 - group.rank)
    outcome = pending[0].wait()[0], pending[1].wait()[-1], pending[2].wait()
    group.close().wait()
    return outcome


def test_a_forked_child_finds_groups_closed_and_harms_nothing(backend):
    quiet = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    with Ranks(fork_with_work_pending, 2, backend, free_port(), env=quiet) as job:
        assert job.expect("child", [0]) == [0], job.stderr(0)
        job.tell("forked")
        assert job.results() == [(2, 2, "still here")] * 2
        assert job.stderr(0) == ""


def leave_a_child(backend):
    group = aiocoll.join(backend=backend, heartbeat_timeout=600).wait()
    if group.rank == 1:
        return failure(group.barrier())
    if os.fork() == 0:
        Ranks.report("forked")
    Ranks.hear("never")


@pytest.mark.usefixtures("forked_ranks")
def test_a_forked_child_does_not_keep_its_parent_looking_alive(backend):
    with Ranks(leave_a_child, 2, backend) as job:
        job.expect("forked", [0])
        job.kill(0)
        (error,) = job.results([1])
    assert isinstance(error, aiocoll.PeerLostError) and error.ranks == (0,)


def exit_with_work_pending(backend, port):
    group = aiocoll.join(backend=backend).wait()
    if group.rank == 1:
        return failure(group.recv(0, tag="never sent"))

    async def wait_for(future):
        await future

    aiocoll.join("unformed", address=f"127.0.0.1:{port}")
    group.allreduce(np.ones(1)), group.recv(None), group.send(np.ones(1_000_000), 1)
    group.barrier(timeout=600), group.split(0)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(wait_for(group.barrier()), 0.05))
    group.allreduce(strided(1, 5_000_000))


def test_exit_is_quiet_with_operations_pending(backend):
    with Ranks(exit_with_work_pending, 2, backend, free_port()) as job:
        _, error = job.results()
        assert [job.stderr(0), job.stderr(1)] == ["", ""]
    assert isinstance(error, aiocoll.PeerLostError) and "closed the group or exited" in str(error)


def test_no_rank_closes_and_the_script_just_ends(backend):
    script = """
        import sys, aiocoll, numpy as np
        group = aiocoll.join(backend=sys.argv[1]).wait()
        print(group.allreduce(np.ones(2_000_000)).wait().min())
    """
    with Ranks(script, 3, backend) as job:
        assert job.results() == ["3.0\n"] * 3
        assert [job.stderr(rank) for rank in range(3)] == [""] * 3


def test_exit_is_quiet_with_several_ranks_in_one_process(backend, tmp_path):
    script = """
        import sys, aiocoll.testing
        groups = aiocoll.testing.local_groups(4, backend=sys.argv[1]).wait()
        pending = [group.recv(0) for group in groups]
        aiocoll.testing.local_groups(2, "unformed", backend=sys.argv[1])
    """
    with Ranks(script, 1, backend, env={"TMPDIR": str(tmp_path)}) as job:
        assert job.results() == [""] and job.stderr(0) == ""
    assert list(tmp_path.iterdir()) == []


def interrupted_wait(backend):
    with aiocoll.join(backend=backend) as group:
        if group.rank == 1:
            Ranks.hear("interrupted")
        future = group.allreduce(np.ones(1))
        try:
            Ranks.report("waiting")
            future.wait()
        except KeyboardInterrupt:
            Ranks.report("interrupted")
        return future.wait()[0]


@pytest.mark.usefixtures("forked_ranks")
def test_ctrl_c_ends_only_the_wait(backend):
    with Ranks(interrupted_wait, 2, backend) as job:
        job.expect("waiting", [0])
        job.signal(0, signal.SIGINT)
        job.expect("interrupted", [0])
        job.tell("interrupted")
        assert job.results() == [2, 2]
