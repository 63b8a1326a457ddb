"""A group that formed on one host grows onto another. The hosts are network namespaces."""

import os
import time

import pytest
from hosts import Hosts

from aiocoll._control import JoinSpec, join_channel, join_running_channel, parse_address
from aiocoll._core import reactor

pytestmark = [pytest.mark.timeout(90), pytest.mark.usefixtures("forked_ranks")]

TOKEN = "0123456789abcdef" * 2


async def grow(name, size, inside, outside):
    rank = int(os.environ["AIOCOLL_RANK"])
    if rank == 2:
        spec = JoinSpec(name, 0, 1, parse_address(outside), TOKEN, 30, 10)
        channel = await join_running_channel(spec, b"")
    elif rank < size:
        spec = JoinSpec(name, rank, size, parse_address(inside), TOKEN, 30, 10)
        first = await join_channel(spec, b"")
        shrunk, _ = await first.shrink(None, time.monotonic() + 30)
        await first.close()
        channel, _ = await shrunk.grow(1, time.monotonic() + 30)
        await shrunk.close()
    else:
        return None
    ips = await channel.exchange("ips", channel.local_address.encode())
    await channel.close()
    return [ip.decode() for ip in ips]


def grow_each(cases):
    return [reactor.spawn(grow(f"g{n}", *case)).result() for n, case in enumerate(cases)]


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
