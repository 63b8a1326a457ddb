"""What is discovered from the variables that each launcher documents."""

import itertools
import operator
import os
import re
import sys
import tempfile
from unittest import mock
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
from commands import discovered, info
from internals.faults import start_under
from waiting import give_up

import aiocoll


def variables(line):
    return dict(pair.split("=") for pair in line.split())


BATCH = variables("SLURM_JOB_ID=41 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_NODELIST=n[00-09]")
SRUN = BATCH | variables(
    "SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=5 SLURM_STEP_NUM_NODES=1"
)
WIDE = SRUN | variables("SLURM_STEP_NUM_NODES=5 SLURM_STEP_NODELIST=n[01-04,7]")
OMPI = variables(
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=a@1"
)
MPICH = variables("PMI_RANK=2 PMI_SIZE=3 MPI_LOCALNRANKS=3")
TORCHRUN = variables(
    "TORCHELASTIC_USE_AGENT_STORE=True RANK=5 WORLD_SIZE=6 MASTER_ADDR=localhost MASTER_PORT=1"
)
FLUX = variables(
    "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=4 FLUX_JOB_NNODES=1 FLUX_JOB_ID=f2 PMI_RANK=1 PMI_SIZE=4"
)
ALONE = variables("RANK=0 WORLD_SIZE=1")
POD = ALONE | variables("MASTER_ADDR=job-master-0 MASTER_PORT=23456 PET_NNODES=1")
OWN = variables("AIOCOLL_RANK=0 AIOCOLL_WORLD_SIZE=1 AIOCOLL_ADDRESS=file:///outer") | ALONE
OWN_PAIR = OWN | variables("AIOCOLL_WORLD_SIZE=2 WORLD_SIZE=2")
PRTERUN = variables("PMIX_RANK=0 PMIX_NAMESPACE=b@1")
TOKEN = {"AIOCOLL_TOKEN": "hunter2"}


def place(environ):
    """The rank, the world size, and the scheme of the address or else "store" or None."""
    rank, size, address = discovered(environ)
    return rank, size, {"made by rank 0": "store", "none": None}.get(address, address.split(":")[0])


def host(environ):
    return urlsplit(discovered(environ)[2]).hostname


