"""The ways that UCX is allowed, and who can reach its ports and its memory."""

import os
import re
import socket
from pathlib import Path

import numpy as np
import pytest
from hosts import Hosts
from ucc_ranks import open_backends, team_of

import aiocoll
from aiocoll.backend import Context
from aiocoll.testing import Ranks, local_groups


def routes(hosts):
    from aiocoll_ucc import _network

    context = Context(rank=0, world_size=2, hosts=hosts, address="127.0.0.1", exchange=None)
    return _network.routes(context, (1, 22))


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("all", "^cma,knem,xpmem,posix"),
        ("^tcp,cma", "^tcp,cma,knem,xpmem,posix"),
        ("rc,sm,self", "rc,sysv,self"),
        ("tcp,posix,sysv,knem", "tcp,sysv"),
    ],
)
def test_transports_that_outlive_a_failed_call_are_never_used(given, used, monkeypatch):
    monkeypatch.setenv("UCX_TLS", given)
    assert routes([b"a", b"a"])["UCX_TLS"] == used


def test_rdma_ports_that_are_active_and_can_be_opened_join_the_one_interface(tmp_path, monkeypatch):
    from aiocoll_ucc import _network

    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    monkeypatch.setattr(_network, "_RDMA_PORTS", tmp_path)
    monkeypatch.setattr(_network, "_RDMA_FILES", tmp_path)
    for device, port, state in (0, 1, "1: DOWN"), (0, 2, "4: ACTIVE"), (1, 1, "4: ACTIVE"):
        folder = tmp_path / f"mlx5_{device}"
        (folder / f"device/infiniband_verbs/uverbs{device}").mkdir(parents=True, exist_ok=True)
        (folder / f"ports/{port}").mkdir(parents=True)
        (folder / f"ports/{port}/state").write_text(f"{state}\n")
    (tmp_path / "uverbs0").touch()
    assert routes([b"a", b"b"])["UCX_NET_DEVICES"] == "lo,mlx5_0:2"
    assert routes([b"a", b"a"])["UCX_NET_DEVICES"] == "lo"
    monkeypatch.setenv("UCX_NET_DEVICES", "eth1")
    assert "UCX_NET_DEVICES" not in routes([b"a", b"b"])


def test_only_the_owner_can_attach_the_shared_memory():
    backends = open_backends(2)
    rows = [row.split() for row in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    for backend in backends:
        backend.close()
    assert {row[2][-3:] for row in rows if int(row[4]) == os.getpid()} == {"600"}


def test_groups_that_close_together_share_one_listing_of_the_sockets(monkeypatch):
    from aiocoll_ucc import _sockets

    opened, listings = [local_groups(2, backend="ucc").wait() for _ in range(3)], []
    monkeypatch.setattr(_sockets, "_index", _sockets._ConnectionIndex())
    monkeypatch.setattr(_sockets, "open_descriptors", lambda: listings.append(1) or [])
    for closing in [group.close() for groups in opened for group in groups]:
        closing.wait(60)
    assert len(listings) <= 1


@pytest.mark.parametrize("flags", [b"\x00", b"\x02"], ids=["plain", "as in UCX 1.20"])
def test_random_bytes_in_a_workers_address_do_not_hide_its_port(monkeypatch, flags):
    from aiocoll_ucc._worker import Worker

    def misleading(worker, address=Worker.address):
        """Give the device as an IPv4 address, after bytes that look like the mark for ``::1``."""
        device = b"\x01\x0a...." + flags + b"\x02" + socket.inet_aton("127.0.0.1")
        return re.sub(rb"(?s)[\x01\x03]\x02.{8,16}(?=\xcf\x19)", device, address(worker))

    monkeypatch.setattr(Worker, "address", misleading)
    backends = open_backends(2)
    for backend in backends:
        backend.close()
    assert [ip for ip, _ in team_of(backends[0])._ends] == ["127.0.0.1"] * 2


def gets_in(address):
    try:
        with socket.create_connection(address, 0.3) as connection:
            connection.sendall(os.urandom(4096))
    except TimeoutError:
        return False
    return True


def be_a_rank_or_a_stranger(meet_all):
    """The third process has no part in the group."""
    from aiocoll_ucc import _sockets

    if (rank := int(os.environ["AIOCOLL_RANK"])) == 2:
        return [gets_in(tuple(address)) for address in Ranks.hear("ports")]
    made, make = [], _sockets.Listeners
    _sockets.Listeners = lambda data: made.append(make(data)) or made[-1]
    if not meet_all:
        from aiocoll_ucc._team import Team

        Team.note_success = lambda team, call: None
    with aiocoll.join(rank=rank, world_size=2, backend="ucc") as group:
        Ranks.report("ports", made[0].addresses)
        Ranks.hear("go on")
        return group.allreduce(np.ones(2**18)).wait().min()


@pytest.mark.parametrize(
    ("meet_all", "host", "ipv6"),
    [(True, 1, False), (False, 2, False), (False, 2, True)],
    ids=["from-a-ranks-host", "from-another-host", "ipv6"],
)
@pytest.mark.usefixtures("forked_ranks")
def test_a_stranger_cannot_connect(meet_all, host, ipv6):
    """Until all ranks have met, as they may never in a large group, their hosts can."""
    with Hosts(3) as hosts:
        env = hosts.meeting(ipv6)
        with hosts.ranks(be_a_rank_or_a_stranger, [0, 1, host], meet_all, env=env) as job:
            job.tell("ports", [each for ports in job.expect("ports", [0, 1]) for each in ports])
            assert job.results([2]) == [[False, False]]
            job.tell("go on")
            assert job.results([0, 1]) == [2, 2]


def alltoalls_of_nearly_one_size():
    with local_groups(2, backend="ucc") as groups:
        return [
            each.wait().sum()
            for count in (32, 40)
            for each in [group.alltoall(np.ones((2, count), "int32")) for group in groups]
        ]


def test_a_rank_is_let_in_at_its_own_port_whatever_came_before():
    """Left to itself, UCC would send to its own rank only for the second size."""
    env = {"UCX_TLS": "tcp,self", "AIOCOLL_BYPASS": "0"}
    assert Ranks.run(alltoalls_of_nearly_one_size, 1, env=env, timeout=120) == [[64, 64, 80, 80]]
