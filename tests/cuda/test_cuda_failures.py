"""Whatever ends a CUDA operation in the middle, every rank hears of it and none hangs."""

import gc
import os
import sys
import time
from functools import partial

import pytest
import simulator
from group_rig import (
    SETUPS,
    assert_usable,
    failure,
    launching,
    on,
    options_for,
    outcomes,
    ranks,
    read,
)
from simulator.jobs import SimulatedRanks
from waiting import PATIENCE, eventually, results

import aiocoll
from aiocoll.testing import Ranks


def assert_lost(future, rank):
    error = failure(future)
    assert isinstance(error, aiocoll.PeerLostError) and error.ranks == (rank,), repr(error)


def a_deadline_after_the_match_breaks_only_what_stands_still(setup, options):
    with ranks(2, heartbeat_timeout=5, **options) as groups:
        first, second = groups
        arrays = [[on(rank, [1]) for _ in range(3)] for rank in range(2)]
        assert_usable(groups)
        for group in groups:  # For deadlines alone: load must not lose a rank.
            group._dispatcher.heartbeat_timeout = 0.1

        # Behind its own caller's work, or behind another operation, it is only queued.
        with simulator.held(device=0), simulator.held(device=1):
            futures = launching(g.allreduce(arrays[g.rank][0]) for g in groups)
            futures += launching(g.allreduce(arrays[g.rank][1]) for g in groups)
            for future in futures:
                future._set_deadline(0)
            time.sleep(0.4)
        assert list(map(read, results(futures))) == [[2]] * 4

        with simulator.held(device=1):
            mine, theirs = launching(g.allreduce(arrays[g.rank][2]) for g in groups)
            mine._set_deadline(0)
            error = failure(mine)
            assert isinstance(error, aiocoll.CollectiveTimeout) and error.ranks == (1,)
        assert_lost(theirs, 0)
        shrunk = results([first.shrink(), second.shrink()])
        assert_usable(shrunk)
        results(group.close() for group in shrunk)


def an_abort_fails_the_peers_and_holds_the_arrays(setup, options):
    for leaver in (0, 2):
        with ranks(3, **options) as groups:
            arrays = [on(rank, [1] * 64) for rank in range(3)]
            address = arrays[leaver].data.ptr
            with simulator.held(device=leaver):
                futures = launching(g.allreduce(arrays[g.rank]) for g in groups)
                assert eventually(partial(simulator.has_launched, leaver))
                groups[leaver].abort()
                own = futures.pop(leaver)
                for future in futures:
                    assert_lost(future, leaver)
                del arrays
                gc.collect()
                assert simulator.is_live(address)
            assert isinstance(failure(own), aiocoll.GroupClosedError)


def a_break_reaches_ranks_that_have_work_only_on_the_gpu(setup, options):
    for idle, closes in (0, True), (2, True), (2, False):  # Rank 0 is the hub.
        with ranks(3, **options) as groups:
            breaker = groups.pop(idle)
            sender, receiver = groups
            groups.append(breaker)
            arrays = on(sender.rank, [1]), on(receiver.rank, [0])
            with simulator.held(device=sender.rank):
                sent = sender.send(arrays[0], receiver.rank)
                futures = launching([sent, receiver.recv(sender.rank, out=arrays[1])])
                breaker._dispatcher.give_up()
                if closes:
                    breaker.abort()
                assert_lost(futures[1], idle)
            assert_lost(futures[0], idle)


