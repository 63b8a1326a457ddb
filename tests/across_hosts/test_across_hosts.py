"""Gloo and UCC between network namespaces."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from components import missing, require
from forking import forked_programs
from hosts import Hosts

import aiocoll
from aiocoll.testing import Ranks

pytestmark = pytest.mark.usefixtures("forked_ranks")

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"
PORT = 29500
# Too many float64 elements to travel in the log, so the engine moves them.
COUNT = 10_000


@pytest.fixture(params=["gloo", "ucc"])
def backend(request):
    require(request.param)
    if request.param == "gloo":
        request.getfixturevalue("forked_with_torch")
    return request.param


@pytest.fixture
def hosts():
    with Hosts(2) as hosts:
        for host in 0, 1:  # As on Debian. An engine that trusts the hostname cannot be reached.
            hosts.name(host, {socket.gethostname(): "127.0.1.1"})
        yield hosts


def bytes_sent(hosts, host):
    return int(hosts.run(host, "cat", "/sys/class/net/eth0/statistics/tx_bytes").stdout)


def test_the_digits_example_learns(hosts, backend):
    env = {**os.environ, **hosts.meeting(AIOCOLL_BACKEND=backend)}
    launch = [sys.executable, "-m", "aiocoll", "run", "-n", 1, "--nodes", 2]
    launch += ["--address", env.pop("AIOCOLL_ADDRESS")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with forked_programs("sklearn.datasets", torch=backend == "gloo", children=True):
        nodes = [
            hosts.start(host, *launch, "--node-rank", host, EXAMPLE, env=env, **pipes)
            for host in (0, 1)
        ]
    outputs = [node.communicate(timeout=100)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert f"world_size=2 backend={backend}" in outputs[0]
    assert float(re.search(r"test accuracy: ([\d.]+)%", outputs[0])[1]) >= 95


def sum_until_cut():
    group = aiocoll.join(heartbeat_timeout=3).wait()
    t = np.zeros(2**24, "float32")
    with pytest.raises(aiocoll.PeerLostError) as lost:
        while True:
            # Several at once, so that the engine is never between two.
            for future in [group.allreduce(each) for each in np.split(t, 4)]:
                future.wait(40)
            Ranks.report("running")
    try:
        shrunk = group.shrink().wait(40)
    except aiocoll.PeerLostError:
        group.close().wait(40)
        return set(lost.value.ranks), None, None
    total = shrunk.allreduce(np.ones(COUNT)).wait(40).mean()
    shrunk.close().wait(40)
    return set(lost.value.ranks), list(shrunk.parent_ranks), total


@pytest.mark.parametrize("placement", [[0, 0, 1], [0, 1, 1], [0, 1]], ids=["2+1", "1+2", "1+1"])
def test_a_cut_link_fails_both_sides_and_only_a_majority_goes_on(hosts, backend, placement):
    env = hosts.meeting(AIOCOLL_BACKEND=backend)
    with hosts.ranks(sum_until_cut, placement, env=env, timeout=100) as job:
        job.expect("running")
        assert bytes_sent(hosts, 1) > 2**25  # The data does take the link.
        hosts.cut(1)
        results = job.results()
    for host, (blamed, survivors, total) in zip(placement, results, strict=True):
        side = [rank for rank, place in enumerate(placement) if place == host]
        assert blamed and blamed.isdisjoint(side)
        majority = 2 * len(side) > len(placement)
        assert (survivors, total) == ((side, len(side)) if majority else (None, None))


def sum_once():
    with aiocoll.join() as group:
        return group.backends["cpu"], group.allreduce(np.ones(COUNT)).wait(40).mean()


def test_auto_picks_the_best_backend_that_crosses_hosts(hosts):
    require("gloo")
    best = "gloo" if missing("ucc") else "ucc"
    with hosts.ranks(sum_once, [0, 1], env=hosts.meeting()) as job:
        assert job.results() == [(best, 2)] * 2


@pytest.mark.usefixtures("forked_with_torch")
def test_auto_falls_back_to_gloo_if_one_host_lacks_ucc(hosts, tmp_path):
    require("gloo")
    envs = [shared := hosts.meeting(), {**shared, "AIOCOLL_UCC_LIBRARY": str(tmp_path / "none")}]
    with hosts.ranks(sum_once, [0, 1], env=envs.__getitem__) as job:
        assert job.results() == [("gloo", 2)] * 2


def sum_or_error(*backends):
    outcomes = []
    for name in backends:
        try:
            with aiocoll.join(name, backend=name, join_timeout=60) as group:
                total = group.allreduce(np.ones(COUNT)).wait().mean()
                outcomes.append([group.backends["cpu"], total])
        except aiocoll.BackendError as error:
            outcomes.append(str(error))
    Ranks.report("ended", outcomes)


@pytest.mark.usefixtures("forked_with_torch")
def test_a_wrong_ucx_device_on_one_host_is_named_and_auto_falls_back(hosts):
    require("ucc")
    require("gloo")
    envs = [shared := hosts.meeting(), {**shared, "UCX_NET_DEVICES": "eth7"}]
    with hosts.ranks(sum_or_error, [0, 1], "ucc", "auto", env=envs.__getitem__) as job:
        first, second = job.expect("ended")
    assert first == second and first[1] == ["gloo", 2]
    assert re.search("on rank 0: over interface eth0, [^;]* rank 1", first[0])
    assert re.search("on rank 1: over UCX_NET_DEVICES=eth7, [^;]* rank 0", first[0])


def test_two_hosts_that_reach_only_the_rendezvous_fail_the_join_on_all(backend):
    with Hosts(3) as hosts:
        hosts.separate(1, 2)
        with hosts.ranks(sum_or_error, [0, 1, 2], backend, env=hosts.meeting()) as job:
            outcomes = job.expect("ended")
    (text,) = {error for (error,) in outcomes}
    assert re.search(r"on rank [12]: over (interface eth0|the interface with address 10\.)", text)


@pytest.mark.usefixtures("forked_with_torch")
def test_gloo_over_ipv6(hosts):
    require("gloo")
    hosts.enable_ipv6()
    env = hosts.meeting(AIOCOLL_BACKEND="gloo", AIOCOLL_ADDRESS=f"[{hosts.ipv6s[0]}]:{PORT}")
    with hosts.ranks(sum_once, [0, 1], env=env) as job:
        assert job.results() == [("gloo", 2)] * 2


def ends_of_connections():
    with aiocoll.join(backend="gloo") as group:
        rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()]
        group.barrier().wait(40)
    connected = [int(row[1].split(":")[0], 16) for row in rows if row[3] == "01"]
    return [socket.inet_ntoa(each.to_bytes(4, sys.byteorder)) for each in connected]


@pytest.mark.usefixtures("forked_with_torch")
def test_gloo_socket_ifname_overrides_the_route_to_the_rendezvous(hosts):
    require("gloo")
    env = hosts.meeting(AIOCOLL_ADDRESS=f"127.0.0.1:{PORT}", GLOO_SOCKET_IFNAME="eth0")
    with hosts.ranks(ends_of_connections, [0, 0], env=env) as job:
        assert job.results()[0].count(hosts.ips[0]) == 2
