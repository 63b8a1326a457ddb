"""A group that formed on one host grows onto another. The hosts are network namespaces."""

import os

import pytest
from hosts import Hosts
from own_addresses import noted_addresses

import aiocoll

pytestmark = [pytest.mark.timeout(90), pytest.mark.usefixtures("forked_ranks")]

TOKEN = "0123456789abcdef" * 2


def grow(name, size, inside, outside):
    rank, options = int(os.environ["AIOCOLL_RANK"]), {"token": TOKEN, "backend": "zmq"}
    with noted_addresses() as addresses_of:
        if rank == 2:
            joining = aiocoll.join_running(name, address=outside, **options)
        elif rank < size:
            first = aiocoll.join(name, rank=rank, world_size=size, address=inside, **options)
            joining = first.wait().shrink().wait().grow()
        else:
            return None
        with joining as group:
            return addresses_of(group)


def grow_each(cases):
    return [grow(f"g{n}", *case) for n, case in enumerate(cases)]


def test_ranks_that_met_on_loopback_get_an_address_that_the_newcomer_reaches(tmp_path):
    with Hosts(2) as hosts:
        near, far = hosts.ips
        cases = [
            (2, "0.0.0.0:7001", f"{near}:7001"),
            (2, f"file://{tmp_path}/a", f"file://{tmp_path}/a"),
            (1, "0.0.0.0:7002", f"{near}:7002"),
            (1, f"{near}:7003", f"{near}:7003"),
        ]
        with hosts.ranks(grow_each, [0, 0, 1], cases) as job:
            first, _, newcomer = job.results()
    assert first == newcomer == [[near, near, far]] * 2 + [[near, far]] * 2
