import asyncio
import os
import random

import pytest
from control_helpers import Recorder, close, form, gather_ranks, join, on_reactor, soon
from ports import free_address

from aiocoll import GroupClosedError, PeerLostError


@on_reactor
async def test_exchanges_pair_by_tag_and_use():
    channels = await form(2)
    calls = [(0, "a", b"1"), (0, "a", b"2"), (0, "b", b"3")]
    calls += [(1, "b", b"z"), (1, "a", b"x"), (1, "a", b"y")]
    results = await asyncio.gather(
        *(channels[rank].exchange(tag, data) for rank, tag, data in calls)
    )
    assert [b"".join(parts) for parts in results] == [b"1x", b"2y", b"3z", b"3z", b"1x", b"2y"]
    await close(*channels)


@on_reactor
async def test_a_close_fails_the_exchanges_on_both_sides():
    channels = await form(2)
    here = asyncio.ensure_future(channels[1].exchange("here", b""))
    there = asyncio.ensure_future(channels[0].exchange("there", b""))
    await channels[1].close()
    with pytest.raises(GroupClosedError):
        await here
    with pytest.raises(GroupClosedError):
        await channels[1].exchange("later", b"")
    with pytest.raises(PeerLostError) as caught:
        await there
    assert caught.value.ranks == (1,)
    await close(*channels)


@on_reactor
async def test_floods_arrive_whole_and_in_order_before_the_close():
    channels = await form(3)
    payloads = [str(i).encode() for i in range(3000)] + [b"", bytes(4 * 2**20)]
    hub = Recorder(channels[0])
    for payload in payloads:
        channels[2].send_to_hub(payload)
    await channels[2].close()
    expected = [("from_rank", 2, payload) for payload in payloads] + [("peer_closed", 2)]
    assert await hub.take(len(expected)) == expected

    for payload in payloads:
        channels[0].send_from_hub([1, 2], payload)
    await channels[0].close()
    expected = [("peer_closed", 2)] + [("from_hub", payload) for payload in payloads]
    expected += [("peer_closed", 0), ("hub_changed", 1)]
    assert await Recorder(channels[1]).take(len(expected)) == expected
    await close(*channels)


@on_reactor
async def test_the_next_rank_takes_over_from_an_aborted_hub():
    channels = await form(3)
    successor, spoke = Recorder(channels[1]), Recorder(channels[2])
    await channels[0].close(clean=False)
    for recorder in (successor, spoke):
        assert await recorder.take(2) == [("peers_lost", [0]), ("hub_changed", 1)]
    channels[1].send_to_hub(b"self")
    assert successor.events.empty()
    channels[2].send_to_hub(b"spoke")
    assert await successor.take(2) == [("from_rank", 1, b"self"), ("from_rank", 2, b"spoke")]
    await close(*channels)


@on_reactor
async def test_ranks_that_close_together_are_never_reported_lost():
    for survivor in range(6):
        channels = await form(6)
        recorder = Recorder(channels[survivor])
        await close(*channels[:survivor], *channels[survivor + 1 :])
        closed = set()
        while len(closed) < 5:
            [(name, rank)] = await recorder.take()
            assert name in ("peer_closed", "hub_changed")
            if name == "peer_closed":
                closed.add(rank)
        await close(*channels)


@on_reactor
async def test_split_orders_ranks_and_outlives_its_parent():
    channels = await form(6)
    choices = [(1, 2**70), (1, -1), ("1", None), (None, None), (1, -1), (1, None)]
    splits = await asyncio.gather(
        *(t.split(*c, soon()) for t, c in zip(channels, choices, strict=True))
    )
    await close(*channels)
    assert splits[3] is None
    alone, parents = splits[2]
    assert (alone.size, parents) == (1, [2])
    order = [1, 4, 5, 0]
    children = [splits[rank][0] for rank in order]
    assert all(splits[rank][1] == order for rank in order)
    assert [child.rank for child in children] == [0, 1, 2, 3]
    assert len({channel.id for channel in (channels[0], alone, *children)}) == 3
    assert await gather_ranks(children) == [[b"\0", b"\1", b"\2", b"\3"]] * 4
    await close(alone, *children)


@on_reactor
async def test_a_new_hub_accounts_for_many_spokes_that_left_with_the_old_one():
    channels = await form(50)
    recorder = Recorder(channels[1])
    await close(channels[0], *channels[2:])
    events = await recorder.take(50)
    assert sorted(events) == [("hub_changed", 1)] + [("peer_closed", r) for r in (0, *range(2, 50))]
    await close(*channels)


@on_reactor
async def test_messages_longer_than_a_frame_arrive_whole():
    channels = await form(2, offer=bytes(200_000))
    assert channels[1].offers == (bytes(200_000),) * 2
    for size in (*range(2**16 - 32, 2**16 + 1), 2**23):
        parts = [random.Random(channel.rank).randbytes(size) for channel in channels]
        exchanges = (channel.exchange("long", parts[channel.rank]) for channel in channels)
        assert await asyncio.gather(*exchanges) == [parts] * 2
    await close(*channels)


@on_reactor
async def test_each_rank_gets_every_offer_and_all_know_one_id_that_no_other_group_has():
    address, ids = free_address(), set()
    for _ in range(2):
        offers = b"own", b"same", b"same"
        channels = await asyncio.gather(*(join(address, r, 3, offer=offers[r]) for r in range(3)))
        assert {(each.offers, each.local_address) for each in channels} == {(offers, "127.0.0.1")}
        ids |= {each.id for each in channels}
        await close(*channels)
    assert len(ids) == 2


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
@on_reactor
async def test_descriptors_are_all_returned_and_a_group_of_one_opens_none():
    async def descriptors():
        await asyncio.sleep(0.2)  # libzmq closes them on its own thread.
        return len(os.listdir("/proc/self/fd"))

    address = free_address()
    await close(*await form(3, address))
    before = await descriptors()
    for _ in range(20):
        await close(*await form(3, address))
    alone = await join(address, 0, 1)
    assert await alone.exchange("tag", b"x") == [b"x"]
    assert await descriptors() <= before
    await alone.close()