def assert_refused(environ, message):
    assert re.search(rf"(?m)^join\(\) would fail: .*{message}", shown := info(environ)), shown


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (BATCH, (0, 1, None)),
        (BATCH | variables("MASTER_ADDR=n00 MASTER_PORT=1"), (0, 1, None)),
        (SRUN | {"SLURM_STEP_ID": str(0xFFFFFFFA)}, (0, 1, None)),
        (SRUN, (3, 5, "ipc")),
        (SRUN | {"WORLD_SIZE": "5"}, (3, 5, "ipc")),
        (WIDE | TOKEN | variables("PMI_RANK=3 PMI_SIZE=5"), (3, 5, "tcp")),
        (WIDE | OMPI, (1, 2, "ipc")),
        (WIDE | MPICH, (2, 3, "ipc")),
        (WIDE | OMPI | TORCHRUN, (5, 6, "store")),
        (TORCHRUN | {"TORCHELASTIC_USE_AGENT_STORE": "False"}, (5, 6, "tcp")),
        (TORCHRUN | {"AIOCOLL_ADDRESS": "file:///job"}, (5, 6, "file")),
        (OMPI | variables("OMPI_COMM_WORLD_LOCAL_SIZE=1 AIOCOLL_ADDRESS=n1:2"), (1, 2, "tcp")),
        (WIDE | FLUX, (1, 4, "ipc")),
        (OMPI | {"PMIX_RANK": "1"}, (1, 2, "ipc")),
        (POD, (0, 1, None)),
        (variables("PALS_RANKID=1 WORLD_SIZE=3 MASTER_ADDR=n1 MASTER_PORT=1"), (1, 3, "tcp")),
        (
            variables("JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2 AIOCOLL_ADDRESS=n1:2"),
            (1, 2, "tcp"),
        ),
    ],
)
def test_the_innermost_launcher_gives_the_place(environ, expected):
    assert place(environ) == expected


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (OMPI | {"OMPI_COMM_WORLD_SIZE": ""}, "RANK is set but OMPI_COMM_WORLD_SIZE is not"),
        (OMPI | {"OMPI_COMM_WORLD_RANK": "2"}, "WORLD_RANK must be.*WORLD_SIZE is 2"),
        (OMPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "AIOCOLL_ADDRESS.*AIOCOLL_TOKEN.*mpirun -x"),
        (OMPI | {"WORLD_SIZE": "4"}, "WORLD_SIZE is 4 but OMPI_COMM_WORLD_SIZE is 2"),
        (MPICH | {"MPI_LOCALNRANKS": ""}, "MPI_LOCALNRANKS is not set.*AIOCOLL_ADDRESS"),
        (MPICH | {"MPI_LOCALNRANKS": "4"}, "MPI_LOCALNRANKS must be"),
        (SRUN | {"RANK": "0"}, "RANK is 0 but SLURM_PROCID is 3"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": ""}, "SLURM_STEP_NUM_TASKS is not"),
        (WIDE, "export AIOCOLL_TOKEN"),
        (WIDE | {"SLURM_STEP_NODELIST": "n[1-"}, "SLURM_STEP_NODELIST.*not a list"),
        (TORCHRUN | {"MASTER_PORT": ""}, "MASTER_PORT is not"),
        ({"PMIX_RANK": "0"}, "only PMIX_RANK: missing the world size"),
        (BATCH | {"PALS_RANKID": "1"}, "only PALS_RANKID"),
        (variables("PMI_ID=0 PMI_PORT=n1:1 MPI_LOCALNRANKS=2"), "only PMI_ID"),
        (FLUX | {"FLUX_JOB_NNODES": "2"}, "FLUX_TASK_RANK and FLUX_JOB_SIZE: missing the address"),
        (variables("HOROVOD_RANK=0 HOROVOD_SIZE=2"), "HOROVOD_SIZE: missing the address"),
        (variables("PET_NNODES=2 PET_NODE_RANK=0"), "PET_NNODES is 2.*with torchrun"),
        ({"PET_NNODES": "1:4"}, "PET_NNODES is 1:4"),
        (ALONE | SRUN, "WORLD_SIZE is 1, but SLURM_STEP_NUM_TASKS is 5.*world_size=1"),
        (ALONE | {"PMIX_RANK": "1"}, "WORLD_SIZE is 1, but PMIX_RANK is 1"),
        (OWN | MPICH, "AIOCOLL_WORLD_SIZE is 1, but PMI_SIZE is 3"),
    ],
)
def test_bad_variables_are_named(environ, message):
    assert_refused(environ, message)


@pytest.fixture
def nest(monkeypatch):
    """The environment of a process under these launchers, the outermost first."""

    def nest(*layers):
        *outer, own = itertools.accumulate(layers, operator.or_, initial={})
        start_under(monkeypatch, reversed(outer))
        return own

    return nest


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([POD, OMPI], (1, 2, "ipc")),
        ([POD, MPICH, {}], (2, 3, "ipc")),
        ([POD | variables("RANK=1 WORLD_SIZE=2"), OMPI], (1, 2, "ipc")),
        ([POD | {"AIOCOLL_ADDRESS": "file:///mine"}, OMPI], (1, 2, "file")),
        ([OWN, TORCHRUN], (5, 6, "store")),
        ([OWN_PAIR, TORCHRUN | variables("RANK=0 WORLD_SIZE=2")], (0, 2, "store")),
        ([OWN, OMPI], (1, 2, "ipc")),
        ([OWN, OMPI | {"AIOCOLL_ADDRESS": "n1:2"}], (1, 2, "tcp")),
        ([OWN, variables("RANK=1 WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=1")], (1, 2, "tcp")),
        ([TORCHRUN, FLUX], (1, 4, "ipc")),
        ([OMPI, MPICH], (2, 3, "ipc")),
        ([WIDE, TORCHRUN], (5, 6, "store")),
        ([OMPI, OWN_PAIR], (0, 2, "file")),
        # A launcher inside the job asked for a group of one.
        ([SRUN, OWN], (0, 1, None)),
        ([SRUN | {"PET_NNODES": "2"}, TORCHRUN | ALONE], (0, 1, None)),
        # Neither a script's own ranks nor a launcher of one process splits a job up.
        ([OWN_PAIR, variables("RANK=2 WORLD_SIZE=3")], (0, 2, "file")),
        ([TORCHRUN, variables("PMI_RANK=5 PMI_SIZE=6")], (5, 6, "store")),
        ([OMPI, variables("RANK=1 WORLD_SIZE=2")], (1, 2, "ipc")),
        (
            [OWN_PAIR, PRTERUN | variables("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1")],
            (0, 2, "file"),
        ),
    ],
)
def test_nested_launchers(nest, layers, expected):
    assert place(nest(*layers)) == expected


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([POD, PRTERUN], "only PMIX_RANK"),
        ([SRUN | variables("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"), PRTERUN], "only PMIX_RANK"),
        ([OMPI, ALONE], "WORLD_SIZE is 1, but OMPI_COMM_WORLD_SIZE is 2"),
    ],
)
def test_nested_launchers_that_leave_a_doubt(nest, layers, message):
    with mock.patch.dict(os.environ, nest(*layers)):
        with pytest.raises(aiocoll.RendezvousError, match=message):
            aiocoll.join()
        with aiocoll.join(world_size=1) as alone:
            assert alone.world_size == 1


