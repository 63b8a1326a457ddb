"""No rank stays in an engine's opening, waiting for one that will not come."""

import threading
import time

import pytest
import simulator
from group_rig import assert_usable, failure, on, ranks
from third_party import keep_only
from waiting import PATIENCE, eventually, results

import aiocoll
from aiocoll._backends import opening


def refuse_one_communicator():
    keep_only("shm", "nccl")
    simulator.fail("ncclCommInitRankConfig", 2)


def at_the_join():
    refuse_one_communicator()
    with (
        pytest.raises(aiocoll.BackendError, match=r"failed to open on rank \d: .*system error"),
        ranks(3, backend="nccl"),
    ):
        pass


def at_the_first_collective():
    refuse_one_communicator()
    with ranks([None] * 3, backend="nccl") as groups:
        for future in [group.allreduce(on(group.rank, [1])) for group in groups]:
            assert isinstance(failure(future), aiocoll.BackendError)
        assert_usable(groups)


def with_a_fallback():
    for devices in (3, [None] * 3):
        refuse_one_communicator()
        with ranks(devices) as groups:
            assert_usable(groups)
            assert {group.backends["cuda"] for group in groups} == {"shm"}
            assert eventually(lambda: not simulator.machine.communicators)


def in_an_engine_that_cannot_be_interrupted():
    keep_only("shm")
    from socket_backend import SocketBackend

    release, closed = threading.Event(), threading.Event()

    class Deaf(SocketBackend):
        devices = ("cuda",)

        def __init__(self, context):
            if context.rank:
                raise RuntimeError("no route")
            release.wait(2 * PATIENCE)

        def close(self):
            closed.set()

    globals()["Deaf"] = Deaf
    keep_only("shm", deaf=f"{__name__}:Deaf")
    with ranks(2, backend={"cuda": "deaf"}) as groups:
        assert {group.backends["cuda"] for group in groups} == {"shm"}
        assert_usable(groups)
    release.set()
    assert closed.wait(PATIENCE)


def one_fails():
    opening._FIRST_PATIENCE_SECONDS = 0.02
    at_the_join()
    at_the_first_collective()
    with_a_fallback()
    in_an_engine_that_cannot_be_interrupted()


def test_a_failure_on_one_rank_ends_the_opening_on_all(simulate):
    simulate(one_fails, devices=3, timeout=60)


def slow_ranks():
    opening._FIRST_PATIENCE_SECONDS = opening._LONGEST_PATIENCE_SECONDS = 0.005
    keep_only("shm")
    from socket_backend import SocketBackend

    class Slow(SocketBackend):
        def __init__(self, context):
            for slow in range(3):
                parts = [bytes([slow]), opening._BUSY, opening._WAITING]
                time.sleep(0.03 * ((context.rank + slow) % 3))
                assert context.exchange(parts[context.rank]) == parts
            super().__init__(context)

    globals()["Slow"] = Slow
    keep_only("shm", slow=f"{__name__}:Slow")
    with ranks(3, backend={"cpu": "slow"}) as groups:
        assert groups[0].backends["cpu"] == "slow"


def test_slow_ranks_exchange_the_same_data(simulate):
    simulate(slow_ranks, devices=3)


def one_leaves():
    from aiocoll_nccl import NcclBackend

    keep_only("shm", "nccl")
    opening._FIRST_PATIENCE_SECONDS = 0.02
    connect = NcclBackend._connect

    def stay_out(self):
        context = self.context
        if context.rank != leaver:
            return connect(self)
        context.exchange(b"" if context.rank else self._nccl.new_unique_id())
        context.interrupted.wait(PATIENCE)
        raise InterruptedError

    NcclBackend._connect = stay_out
    for leaver in (0, 1):
        with ranks([None] * 2) as groups:
            futures = [group.allreduce(on(group.rank, [1])) for group in groups]
            assert eventually(lambda: simulator.machine.communicators)
            results([groups[leaver].close(0.1)])
            assert isinstance(failure(futures[leaver]), aiocoll.GroupClosedError)
            error = failure(futures[1 - leaver])
            assert isinstance(error, aiocoll.PeerLostError) and error.ranks == (leaver,)
            assert eventually(lambda: not simulator.machine.communicators)


def test_a_rank_that_leaves_ends_the_opening_on_the_others(simulate):
    simulate(one_leaves)


def no_data_crosses():
    from aiocoll_nccl import NcclBackend

    keep_only("shm", "nccl")
    opening._FIRST_PATIENCE_SECONDS = 0.02
    launch = NcclBackend.launch
    NcclBackend.launch = lambda self, calls: self.context.rank == 1 or launch(self, calls)
    reason = "on rank 1: over the interface that NCCL chose.* reported success, with wrong data"
    with pytest.raises(aiocoll.BackendError, match=reason), ranks(3, backend="nccl"):
        pass
    for devices in (3, [None] * 3):
        with ranks(devices) as groups:
            assert_usable(groups)
            assert {group.backends["cuda"] for group in groups} == {"shm"}
            assert eventually(lambda: not simulator.machine.communicators)


def test_an_engine_whose_data_does_not_cross_is_given_up(simulate):
    simulate(no_data_crosses, devices=3)


def slow_to_abort():
    from aiocoll_nccl import NcclBackend

    keep_only("shm", "nccl")
    opening._FIRST_PATIENCE_SECONDS = 0.02
    launch, close = NcclBackend.launch, NcclBackend.close
    NcclBackend.launch = lambda self, calls: self.context.rank == 1 or launch(self, calls)
    NcclBackend.close = lambda self, abort: time.sleep(0.5) or close(self, abort=abort)
    with ranks(3) as groups:
        assert not simulator.machine.communicators
        assert_usable(groups)


def test_an_engine_that_is_given_up_leaves_the_stream_before_the_next_uses_it(simulate):
    simulate(slow_to_abort, devices=3)


def one_thread():
    from aiocoll_nccl import NcclBackend

    keep_only("shm", "nccl")
    threads, launch = {}, NcclBackend.launch

    def note(self, calls):
        threads.setdefault(self, []).append(threading.current_thread())
        launch(self, calls)

    NcclBackend.launch = note
    for devices in (2, [None] * 2):
        with ranks(devices) as groups:
            assert_usable(groups)
    assert len(threads) == 4
    assert all(len(each) > len(set(each)) == 1 for each in threads.values())


def test_the_thread_that_tested_an_engine_goes_on_to_run_it(simulate):
    simulate(one_thread)


def one_cannot_launch():
    keep_only("shm", "nccl")
    with ranks(3, backend="nccl") as groups:
        simulator.fail("ncclAllReduce", 2)
        futures = [group.allreduce(on(group.rank, [1])) for group in groups]
        errors = sorted(type(failure(future)).__name__ for future in futures)
        assert errors == ["BackendError", "PeerLostError", "PeerLostError"]
        assert eventually(lambda: not simulator.machine.communicators)


def test_a_failed_first_launch_ends_the_wait_to_connect(simulate):
    simulate(one_cannot_launch, devices=3)
