"""The states of the processes behind `spawn`, the pytest plugin and `Conformance`."""

import os
import time

import pytest

from aiocoll._launch.processes.pool import Pool
from aiocoll._launch.processes.worker import announce


@pytest.fixture(scope="module")
def pool():
    pool = Pool()
    yield pool
    pool.close()


def test_a_pool_reuses_processes_but_not_their_variables_or_output(pool, capsys):
    def look(rank):
        print(os.environ.get("SPAWN_TEST"))
        return os.getpid(), "PATH" in os.environ

    (first,) = pool.run(look, 1, env=[{"SPAWN_TEST": "é", "PATH": None}])
    assert capsys.readouterr().out == "[0] é\n"
    (second,) = pool.run(look, 1, env=[{}])
    assert capsys.readouterr().out == "[0] None\n"
    assert (first.value[1], second.value) == (False, (first.value[0], True))


def test_a_rank_that_holds_the_gil_is_stopped_with_its_stack_and_replaced(pool):
    def hog(rank):
        import ctypes

        assert rank == 1
        ctypes.PyDLL(None).sleep(600)

    cause, other = pool.run(hog, 2)
    assert (cause.rank, other.kind, other.timed_out) == (0, "stopped", False)
    assert "in hog" in other.where
    assert [each.value for each in pool.run(abs, 2)] == [0, 1]


def test_the_timeout_counts_from_the_last_step_that_was_announced(pool):
    def steps(rank):
        for step in range(8):
            announce(f"step {step}")
            time.sleep(0.5)
        time.sleep(600)

    (outcome,) = pool.run(steps, 1, timeout=3)
    assert (outcome.step, outcome.timed_out) == ("step 7", True)
