"""After an abort no rank succeeds over garbage, and a failed call's arrays are the user's again."""

import os
import signal
import time
from unittest import mock

import pytest
import simulator
from group_rig import assert_usable, failure, on, outcomes, ranks, read
from simulator.jobs import SimulatedRanks
from waiting import PATIENCE, eventually

import aiocoll
from aiocoll.testing import Ranks


def launched(count, start):
    before = len(simulator.kernels())
    started = start()
    assert eventually(lambda: len(simulator.kernels()) >= before + count), simulator.report()
    return started


def start_sums(groups, arrays):
    return launched(2, lambda: [g.allreduce(arrays[g.rank]) for g in groups])


def a_failed_call_writes_no_more(setup, options):
    import cupy

    endings = (
        lambda groups: groups[0].abort(),
        lambda groups: groups[1].abort(),
        lambda groups: groups[0].close(0),
        lambda groups: simulator.break_communicators(),
    )
    for end in endings:
        for earlier in (0, 2):  # A shape that has been launched before takes a shorter path.
            with ranks(2, **options) as groups:
                for _ in range(earlier):
                    assert_usable(groups)
                arrays = on(0, [1]), on(1, [1])
                with simulator.held(device=1):
                    futures = start_sums(groups, arrays)
                    end(groups)
                    assert failure(futures[0])
                    # The simulator reports a race, unless the kernel is known to have ended.
                    with cupy.cuda.Device(0), cupy.cuda.Stream(non_blocking=True):
                        arrays[0].fill(7)
                        assert read(arrays[0]) == [7]
                    assert not futures[1].done(), "its kernel has yet to run"
                assert failure(futures[1])
                with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True):
                    arrays[1].fill(8)
                    assert read(arrays[1]) == [8]


def native_code_leaves_an_aborted_engine_alone(setup, options):
    """The abort ends the kernel of a direct launch, perhaps before the log has ended."""
    from aiocoll._cuda.direct import Direct

    def close_late(self, close=Direct.close):
        time.sleep(0.05)
        close(self)

    with ranks(2, **options) as groups, mock.patch.object(Direct, "close", close_late):
        for _ in range(2):
            assert_usable(groups)
        with simulator.held(device=1):
            futures = start_sums(groups, (on(0, [1]), on(1, [1])))
            scheduler = groups[0]._dispatcher.scheduler
            scheduler.close()
            scheduler.released.result(PATIENCE)
            groups[0].abort()
        assert all(map(failure, futures))


SCENARIOS = (a_failed_call_writes_no_more, native_code_leaves_an_aborted_engine_alone)


@pytest.mark.parametrize("name", [each.__name__ for each in SCENARIOS])
def test_aborts(name):
    problem = outcomes(SCENARIOS, "shm-nccl")[name]
    assert problem is None, problem


def freeze_while_the_peer_aborts():
    rank = int(os.environ["AIOCOLL_RANK"])
    for turn, (frozen, earlier) in enumerate(TURNS):
        address = f"{os.environ['AIOCOLL_ADDRESS']}-{turn}"
        group = aiocoll.join(f"{turn}", address=address, device=rank, backend={"cuda": "nccl"})
        group = group.wait()
        for _ in range(earlier):
            group.allreduce(on(rank, [1])).wait(PATIENCE)
        if rank == frozen:
            simulator.hold(device=rank)
        future = launched(1, lambda: group.allreduce(on(rank, [1])))  # noqa: B023
        Ranks.report(f"launched {turn}")
        if rank == frozen:
            Ranks.hear(f"freeze {turn}")
            os.kill(os.getpid(), signal.SIGSTOP)
            simulator.release(device=rank)
        else:
            Ranks.hear(f"abort {turn}")
            group.abort()
        assert failure(future), f"it succeeded, with {read(future.result())}"
        Ranks.report(f"failed {turn}")
        group.close().wait(PATIENCE)


TURNS = [(frozen, earlier) for frozen in range(2) for earlier in (0, 2)]


def test_a_rank_that_is_frozen_while_its_peer_aborts_never_succeeds():
    with SimulatedRanks(freeze_while_the_peer_aborts, 2, timeout=110) as job:
        for turn, (frozen, _) in enumerate(TURNS):
            job.expect(f"launched {turn}")
            job.tell(f"freeze {turn}")
            os.waitid(os.P_PID, job.processes[frozen].pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            job.tell(f"abort {turn}")
            job.expect(f"failed {turn}", [1 - frozen])
            job.resume(frozen)
            job.expect(f"failed {turn}")
        job.results()
