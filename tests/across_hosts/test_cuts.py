"""Paths that fail between live ranks, and what must not be taken for that."""

import contextlib
import ctypes
import gc
import os
import re
import secrets
import socket
import struct
import time
from unittest import mock

import numpy as np
import pytest
from components import require
from hosts import Hosts
from internals import FOR_GOOD
from internals.faults import before, hide_tcp_connections
from third_party import SOCKET, declare

import aiocoll
from aiocoll.testing import Ranks

pytestmark = pytest.mark.usefixtures("forked_ranks")

HEARTBEAT = 1
PATIENCE = 60
SERVICE_PORT = 7000
COUNT = 2**16  # Too many elements to travel in the log.


@pytest.fixture
def hosts():
    with Hosts(3) as hosts:
        yield hosts


@pytest.fixture
def start(hosts, tmp_path):
    """Starts ranks that also have the example's backend, as a plugin that knows nothing of cuts."""
    path = declare(tmp_path, socket=SOCKET)
    env = {
        "AIOCOLL_ADDRESS": f"{hosts.ips[0]}:29500",
        "AIOCOLL_TOKEN": secrets.token_hex(16),
        "PYTHONPATH": os.pathsep.join([*path, os.getenv("PYTHONPATH", "")]),
    }

    def start(target, placement, *args, **more):
        return hosts.ranks(target, placement, *args, env=env | more, timeout=110)

    return start


def join(backend, heartbeat=HEARTBEAT):
    return aiocoll.join(backend, backend=backend, heartbeat_timeout=heartbeat).wait()


def all_pairs(group):
    """A call that needs every path."""
    return group.alltoall(np.ones(group.world_size * COUNT))


def loss(group, future):
    with pytest.raises(aiocoll.PeerLostError) as caught:
        future.wait(PATIENCE)
        group.barrier().wait(PATIENCE)  # This rank's own part may not need the path.
    return caught.value.ranks, str(caught.value)


def successor(group):
    """The members of the group that a shrink gives, once it has worked; or else the error."""
    try:
        with group.shrink() as shrunk:
            assert all_pairs(shrunk).wait(PATIENCE).all()
            shrunk.barrier().wait(PATIENCE)
            return list(shrunk.parent_ranks)
    except aiocoll.PeerLostError as error:
        return str(error)
    finally:
        group.close().wait(PATIENCE)


def meet_a_cut(backends, heartbeat=HEARTBEAT, blind=False):
    if blind:
        hide_tcp_connections(FOR_GOOD)
    groups = [join(backend, heartbeat) for backend in backends]
    Ranks.report("joined")
    Ranks.hear("cut")
    losses = list(map(loss, groups, list(map(all_pairs, groups))))
    return losses, list(map(successor, groups))


def assert_cut(losses, first, second):
    names = [f"ranks? {', '.join(map(str, ranks))}" for ranks in (first, second)]
    for ranks, text in losses:
        assert ranks == tuple(sorted(first + second)), text
        assert re.search("the network path between {} and {} was cut".format(*names), text)


def test_probes_alone_name_a_one_way_cut_and_its_smaller_end_is_dropped(hosts, start):
    with start(meet_a_cut, [0, 2, 1, 2], ["zmq"], HEARTBEAT, True) as job:
        job.expect("joined")
        hosts.drop(2, 1)
        job.tell("cut")
        losses, successors = zip(*job.results(), strict=True)
    assert_cut([each for (each,) in losses], [1, 3], [2])
    assert [successors[rank] for rank in (0, 1, 3)] == [[[0, 1, 3]]] * 3
    assert re.search("without rank 2, because the network path .* ranks 1, 3", successors[2][0])


@pytest.mark.usefixtures("forked_with_torch")
def test_a_data_interface_that_fails_drops_its_host_even_if_that_is_the_hub(hosts, start):
    require("gloo")
    require("ucc")
    hosts.add_network()
    interfaces = {"GLOO_SOCKET_IFNAME": "eth1", "UCX_NET_DEVICES": "eth1"}
    with start(meet_a_cut, [0, 1, 2], ["gloo", "ucc"], 2, **interfaces) as job:
        job.expect("joined")
        hosts.run(0, "ip", "link", "set", "eth1", "down", check=True)
        job.tell("cut")
        losses, successors = zip(*job.results(), strict=True)
    for of_backend in zip(*losses, strict=True):
        assert of_backend[0][0] in [(0, 1), (0, 2)]
        assert_cut(of_backend, [0], [of_backend[0][0][1]])
    assert successors[1:] == ([[1, 2]] * 2,) * 2
    assert all("without rank 0, because the network path" in each for each in successors[0])


