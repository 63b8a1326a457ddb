"""Starts MPI jobs whose traffic stays in shared memory, or between network namespaces."""

import os
import subprocess
import sys

from components import MPIRUN, PREFIX

LAUNCHER = [
    *("env", f"MPI4PY_LIBMPI={PREFIX / 'lib/libmpi.so'}", str(MPIRUN), "-n", "{n}"),
    *("--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"),
    *(["--allow-run-as-root"] if os.geteuid() == 0 else []),
]


def run_script(script, n, folder):
    """Run a script on ``n`` ranks that meet in ``folder``, and give what they print."""
    launcher = [word.replace("{n}", str(n)) for word in LAUNCHER]
    env = os.environ | {
        "AIOCOLL_ADDRESS": f"ipc://{folder}/r",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [*launcher, "--timeout", "100", sys.executable, "-m", "mpi4py", script]
    done = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def across(hosts, placement, prefix=PREFIX):
    """The start of a command that runs rank ``r`` on host ``placement[r]``, with MPI over TCP.

    ``placement`` must be in order. No rank is bound, since each host would take the same core.
    """
    places = ",".join(hosts.ips[host] for host in placement)
    return hosts.command(
        0,
        *("env", f"MPI4PY_LIBMPI={prefix / 'lib/libmpi.so'}", prefix / "bin/mpirun"),
        *("-n", len(placement), "--host", places, "--bind-to", "none", "--allow-run-as-root"),
        *("--prtemca", "plm_ssh_agent", hosts.remote_shell()),
        *("--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "eth0"),
    )
