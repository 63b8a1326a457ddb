"""Which backend ``auto`` takes when ranks are in containers, all with the same hostname."""

import os
import subprocess

import numpy as np
import pytest
import third_party
from hosts import Hosts

import aiocoll

PLUGINS = """
from socket_backend import SocketBackend

class Fast(SocketBackend):
    priority = 90

class Slow(SocketBackend):
    priority = 80

class Unplugged(SocketBackend):
    @classmethod
    def unavailable(cls):
        return "it needs a cable: pip install cable"
"""
APART = ["unshare", "--mount", "--ipc", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
OWN_FOLDER = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']


def total():
    try:
        with aiocoll.join(join_timeout=30) as group:
            summed = group.allreduce(np.full(1, group.rank + 1)).wait()
            return group.backends["cpu"], group.local_world_size, int(summed[0])
    except aiocoll.BackendUnavailableError as error:
        return str(error)


@pytest.fixture
def run(tmp_path, monkeypatch, forked_ranks):
    """Runs `total`, given each rank's host and plugins, and what to start every rank under."""

    def run(placement, plugins, under=()):
        def variables(rank):
            site = tmp_path / str(rank)
            entries = {name: f"wires:{kind}" for name, kind in plugins[rank].items()}
            path = third_party.declare(site, **entries)
            (site / "wires.py").write_text(PLUGINS)
            return {
                "PYTHONPATH": os.pathsep.join(path),
                "AIOCOLL_ADDRESS": f"{hosts.ips[0]}:29500",
                "AIOCOLL_TOKEN": "t" * 32,
            }

        if under and subprocess.run([*under, "true"], capture_output=True, timeout=30).returncode:
            pytest.skip(f"cannot run {' '.join(under)}")
        command = hosts.command
        monkeypatch.setattr(hosts, "command", lambda host, *argv: command(host, *under, *argv))
        with hosts.ranks(total, placement, env=variables) as job:
            return job.results()

    with Hosts(2) as hosts:
        yield run


def test_two_networks_are_two_hosts_and_take_the_best_that_all_have(run):
    both = {"fast": "Fast", "slow": "Slow"}
    results = run([0, 0, 1], [both, {"slow": "Slow"}, both])
    assert results == [("slow", 2, 6), ("slow", 2, 6), ("slow", 1, 6)]


def test_containers_that_share_only_a_network_share_memory(run):
    results = run([0, 0], [{"fast": "Fast"}] * 2, under=[*APART, *OWN_FOLDER, "/dev/shm"])
    assert results == [("shm", 2, 3)] * 2


def test_hosts_that_cannot_be_told_apart_fall_back_from_shared_memory(run):
    results = run([0, 1], [{"fast": "Fast"}] * 2, under=["unshare", "-m", *OWN_FOLDER, "/proc"])
    assert [(backend, summed) for backend, _, summed in results] == [("fast", 3)] * 2


def test_with_none_in_common_all_are_told_who_lacks_what(run):
    # A second claim to a name puts that backend out of use.
    spoiled = dict.fromkeys(set(aiocoll.backends()) - {"shm"}, "Slow")
    first, second = run([0, 1], [{"fast": "Fast", "slow": "Slow"}, {"slow": "Unplugged"} | spoiled])
    assert first == second
    assert {
        "  fast, on rank 1: it is not installed. Install third_party there",
        "  shm: it needs one host, and there are 2: rank 1 cannot share memory with rank 0",
        "  slow, on rank 1: it needs a cable: pip install cable",
    } <= set(first.splitlines())
