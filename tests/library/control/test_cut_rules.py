"""When a route counts as cut, and whom a vote then drops, with no network."""

import asyncio
from unittest import mock

import pytest

from aiocoll._control.membership.vote import Proposal, choose_dropped
from aiocoll._control.transport.address import Address
from aiocoll._log import tcp
from aiocoll._log.paths import Paths


@pytest.mark.parametrize(
    ("answered", "retries", "allowance", "moves", "due"),
    [
        pytest.param(False, 1, 0, False, 8, id="cut"),
        pytest.param(False, 1, 2.5, False, 20, id="cut behind a long queue"),
        pytest.param(False, 1, 0, True, None, id="slow"),
        pytest.param(True, 1, 0, False, None, id="late receiver"),
        pytest.param(True, 4, 0, False, 12, id="firewall"),
    ],
)
def test_the_step_at_which_a_route_counts_as_cut(answered, retries, allowance, moves, due):
    addresses = [Address("tcp", f"10.213.0.{host + 1}", 1) for host in range(2)]
    control = mock.Mock(rank=0, size=2, hosts=[b"0", b"1"], gone=())
    control.listens_at = addresses.__getitem__
    paths, steps, cuts = Paths(control, heartbeat_timeout=1), [], []
    paths.on_cut = lambda host: cuts.append((host, len(steps)))

    def connections():
        route, carried = tcp.Route(addresses[0].host, addresses[1].host), moves * len(steps)
        return {3: tcp.Connection(route, 1, carried, True, retries, 100, allowance)}

    async def take_a_step(seconds):
        steps.append(seconds)
        if len(steps) < 30:
            paths.watch()

    async def watch():
        paths.watch()
        await paths._watching

    with (
        mock.patch.multiple(tcp.Probes, send=mock.DEFAULT, answered=lambda _: answered),
        mock.patch.object(tcp, "connections", connections),
        mock.patch("aiocoll._log.paths.asyncio", wraps=asyncio, sleep=take_a_step),
    ):
        asyncio.run(watch())
    assert cuts[:1] == ([(1, due)] if due else [])


@pytest.mark.parametrize(
    ("placement", "cuts", "dropped"),
    [
        ([0, 1, 2], [], []),
        ([0, 1, 2], [(1, 2)], [2]),
        ([0, 1, 2], [(2, 1)], [2]),
        ([0, 1, 2], [(1, 7)], []),  # A host that has no survivors.
        ([0, 1, 2, 2], [(1, 2)], [1]),
        ([0, 1, 2, 3], [(1, 0), (2, 0)], [0]),
        ([0, 0, 0, 3, 4], [(3, 0), (4, 0)], [3, 4]),
        ([0, 1, 2, 3, 4], [(0, 1), (1, 2), (2, 3), (3, 4)], [1, 3]),
        (range(200), [(5, other) for other in range(6, 200)] + [(1, 2)], [2, 5]),
        (range(200), [(a, b) for a in range(30) for b in range(30, 200)], range(30)),
    ],
)
def test_the_vote_drops_the_fewest_ranks(placement, cuts, dropped):
    proposals = {
        rank: Proposal("", b"", 0, 0, 1, host, tuple(b for a, b in cuts if a == host))
        for rank, host in enumerate(placement)
    }
    assert list(choose_dropped(proposals)) == list(dropped)
