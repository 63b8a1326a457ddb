"""What only a large group meets, shown with its roster and one or two of its ranks."""

import asyncio
import socket
import time

import pytest
from control_helpers import Recorder, close, form, join, on_reactor, soon
from ports import free_address

from aiocoll import GroupClosedError, RendezvousError
from aiocoll._backends.proof import pairs_of
from aiocoll._control import ControlChannel, joining, parse_address
from aiocoll._control.membership import pacing
from aiocoll._control.membership.exchange import Gatherer
from aiocoll._control.rendezvous.client import RendezvousClient
from aiocoll._control.rendezvous.client_connection import ClientConnection
from aiocoll._control.rendezvous.locator import Locator
from aiocoll._control.transport import messages as msg
from aiocoll._control.transport import network
from aiocoll._control.transport.connections import Connections
from aiocoll._control.transport.silence import is_measurable
from aiocoll._control.transport.sockets import Listener, Options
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
        channels = [ControlChannel("g", 1, roster, Connections(options, own))]
        heard = Recorder(channels[0])
        try:
            await asyncio.sleep(0.75)
            assert heard.events.empty()
            if frozen:
                assert await heard.take() == [("peers_lost", [0])]
            else:
                hubs = Connections(options, Listener(backlog, options))
                channels.append(ControlChannel("g", 0, roster, hubs))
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
    call = ClientConnection(await locator.current(), None)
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


@pytest.fixture
def patient_hub(monkeypatch):
    """Four ranks count as a large group, whose hub waits until all its spokes have gone."""
    monkeypatch.setattr(pacing, "_RANKS_PER_STEP", 1e-4)
    monkeypatch.setattr(pacing, "_LONGEST_LINGER", 60)


@on_reactor
async def test_ranks_that_close_after_their_hub_need_no_news_and_no_other_hub(patient_hub):
    hub, *spokes = await form(4, heartbeat=240)
    heard = Recorder(spokes[-1])
    closing = asyncio.ensure_future(hub.close())
    for spoke in spokes:
        await spoke.close()
    await closing
    assert heard.events.empty()


@on_reactor
async def test_a_hub_that_waits_to_close_still_names_a_loss(patient_hub):
    hub, closed, lost, last = await form(4, heartbeat=240)
    heard = Recorder(last)
    closing = asyncio.ensure_future(hub.close())
    await closed.close()
    await lost.close(clean=False)
    assert await heard.take(2) == [("peer_closed", 1), ("peers_lost", [2])]
    await last.close()
    await closing


@pytest.mark.parametrize("call", ["exchange", "shrink"])
@on_reactor
async def test_a_hub_that_closes_in_the_middle_of_a_call_does_not_wait(patient_hub, call):
    hub, *spokes = await form(4, heartbeat=240)
    arguments = ("tag", b"") if call == "exchange" else (None, soon())
    pending = asyncio.ensure_future(getattr(hub, call)(*arguments))
    await asyncio.sleep(0)
    await hub.close()
    with pytest.raises(GroupClosedError):
        await pending
    await close(*spokes)


@pytest.mark.parametrize("bound", ["_RANKS_PER_STEP", "_LONGEST_LINGER"])
@on_reactor
async def test_a_hub_does_not_wait_for_spokes_that_stay(patient_hub, monkeypatch, bound):
    monkeypatch.setattr(pacing, bound, 0.1)
    hub, closed, *staying = await form(4, heartbeat=240)
    heard = Recorder(staying[-1])
    await close(hub, closed)
    events = []
    while ("hub_changed", 2) not in events:
        events += await heard.take()
    departures = [event for event in events if event[0] != "hub_changed"]
    assert sorted(departures) == [("peer_closed", 0), ("peer_closed", 1)]
    await close(*staying)


def test_a_result_holds_equal_parts_once():
    gatherer, usual = Gatherer(1024, ()), bytes(1000)
    parts = [b"other" if rank == 7 else usual for rank in range(1024)]
    for rank, part in enumerate(parts):
        gatherer.add(msg.Part(("tag", 0), rank, part, 0))
    frame = msg.encode(gatherer.decide(("tag", 0), ())[1])
    assert len(frame) < 4000
    assert msg.decode(frame).parts == parts


def test_a_subgroup_takes_its_own_ranks_from_the_roster():
    members = [msg.Member(b"ip%d" % (r // 2), r, b"host", b"offer%d" % r) for r in range(6)]
    chosen = msg.Roster.pack("id", members).select("new", [5, 0, 4])
    expected = [members[rank] for rank in (5, 0, 4)]
    assert chosen == msg.Roster.pack("new", expected)


@pytest.mark.parametrize("size", [2, 3, 16, 17, 1024])
def test_the_messages_that_test_a_backend_join_all_ranks_are_few_and_cannot_deadlock(size):
    queues = [pairs_of(rank, size) for rank in range(size)]
    pairs = {pair for each in queues for pair in each}
    assert {(rank, (rank + 1) % size) for rank in range(size)} <= pairs
    assert len(pairs) == size * (size - 1 if size <= 16 else 2)
    steps = 0
    while any(queues):  # As an engine would run them that blocks in each until its peer is there.
        heads = [each[0] if each else None for each in queues]
        ready = [r for r, p in enumerate(heads) if p and heads[p[0]] == heads[p[1]]]
        assert ready
        for rank in ready:
            queues[rank].pop(0)
        steps += 1
    assert steps <= (4 * size if size <= 16 else 6)
