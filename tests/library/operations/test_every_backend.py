"""The comparisons with NumPy on each backend, on one host and across two."""

import os
import subprocess
import sys

import operations_sweep
import pytest
from components import require
from forking import forked_for_conformance
from hosts import Hosts
from mpirun import LAUNCHER, across
from operations_sweep import SIZE, sweep

SECONDS = 280
pytestmark = pytest.mark.timeout(SECONDS + 20)


@pytest.fixture
def backend(request, socket_plugin):
    if request.param in ("gloo", "ucc"):
        require(request.param)
    return request.param


def under_mpirun(launcher, hosts, variables):
    command = [*launcher, "--timeout", str(SECONDS), sys.executable, "-m", "mpi4py"]
    done = subprocess.run(
        [*command, operations_sweep.__file__, "mpi", str(hosts)],
        env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("rank finished") == SIZE


@pytest.mark.parametrize("backend", ["shm", "socket", "gloo", "ucc"], indirect=True)
def test_on_one_host(backend):
    sweep(backend, 1, in_process=True)


@pytest.mark.parametrize("backend", ["socket", "gloo", "ucc"], indirect=True)
def test_across_two_hosts(backend):
    with (
        forked_for_conformance(backend),
        Hosts(2) as hosts,
        hosts.ranks(sweep, [0, 1, 0], backend, 2, env=hosts.meeting(), timeout=SECONDS) as job,
    ):
        job.results()


def test_mpi_on_one_host(tmp_path):
    require("mpi")
    launcher = [word.replace("{n}", str(SIZE)) for word in LAUNCHER]
    under_mpirun(launcher, 1, {"AIOCOLL_ADDRESS": f"ipc://{tmp_path}/rendezvous"})


def test_mpi_across_two_hosts():
    require("mpi")
    with Hosts(2) as hosts:
        under_mpirun(across(hosts, [0, 1, 1]), 2, hosts.meeting())
