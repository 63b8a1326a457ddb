"""Which Slurm step a process is in, and where that step's ranks meet."""

import re

from aiocoll._control.transport.address import Address, parse_host
from aiocoll._core.errors import RendezvousError
from aiocoll._launch.launchers.ports import DerivedAddress, job_ports
from aiocoll._launch.launchers.reserving import job_socket
from aiocoll._launch.launchers.variables import Environ, Found, parse_integer, read, require, text

_STEP = "SLURM_STEP_ID"
# Slurm numbers its batch, extern and interactive steps from here up. srun did not start those.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_NODE = r"(?:[^\[\],\s]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


def in_step(environ: Environ) -> bool:
    step = read(environ, _STEP, parse_integer)
    return step is not None and 0 <= step[0] < _FIRST_SPECIAL_STEP


def in_script(environ: Environ) -> bool:
    """Whether this process is in an allocation, but was not started by srun."""
    return bool(text(environ, "SLURM_JOB_ID")) and not in_step(environ)


def first_node(nodes: str) -> str:
    """The first host of a Slurm list such as ``rack[1-2]n[01-04,7],login``."""
    if not (match := re.fullmatch(rf"({_NODE})(?:,{_NODE})*", nodes)):
        raise ValueError(f"{nodes!r} is not a list of nodes such as n[01-04,7]")
    return parse_host(re.sub(r"\[(\d+)[^\]]*\]", r"\1", match[1]))


def meeting(environ: Environ, has_token: bool) -> Found[Address | DerivedAddress]:
    job, step, nodes, task = (
        require(environ, variable, parse_integer, _STEP)[0]
        for variable in ("SLURM_JOB_ID", _STEP, "SLURM_STEP_NUM_NODES", "SLURM_PROCID")
    )
    if nodes == 1:
        return job_socket("slurm", job, step), "SLURM_JOB_ID and SLURM_STEP_ID"
    host = require(environ, "SLURM_STEP_NODELIST", first_node, _STEP)[0]
    name = f"Slurm step {job}.{step}"
    port, *spare = job_ports(name)
    address = Address("tcp", host, port)
    if not has_token and text(environ, "AIOCOLL_INSECURE") != "1":
        raise RendezvousError(
            f"SLURM_STEP_NUM_NODES is {nodes}, so the ranks meet at {address}, which needs a "
            "token. Before srun, run: export AIOCOLL_TOKEN=$(openssl rand -hex 32)"
        )
    # In a heterogeneous step, or with --distribution=arbitrary, task 0 may be on any node, and no
    # variable says which. The first task of the first node then hosts the rendezvous for it.
    node = text(environ, "SLURMD_NODENAME").lower()
    leads_first_node = node == host and text(environ, "SLURM_LOCALID") == "0"
    derived = DerivedAddress(
        address,
        name,
        tuple(spare),
        rank_0_hosts=node in ("", host),
        hosts=leads_first_node and task != 0,
    )
    return derived, "SLURM_STEP_NODELIST, SLURM_JOB_ID and SLURM_STEP_ID"
