"""The launchers that aiocoll knows: their variables, and where their ranks can meet."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from aiocoll._control.transport import network
from aiocoll._control.transport.address import Address, parse_address, parse_host, parse_port
from aiocoll._core.errors import RendezvousError
from aiocoll._launch.launchers import slurm
from aiocoll._launch.launchers.ancestors import launching_process
from aiocoll._launch.launchers.ports import DerivedAddress, beside_torch
from aiocoll._launch.launchers.reserving import job_socket
from aiocoll._launch.launchers.store import SharedStore
from aiocoll._launch.launchers.variables import Environ, Found, parse_integer, read, require, text

Meeting = Found[Address | DerivedAddress | SharedStore]

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


@dataclass(frozen=True)
class Launcher:
    """The names of one launcher's variables. ``meeting`` is told if there is a token."""

    rank: str
    world_size: str = ""
    job: tuple[str, ...] = ()  # Set by the launcher itself, and not by scripts that copy its rank.
    meeting: Callable[[Environ, bool], Meeting | None] = lambda environ, has_token: None
    address: tuple[str, ...] = ()  # For the sets that people write by hand, in part or whole.


def present(environ: Environ) -> list[Launcher]:
    """Those that left variables here, in the order in which they are believed."""
    found = [OWN, *([TORCHRUN] if text(environ, _AGENT_STORE) else []), PLAIN]
    schedulers = [_FLUX] if text(environ, _FLUX.rank) else []
    schedulers += [_SRUN] if slurm.in_step(environ) else []
    if _any_set(environ, _OPEN_MPI.rank, _OPEN_MPI.world_size):
        found.append(_OPEN_MPI)
    # Flux and srun --mpi=pmi2 set PMI's variables too, and their own say more.
    sizes = [text(environ, scheduler.world_size) for scheduler in schedulers]
    by_scheduler = text(environ, "PMI_SIZE") in sizes and not text(environ, "MPI_LOCALNRANKS")
    bare = [each for each in _RANK_ONLY if text(environ, each.rank)]
    signs = (_MPICH.rank, _MPICH.world_size, *([] if bare else ["MPI_LOCALNRANKS"]))
    if _any_set(environ, *signs) and not by_scheduler:
        found.append(_MPICH)
    found += [each for each in _WITHOUT_ADDRESS if text(environ, each.rank)]
    return found + schedulers + bare


def _any_set(environ: Environ, *variables: str) -> bool:
    return any(text(environ, variable) for variable in variables)


def _master(environ: Environ, has_token: bool) -> Meeting | None:
    host = read(environ, "MASTER_ADDR", parse_host)
    port = read(environ, "MASTER_PORT", parse_port)
    if host and port:
        # Kubeflow 1.3 tells the master's pod "localhost", as torch listens on every interface.
        in_pod = host[0] == "localhost" and has_token and text(environ, "KUBERNETES_SERVICE_HOST")
        derived = beside_torch(network.ANYWHERE if in_pod else host[0], port[0])
        return derived, "MASTER_ADDR and MASTER_PORT"
    if host or port:
        given, absent = ("MASTER_ADDR", "MASTER_PORT") if host else ("MASTER_PORT", "MASTER_ADDR")
        raise RendezvousError(f"{given} is set but {absent} is not. Set both, or pass address=")
    return None


def _torchrun(environ: Environ, has_token: bool) -> Meeting | None:
    if text(environ, _AGENT_STORE) != "True":
        return None
    host = require(environ, "MASTER_ADDR", parse_host, _AGENT_STORE)[0]
    port = require(environ, "MASTER_PORT", parse_port, _AGENT_STORE)[0]

    def connect(seconds: float) -> Any:
        from torch._C._distributed_c10d import TCPStore

        return TCPStore(host, port, is_master=False, timeout=timedelta(seconds=seconds))

    # Not the restart count: each host counts its own failures, so hosts disagree on it.
    prefix = f"aiocoll/torchrun/{text(environ, 'TORCHELASTIC_RUN_ID')}"
    return SharedStore(connect, prefix, host), "torchrun's store at MASTER_ADDR and MASTER_PORT"


