"""Starts MPI jobs whose traffic stays in shared memory, or between network namespaces."""

import os

from components import MPIRUN, PREFIX

LAUNCHER = [
    *("env", f"MPI4PY_LIBMPI={PREFIX / 'lib/libmpi.so'}", str(MPIRUN), "-n", "{n}"),
    *("--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"),
    *(["--allow-run-as-root"] if os.geteuid() == 0 else []),
]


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
