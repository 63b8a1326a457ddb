import subprocess
import sys
import textwrap

import pytest
from components import require
from mpirun import LAUNCHER

import aiocoll

require("mpi")

_PRELUDE = """
import os, sys, aiocoll, numpy as np
me = int(os.environ["OMPI_COMM_WORLD_RANK"])

def join(name, *members):
    return aiocoll.join(name, rank=members.index(me), world_size=len(members), backend="mpi",
                        address=f"file://{sys.argv[1]}/{name}")
"""


@pytest.fixture
def job(tmp_path):
    def run(n, source):
        command = [*(word.replace("{n}", str(n)) for word in LAUNCHER), "--timeout", "100"]
        script = f"{_PRELUDE}{textwrap.dedent(source)}\nprint('rank finished')"
        command += [sys.executable, "-c", script, tmp_path]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stdout.count("rank finished") == n
        return done.stdout

    return run


def test_it_is_listed_and_unavailable_outside_mpirun():
    info = aiocoll.backends()["mpi"]
    assert not info.available and "mpirun" in info.reason
    assert "mpi4py.MPI" not in sys.modules


def test_overlapping_groups_open_at_once_in_any_order(job):
    source = """
        from mpi4py import MPI
        teams = {"a": (2, 0, 1), "b": (1, 0), "c": (1, 2), "d": (0, 1, 2), "e": (2,)}
        names = [name for name in teams if me in teams[name]][:: -1 if me % 2 else 1]
        joins = {name: join(name, *teams[name]) for name in names}
        groups = {name: each.wait() for name, each in joins.items()}
        futures = {
            name: (g.allreduce(np.full(50_000, me + 1)), g.broadcast(np.array([me])))
            for name, g in groups.items()
        }
        for name, (total, first) in futures.items():
            assert (total.wait() == sum(teams[name]) + len(teams[name])).all()
            assert first.wait() == teams[name][0]
        assert MPI.COMM_WORLD.allreduce(1) == 3
    """
    job(3, source)


def test_what_mpi_cannot_do_is_refused(job):
    source = """
        import mpi4py
        from aiocoll.testing import local_groups
        mpi4py.rc.thread_level = "funneled"
        for start in lambda: local_groups(2, backend="mpi"), lambda: join("a", 0, 1):
            try:
                start().wait()
            except aiocoll.BackendError as error:
                print(error)
    """
    output = job(2, source)
    assert output.count("share one MPI process") == output.count("MPI_THREAD_MULTIPLE") == 2


def test_a_message_of_over_two_gibibytes(job):
    source = """
        group = join("a", 0, 1).wait()
        size = 2**31 + 5
        marks = [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, size - 1]
        if me == 0:
            array = np.zeros(size, np.uint8)
            array[marks] = range(1, 7)
            group.send(array, 1).wait()
        else:
            array = group.recv(0).wait()
            assert array[marks].tolist() == [1, 2, 3, 4, 5, 6] and np.count_nonzero(array) == 6
        group.close().wait()
    """
    job(2, source)


def test_finalising_just_after_a_close_waits_for_the_polling_thread(job):
    source = """
        import threading, time
        from mpi4py import MPI
        from aiocoll_mpi._communicator import Communicator
        inside, seen, farewell = threading.Event(), [], Communicator._exchange_counts

        def slow_farewell(*args):
            inside.set()
            time.sleep(0.5)
            seen.append(MPI.Is_finalized())
            farewell(*args)

        Communicator._exchange_counts = slow_farewell
        group = join("a", 0, 1).wait()
        group.barrier().wait()
        group.close().wait()
        assert inside.wait(30)
        MPI.Finalize()
        assert seen == [False]
    """
    job(2, source)