def leaving_as_the_match_is_made(setup, options):
    for attempt in range(8):
        with ranks(2, **options) as groups:
            stayer, leaver = groups[:: 1 if attempt % 2 else -1]
            mine, theirs = on(stayer.rank, [1]), on(leaver.rank, [1])
            with simulator.held(device=stayer.rank):
                if attempt % 4 < 2:
                    future, left = stayer.allreduce(mine), leaver.allreduce(theirs)
                else:
                    future, left = stayer.send(mine, leaver.rank), leaver.recv(None)
                time.sleep(attempt // 4 * 0.001)
                leaver.abort()
                assert failure(left)
            assert_lost(future, leaver.rank)


def a_rank_that_did_its_part_fails_nobody(setup, options):
    with ranks(3, **options) as (first, second, third):
        assert_usable([first, second, third])
        arrays = on(0, [5]), on(1, [6]), on(2, [0])
        results([first.send(arrays[0], 2), third.recv(0)])
        with simulator.held(device=1):
            futures = launching([second.send(arrays[1], 2), third.recv(1, out=arrays[2])])
            unmatched = first.recv(None)
            first.abort()
            results([first.close()])
            assert isinstance(failure(unmatched), aiocoll.GroupClosedError)
            time.sleep(0.05)
        assert read(results(futures)[1]) == [6]


def closing_lets_running_work_finish(setup, options):
    with ranks(2, **options) as groups:
        arrays = on(0, [1]), on(1, [2])
        simulator.delay(0.1, device=1)
        futures = [group.allreduce(arrays[group.rank]) for group in groups]
        results([groups[0].close()])
        assert list(map(read, results(futures))) == [[3], [3]]


def an_engine_error_is_never_success(setup, options):
    if SETUPS[setup]["cuda"] != "nccl":
        simulator.fail("cuMemcpyAsync", 1, after=2)
    with ranks(2, **options) as groups:
        arrays = on(0, [1]), on(1, [1])
        with simulator.held(device=1):
            futures = launching(group.allreduce(arrays[group.rank]) for group in groups)
            simulator.break_communicators()
        errors = list(map(failure, futures))
        assert any(isinstance(error, aiocoll.BackendError) for error in errors), errors
        assert isinstance(failure(groups[0].barrier()), aiocoll.PeerLostError)


SCENARIOS = (
    a_deadline_after_the_match_breaks_only_what_stands_still,
    a_break_reaches_ranks_that_have_work_only_on_the_gpu,
    an_abort_fails_the_peers_and_holds_the_arrays,
    leaving_as_the_match_is_made,
    a_rank_that_did_its_part_fails_nobody,
    closing_lets_running_work_finish,
    an_engine_error_is_never_success,
)


@pytest.mark.parametrize("name", [each.__name__ for each in SCENARIOS])
@pytest.mark.parametrize("setup", SETUPS)
def test_failure(setup, name):
    problem = outcomes(SCENARIOS, setup)[name]
    assert problem is None, problem


def outlive_a_peer(setup):
    rank = int(os.environ["AIOCOLL_RANK"])
    group = aiocoll.join(device=rank, **options_for(setup)).wait()
    array = on(rank, [1])
    if rank == 0:
        simulator.hold()
    (future,) = launching([group.allreduce(array)])
    Ranks.report("running")
    assert_lost(future, 0)
    with group.shrink() as shrunk:
        return read(shrunk.allreduce(on(rank, [rank])).wait(PATIENCE))


@pytest.mark.parametrize(
    ("setup", "notices"), [("shm-nccl", False), ("socket-nccl", True), ("shm-staged", False)]
)
def test_a_killed_rank_is_named(setup, notices):
    with SimulatedRanks(
        outlive_a_peer, 3, setup, devices=3, notices_deaths=notices, timeout=40
    ) as job:
        job.expect("running")
        job.kill(0)
        assert job.results([1, 2]) == [[3], [3]]


def send_to_a_rank_that_closes_unaware(closer):
    group = aiocoll.join().wait()
    if group.rank == closer:
        group.recv(None)._resume = lambda outcome: None  # As if the match came late.
        Ranks.report("posted")
        Ranks.report("ready")
        Ranks.hear("close")
        group.close(0).wait(PATIENCE)
        return [name for name in sys.modules if name.startswith("aiocoll._cuda")]
    Ranks.report("posted")
    Ranks.hear("send")
    (future,) = launching([group.send(on(0, [1]), closer)])
    Ranks.report("ready")
    Ranks.hear("close")
    assert_lost(future, closer)
    return None


@pytest.mark.parametrize("closer", range(2))
def test_a_rank_without_cuda_code_that_closes_fails_those_that_are_sending_to_it(closer):
    with SimulatedRanks(send_to_a_rank_that_closes_unaware, 2, closer, timeout=40) as job:
        job.expect("posted")
        job.tell("send")
        job.expect("ready")
        job.tell("close")
        assert job.results()[closer] == []


def fork_and_exit_mid_run(close):
    rank = int(os.environ["AIOCOLL_RANK"])
    group = aiocoll.join(device=rank, backend="nccl").wait()
    array = on(rank, [1])
    simulator.hold(device=rank)
    (future,) = launching([group.allreduce(array)])
    if (child := os.fork()) == 0:
        os._exit(not (group.closed and isinstance(failure(future), aiocoll.GroupClosedError)))
    assert os.waitpid(child, 0)[1] == 0
    assert not future.done()
    Ranks.report("forked")
    Ranks.hear("leave")
    if close:
        group.close(0).wait(PATIENCE)
        simulator.release(device=rank)
        assert failure(future)


@pytest.mark.parametrize("close", [True, False])
def test_fork_close_and_exit_do_not_wait_for_an_abort_that_hangs(close):
    with SimulatedRanks(fork_and_exit_mid_run, 2, close, abort_seconds=1000, timeout=40) as job:
        job.expect("forked")
        job.tell("leave")
        assert job.results() == [None, None]