def _open_mpi(environ: Environ, has_token: bool) -> Meeting:
    _require_one_host(environ, "OMPI_COMM_WORLD_LOCAL_SIZE", _OPEN_MPI.world_size, "mpirun -x")
    if not (job := text(environ, "PMIX_NAMESPACE")):
        return job_socket(launching_process(_OPEN_MPI.rank)), "the process of mpirun"
    # Containers can repeat a namespace, which is made from a process id.
    return job_socket(job, text(environ, "PMIX_SERVER_URI2")), "PMIX_NAMESPACE"


def _mpich(environ: Environ, has_token: bool) -> Meeting:
    _require_one_host(environ, "MPI_LOCALNRANKS", _MPICH.world_size, "mpiexec -genvlist")
    # Hydra puts no name for the job in the environment.
    return job_socket(launching_process("MPI_LOCALNRANKS")), "the process of mpiexec"


def _flux(environ: Environ, has_token: bool) -> Meeting | None:
    if text(environ, "FLUX_JOB_NNODES") != "1":
        return None
    # An id is unique only within its instance of Flux.
    job = require(environ, "FLUX_JOB_ID", str, _FLUX.rank)[0]
    return job_socket(job, text(environ, "FLUX_URI")), "FLUX_JOB_ID"


def _require_one_host(environ: Environ, variable: str, world_size: str, passing: str) -> None:
    size = parse_integer(text(environ, world_size))
    here = read(environ, variable, parse_integer)
    if here and not 1 <= here[0] <= size:
        raise ValueError(f"{variable} must be from 1 to {world_size} ({size}), not {here[0]}")
    if not here or here[0] < size:
        raise RendezvousError(
            f"the job may span hosts, since {world_size} is {size} and {variable} is "
            f"{here[0] if here else 'not set'}. Set AIOCOLL_ADDRESS to HOST:PORT, with rank 0's "
            "host and a free port, or to file://PATH on a shared file system. Set AIOCOLL_TOKEN "
            f"to a secret. Pass both to every rank, as with {passing}"
        )


OWN = Launcher(
    "AIOCOLL_RANK",
    "AIOCOLL_WORLD_SIZE",
    meeting=lambda environ, _: read(environ, "AIOCOLL_ADDRESS", parse_address),
    address=("AIOCOLL_ADDRESS",),
)
TORCHRUN = Launcher("RANK", "WORLD_SIZE", (_AGENT_STORE, "TORCHELASTIC_RUN_ID"), _torchrun)
PLAIN = Launcher("RANK", "WORLD_SIZE", meeting=_master, address=("MASTER_ADDR", "MASTER_PORT"))
_OPEN_MPI = Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",), _open_mpi)
_MPICH = Launcher("PMI_RANK", "PMI_SIZE", ("MPI_LOCALNRANKS", "PMI_FD"), _mpich)
_FLUX = Launcher("FLUX_TASK_RANK", "FLUX_JOB_SIZE", ("FLUX_JOB_ID",), _flux)
# SLURM_NTASKS may describe the whole allocation.
_SRUN = Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_STEP_ID",), slurm.meeting)
_WITHOUT_ADDRESS = (
    Launcher("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", ("JSM_NAMESPACE_LOCAL_RANK",)),
    Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    Launcher("HOROVOD_RANK", "HOROVOD_SIZE"),
)
_RANK_ONLY = (
    Launcher("PMIX_RANK", job=("PMIX_NAMESPACE",)),
    Launcher("PALS_RANKID", job=("PALS_APID",)),
    Launcher("PMI_ID", job=("PMI_PORT",)),
    Launcher("ALPS_APP_PE"),
)
