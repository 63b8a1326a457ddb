"""Scripts with a bare join(), as real processes."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from components import require
from forking import forked_programs
from mpirun import LAUNCHER

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_digits.py"
RANK = Path(__file__).with_name("launched_rank.py")

# Stands in for srun or Hydra: starts two ranks, each behind a shell, with the variables given.
STARTER = """
import subprocess, sys
script, job, variables = sys.argv[1:]
shell = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, script, "plain", job]
ranks = [
    subprocess.Popen(["env", *variables.format(rank=rank, job=job).split(), *shell])
    for rank in range(2)
]
sys.exit(any([rank.wait() for rank in ranks]))
"""
SIMULATED = {
    "mpich": "PMI_RANK={rank} PMI_SIZE=2 MPI_LOCALRANKID={rank} MPI_LOCALNRANKS=2",
    "srun": "SLURM_JOB_ID=7 SLURM_STEP_ID={job} SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2"
    " SLURM_STEP_NUM_NODES=1",
}


@pytest.fixture
def run():
    """Runs commands at once, and checks that they leave no socket behind."""
    with ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))

        def run(*commands):
            jobs = []
            for command in commands:
                environ = os.environ | {"TMPDIR": root, "GLOO_SOCKET_IFNAME": "lo"}
                job = subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True)
                jobs.append(stack.enter_context(job))
                stack.callback(job.terminate)
            outputs = [job.communicate(timeout=100)[0] for job in jobs]
            assert [job.returncode for job in jobs] == [0] * len(jobs), outputs
            assert not list(Path(root).glob("aiocoll-*/*"))
            return outputs

        yield run


def mpirun(*arguments):
    require("mpi")
    return [*(word.format(n=2) for word in LAUNCHER), sys.executable, *arguments]


def torchrun(*arguments):
    require("gloo")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, *arguments]


@pytest.mark.parametrize("launch", [mpirun, torchrun])
def test_the_example_learns_unchanged(run, launch):
    with forked_programs(torch=True):  # Only the launcher, and only if it is torchrun.
        (output,) = run(launch(EXAMPLE))
    assert output.count("world_size=") == 1 and "world_size=2 " in output
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) > 90


@pytest.mark.parametrize("launcher", ["mpirun", *SIMULATED])
def test_two_jobs_at_once_never_meet(run, launcher):
    def job(number):
        if launcher == "mpirun":
            return [*outer[number], *mpirun(RANK, "plain", number)]
        starter = [sys.executable, "-c", STARTER, RANK, number, SIMULATED[launcher]]
        # The real srun is no ancestor of its tasks, so what they inherit is an error.
        return starter if launcher == "srun" else [*outer[number], *starter]

    # Each inherits a group of one: from a Kubeflow pod, or from `aiocoll run -n 1`.
    outer = {
        "1": ["env", "RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=localhost", "MASTER_PORT=23456"],
        "2": ["env", "AIOCOLL_RANK=0", "AIOCOLL_WORLD_SIZE=1", "AIOCOLL_ADDRESS=ipc:///none/here"],
    }

    first, second = run(job("1"), job("2"))
    assert (first.count("['1', '1']"), second.count("['2', '2']")) == (2, 2)


def test_torch_distributed_can_start_after_a_join_and_before_one(run):
    require("gloo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = ["MASTER_ADDR=127.0.0.1", f"MASTER_PORT={probe.getsockname()[1]}", "WORLD_SIZE=2"]
    ranks = [["env", f"RANK={r}", *master, sys.executable, RANK, "both"] for r in range(2)]
    assert run(*ranks) == ["8.0\n"] * 2


def test_torchrun_restarts_its_workers_and_then_torch_distributed_is_used(run):
    with forked_programs(torch=True):
        (output,) = run(torchrun("--max-restarts=1", RANK, "restart"))
    assert output.count("['restarted', 'restarted']") == 2
    assert output.count("['torch', 'torch']") == 2