def test_torch_distributed_is_weighed_against_the_launcher(monkeypatch):
    dist = Mock(**{"get_rank.return_value": 0, "get_world_size.return_value": 1})
    monkeypatch.setitem(sys.modules, "torch.distributed", dist)
    assert_refused(OMPI, "size is 1, but OMPI_COMM_WORLD_SIZE is 2")
    dist.get_world_size.return_value = 3
    assert place(OWN) == (0, 3, "store")


@pytest.mark.parametrize(
    ("extra", "listens_at"), [({}, "localhost"), ({"KUBERNETES_SERVICE_HOST": "k8s"}, "0.0.0.0")]
)
def test_a_master_pod_that_is_told_localhost_listens_for_the_others(extra, listens_at):
    environ = POD | variables("WORLD_SIZE=2 MASTER_ADDR=localhost") | extra
    assert host(environ | TOKEN) == listens_at
    assert host(environ) == "localhost"


def test_the_first_node_of_a_compressed_list():
    lists = ["n[01-04,7]", "r[2-3]n[007,9]-ib,x", "login,n[1-2]", "n7"]
    firsts = [host(WIDE | TOKEN | {"SLURM_STEP_NODELIST": each}) for each in lists]
    assert firsts == ["n01", "r2n007-ib", "login", "n7"]


def test_each_job_and_step_has_an_address_that_its_ranks_share():
    jobs = [OMPI, OMPI | {"PMIX_NAMESPACE": "b@1"}, MPICH]
    for step in SRUN, WIDE | TOKEN:
        jobs += [step, step | {"SLURM_STEP_ID": "1"}, step | {"SLURM_STEP_ID": "101"}]
        jobs += [step | {"SLURM_JOB_ID": "42"}, step | {"SLURM_JOB_ID": "10041"}]
    addresses = [discovered(job)[2] for job in jobs]
    assert len(set(addresses)) == len(jobs) and host(jobs[-1]) == "n01"
    for job, address in zip(jobs, addresses, strict=True):
        ranks = job.keys() & {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}
        assert discovered(job | dict.fromkeys(ranks, "0"))[::2] == (0, address)


@pytest.mark.parametrize("job", [OMPI, MPICH, SRUN], ids=["Open MPI", "MPICH", "Slurm"])
def test_a_newcomer_asks_at_its_jobs_socket(job, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as root, mock.patch.dict(os.environ, job):
        monkeypatch.setattr(tempfile, "tempdir", root)
        address = discovered({})[2]
        assert address.startswith(f"ipc://{root}/")
        with aiocoll.join(world_size=1, address=address) as group:
            late = aiocoll.join_running()
            assert group.wait_joiners().wait(20) == 1
            give_up([late])


@pytest.mark.parametrize("flaw", ["open", "link"])
def test_a_folder_that_is_not_private_is_refused(flaw, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        monkeypatch.setattr(tempfile, "tempdir", root)
        folder = f"{root}/aiocoll-{os.geteuid()}"
        if flaw == "link":
            os.symlink(root, folder)
        else:
            os.mkdir(folder)
            os.chmod(folder, 0o755)
        assert_refused(SRUN, "only this user can enter")


def test_info_shows_the_origins_or_the_error_and_never_the_token():
    shown = info(WIDE | TOKEN)
    assert "SLURM_PROCID" in shown and "tcp://n01:" in shown and "hunter2" not in shown
    assert "torchrun's store" in info(TORCHRUN)
    assert_refused({"RANK": "1"}, "cannot join with only RANK")
