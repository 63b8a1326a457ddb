"""Faults in what a subgroup shares with its parent: the collector, and the connections."""

import gc
import math
import threading

import pytest
from waiting import PATIENCE, eventually, failure

import aiocoll
from aiocoll._control.transport.silence import is_measurable
from aiocoll._log.endpoint import Log
from aiocoll.lowlevel import join_subgroup
from aiocoll.testing import Ranks


def assert_reported(pair):
    """Rank 0's collector, and not its caller, sees an operation end."""
    reported = threading.Event()
    pair[0].barrier().add_done_callback(lambda _: reported.set())
    other = pair[1].barrier()
    assert reported.wait(PATIENCE)
    failure(other)


def test_a_log_that_fails_to_open_leaves_the_collector_to_the_others(pair):
    class Engine:
        @property
        def operations(self):
            raise RuntimeError("can't start new thread")

    with pytest.raises(RuntimeError):
        Log(0, 2, None, Engine(), pair[0]._runtime._link.log.threads)
    gc.collect()
    assert_reported(pair)


def test_an_error_on_the_collector_breaks_only_its_own_group(pair, formed, monkeypatch):
    groups = formed(group.split(0) for group in pair)
    errors = [MemoryError()]

    def launch_one():
        if errors:
            raise errors.pop()

    monkeypatch.setattr(groups[0]._runtime._link.log, "_launch_one", launch_one)
    assert_reported(groups)
    assert_reported(pair)
    assert eventually(lambda: groups[0]._runtime.dispatcher.broken)


def freeze_while_forming():
    world = aiocoll.join(heartbeat_timeout=2).wait()
    join_subgroup(world, "patient", [0, 1], heartbeat_timeout=math.inf).wait().close().wait()
    world.barrier().wait()
    if world.rank == 0:
        forming = join_subgroup(world, "g", [1, 0])
    else:  # Rank 0 now has a connection on which it has had no answer.
        assert eventually(lambda: world._runtime.control._connections._early)
    Ranks.report("ready")
    if world.rank == 0:
        Ranks.hear("resumed")
        assert eventually(lambda: world._runtime.dispatcher.broken)
        assert isinstance(failure(forming), aiocoll.CollectiveError)
    Ranks.report("lost", failure(world.barrier()).ranks)
    Ranks.hear("end")


@pytest.mark.skipif(not is_measurable(), reason="a subgroup's timeout changes nothing here")
def test_a_freeze_is_found_once_a_patient_subgroup_has_closed_and_the_woken_rank_learns_it():
    with Ranks(freeze_while_forming, 2, timeout=100) as job:
        job.expect("ready")
        job.stop(0)
        assert job.expect("lost", [1]) == [(0,)]
        job.resume(0)
        job.tell("resumed")
        assert job.expect("lost", [0]) == [(0,)]
        job.tell("end")
        job.results()