def engine_socket(group, peer):
    (engine,) = (
        each
        for each in gc.get_objects()
        if type(each).__name__ == "SocketBackend" and each.context.world_size == group.world_size
    )
    return engine._peers[peer]


def send_and_go_idle():
    group = join("socket")
    Ranks.report("joined", group.rank == 1 and engine_socket(group, 2).getpeername()[1])
    Ranks.hear("cut")
    if group.rank == 1:
        # The kernel takes all of it, so this rank has nothing that could stand still.
        engine_socket(group, 2).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
        group.send(np.ones(10_000), 2).wait(PATIENCE)
    return loss(group, group.recv(1 if group.rank == 2 else 2)), successor(group)


def test_a_firewall_that_drops_only_the_engines_connection_is_named(hosts, start):
    with start(send_and_go_idle, [0, 1, 2]) as job:
        hosts.drop_port(1, 2, job.expect("joined")[1])
        job.tell("cut")
        losses, successors = zip(*job.results(), strict=True)
    assert_cut(losses, [1], [2])
    assert successors[:2] == ([0, 1], [0, 1])


def reset_a_connection():
    group = join("socket", PATIENCE)  # Nothing waits for the timeout.
    if group.rank == 1:
        nowhere = struct.pack("=H14x", socket.AF_UNSPEC)  # To connect there sends a reset.
        assert not ctypes.CDLL(None).connect(engine_socket(group, 2).fileno(), nowhere, 16)
    group.barrier().wait(PATIENCE)
    if group.rank == 0:
        ctypes.PyDLL(None).sleep(3)  # With the GIL, so the hub is slow to confirm the report.
    future = group.send(np.ones(COUNT), 1) if group.rank == 2 else group.recv(2)
    return loss(group, future), successor(group)


def test_a_reset_connection_is_named_and_nobody_is_dropped(start):
    with start(reset_a_connection, [0, 1, 2]) as job:
        losses, successors = zip(*job.results(), strict=True)
    assert_cut(losses, [1], [2])
    assert successors == ([0, 1, 2],) * 3


def test_a_cut_at_the_hubs_host_is_named_on_both_sides_and_the_smaller_goes(hosts, start):
    # A third host has to bear witness before the timeout ends, so that is longer here.
    with start(meet_a_cut, [0, 1, 2, 1], ["zmq"], 4) as job:
        job.expect("joined")
        hosts.drop(0, 1)
        job.tell("cut")
        losses, successors = zip(*job.results(), strict=True)
    assert_cut([each for (each,) in losses], [0], [1, 3])
    assert successors[1:] == ([[1, 2, 3]],) * 3
    assert "gave up on rank 0" in successors[0][0]


@contextlib.contextmanager
def call_a_full_server(ip):
    """Connections that have nothing to do with the group, and of which most never open."""
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            caller = stack.enter_context(socket.socket())
            caller.setblocking(False)
            caller.connect_ex((ip, SERVICE_PORT))
        yield


def wait_for_a_slow_message(service):
    with (
        socket.create_server(("", SERVICE_PORT), backlog=0),
        aiocoll.join(backend="socket", heartbeat_timeout=HEARTBEAT) as group,
        call_a_full_server(service) if group.rank == 0 else contextlib.nullcontext(),
    ):
        before(FOR_GOOD, "probing a path", probe := mock.Mock())
        Ranks.report("joined")
        Ranks.hear("capped")
        sent = np.arange(2**20, dtype="f4")
        if group.rank == 1:
            group.send(sent, 2).wait(PATIENCE)
        elif group.rank == 2:
            receiving = group.recv(1)
            Ranks.report("receiving")
            Ranks.hear("resumed")
            ctypes.PyDLL(None).sleep(2)  # With the GIL, which its engine needs.
            assert np.array_equal(receiving.wait(PATIENCE), sent)
        group.barrier().wait(PATIENCE)
    return probe.called


def test_a_slow_link_a_pause_a_held_gil_and_a_stuck_service_are_no_cut(hosts, start):
    with start(wait_for_a_slow_message, [0, 1, 2], hosts.ips[2]) as job:
        job.expect("joined")
        hosts.cap("8mbit")
        job.tell("capped")
        job.expect("receiving", [2])
        for act, seconds in (job.stop, 1.25 * HEARTBEAT), (job.resume, 0):
            for rank in range(3):
                act(rank)
            time.sleep(seconds)
        job.tell("resumed")
        assert job.results()[1]  # The sender did have doubts.
