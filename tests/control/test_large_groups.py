"""What only a large group meets, shown with its roster and one or two of its ranks."""

import asyncio
import socket
import time

import pytest
from control_helpers import Recorder, close, free_address, join, on_reactor

from aiocoll._control import ControlChannel, joining, parse_address
from aiocoll._control.rendezvous.calls import Call
from aiocoll._control.rendezvous.client import RendezvousClient
from aiocoll._control.rendezvous.locator import Locator
from aiocoll._control.transport import messages as msg
from aiocoll._control.transport import network
from aiocoll._control.transport.silence import is_measurable
from aiocoll._control.transport.sockets import Listener, Options
from aiocoll._core.errors import RendezvousError
from aiocoll._core.limits import MAX_RANKS


@pytest.mark.skipif(not is_measurable(), reason="this kernel does not say when data last came")
@pytest.mark.parametrize("frozen", [False, True])
@on_reactor
async def test_a_hub_gets_time_to_take_every_call_but_not_for_ever(frozen):
    options = Options(0.25, metered=True)
    with network.listen_tcp(network.LOOPBACK) as backlog, socket.socket() as refusing:
        refusing.bind((network.LOOPBACK, 0))
        own = Listener(network.listen_tcp(network.LOOPBACK), options)
        ports = [backlog.getsockname()[1], own.address.port, *[refusing.getsockname()[1]] * 2046]
        roster = msg.Roster.pack("id", [msg.Member(b"127.0.0.1", it, b"", b"") for it in ports])
        channels = [ControlChannel("g", 1, roster, options, own)]
        heard = Recorder(channels[0])
        try:
            await asyncio.sleep(0.75)
            assert heard.events.empty()
            if frozen:
                assert await heard.take() == [("peers_lost", [0])]
            else:
                channels.append(ControlChannel("g", 0, roster, options, Listener(backlog, options)))
                await channels[0].connected()
                assert heard.events.empty()
        finally:
            await close(*channels)


@on_reactor
async def test_rank_0_gives_a_rendezvous_time_to_take_every_call(monkeypatch):
    monkeypatch.setattr(joining, "_OCCUPANT_PATIENCE", 0.15)
    with network.listen_tcp(network.LOOPBACK) as backlog:
        began = time.monotonic()
        with pytest.raises(RendezvousError, match="does not answer as a rendezvous"):
            await join(f"127.0.0.1:{backlog.getsockname()[1]}", 0, MAX_RANKS)
        assert time.monotonic() - began > 2


@on_reactor
async def test_the_largest_group_is_listed_though_its_ranks_differ_in_everything():
    members = [
        msg.Member(b"%039d" % rank, 60000, b"%08d" % rank, b"%0400d" % rank, b"%032d" % rank)
        for rank in range(MAX_RANKS)
    ]
    roster, locator = msg.Roster.pack("id", members), Locator(parse_address(free_address()), None)
    client = RendezvousClient("g", locator, hosting=True)
    client.advertise(roster, dict.fromkeys(range(1, MAX_RANKS), True))
    call = Call(await locator.current(), None)
    try:
        async with asyncio.timeout(5):
            while not (overview := await call.ask(msg.StatusQuery())) or not overview.live:
                await asyncio.sleep(0.05)
    finally:
        call.hang_up()
        await client.close()
    (listed,) = overview.live
    assert (listed.roster.ips, listed.roster.secrets) == (roster.ips, roster.secrets)
    assert roster.unpack() == members
