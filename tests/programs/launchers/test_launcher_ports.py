"""Joins at a port that follows from the job's variables, with all ranks in this process."""

import asyncio
import socket
import uuid
from contextlib import ExitStack, contextmanager

import pytest
from internals.faults import derive_ports
from waiting import give_up

import aiocoll


@pytest.fixture
def join(monkeypatch):
    def join(variables, timeout=20):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            return aiocoll.join(join_timeout=timeout)

    return join


@pytest.fixture
def free_ports(monkeypatch):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        found = [probe.getsockname()[1] for probe in probes]
    derive_ports(monkeypatch, found)
    return found


def step(*nodes, token="a" * 32):
    """The variables of each task, where task i runs alone on ``nodes[i]``."""
    common = {
        "SLURM_JOB_ID": uuid.uuid4().int % 10**9,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": len(nodes),
        "SLURM_STEP_NUM_NODES": len(nodes),
        "SLURM_STEP_NODELIST": "localhost,other",
        "SLURM_LOCALID": 0,
        "AIOCOLL_TOKEN": token,
    }
    return [common | {"SLURM_PROCID": i, "SLURMD_NODENAME": node} for i, node in enumerate(nodes)]


def plain(port):
    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": port}
    return [common | {"RANK": rank} for rank in range(2)]


@contextmanager
def formed(label, *joins):
    with ExitStack() as stack:
        groups = [stack.enter_context(each) for each in joins]
        gathered = [group.allgather_object((label, group.rank)) for group in groups]
        for each in gathered:
            assert [tuple(it) for it in each.wait(20)] == [(label, r) for r in range(len(joins))]
        yield


def test_the_first_node_hosts_when_task_0_is_on_another(join, free_ports):
    zero, one = step("other", "localhost")
    with pytest.raises(aiocoll.RendezvousError, match="no rendezvous answers"):
        join(zero, timeout=0.1).wait()
    with pytest.raises(aiocoll.RendezvousError, match="rank 0 of 2 did not arrive"):
        join(one, timeout=0.5).wait()
    with formed("step", join(zero), join(one)):
        pass


def test_a_step_moves_on_from_a_port_that_another_program_has(join, free_ports):
    occupant = socket.create_server(("127.0.0.1", free_ports[0]))
    with occupant, formed("step", *map(join, step("localhost", "other"))):
        pass


@pytest.mark.parametrize("kind", ["one token", "two tokens", "MASTER_PORT"])
def test_jobs_that_arrive_at_one_port_both_join_and_never_mix(join, free_ports, kind):
    first = step("localhost", "other")
    second = step("localhost", "other", token=("a" if kind == "one token" else "b") * 32)
    if kind == "MASTER_PORT":
        first, second = plain(1), plain(2)
    waiting, stray = join(first[0]), join(second[1])
    with pytest.raises(TimeoutError):  # Longer than it takes to give up on another token.
        stray.wait(1 if kind == "two tokens" else 0.3)
    with formed("second", join(second[0]), stray), formed("first", waiting, join(first[1])):
        pass


def test_a_failure_names_the_variables(join, free_ports):
    pod = plain(23456)[0] | {"PET_NPROC_PER_NODE": 2}
    message = rf"size from WORLD_SIZE.*MASTER_PORT.*port {free_ports[0]}.*should run torchrun"
    with pytest.raises(aiocoll.RendezvousError, match=message):
        join(pod, timeout=0.1).wait()


def test_a_cancelled_join_gives_its_rank_back(join, free_ports):
    async def give_up(joining):
        async with asyncio.timeout(0.2):
            await joining

    zero, one, two = step("localhost", "other", "third")
    waiting = join(zero)
    with pytest.raises(TimeoutError):
        asyncio.run(give_up(join(one)))
    with formed("step", waiting, join(one), join(two)):
        pass


def test_several_devices_in_each_task_use_the_spare_ports(monkeypatch, free_ports):
    joins = []
    with socket.create_server(("127.0.0.1", free_ports[0])):
        for variables in step("other", "localhost"):
            for name, value in variables.items():
                monkeypatch.setenv(name, str(value))
            joins.append(aiocoll.join_devices(["cpu", "cpu"], join_timeout=20))
        with joins[0] as first, joins[1] as second:
            assert [group.rank for group in (*first, *second)] == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["step", "MASTER_PORT"])
def test_a_newcomer_finds_the_group_from_the_same_variables(join, free_ports, monkeypatch, kind):
    ranks = step("localhost", "other") if kind == "step" else plain(1)
    joins = list(map(join, ranks))
    for name, value in ranks[1].items():
        monkeypatch.setenv(name, str(value))
    with joins[0] as first, joins[1]:
        late = aiocoll.join_running()
        assert first.wait_joiners().wait(20) == 1
        give_up([late])
