"""Groups in which the ranks that are left are no majority of those that it began with."""

import asyncio

import pytest
from control_helpers import close, form, on_reactor, soon
from ports import free_address

from aiocoll import RendezvousError
from aiocoll._control import JoinSpec, join_running_channel, parse_address
from aiocoll._control.rendezvous.locator import Locator

pytestmark = pytest.mark.timeout(90)


@pytest.mark.parametrize("closing", [(0, 1), (0, 2), (2, 0), (0, 1, 2), (3, 1, 0), (0, 2, 3)])
@on_reactor
async def test_ranks_of_other_hosts_that_close_with_the_hub_do_not_count(closing):
    channels = await form(len(closing) + 1)
    for channel in channels:
        channel.hosts = [bytes([rank]) for rank in range(channel.size)]
        channel._state.shares_host = lambda rank: False
    await close(*(channels[rank] for rank in closing))
    (last,) = (channel for channel in channels if channel.rank not in closing)
    try:
        alone, parents = await last.shrink(None, soon())
        await alone.close()
    finally:
        await last.close()
    assert parents == [last.rank]


@on_reactor
async def test_two_halves_that_each_have_a_rendezvous_do_not_both_replace_the_other():
    first = free_address()
    # As when a name leads to another host on one side of a partition.
    addresses = first, first.replace("127.0.0.1", "127.0.0.2")
    channels, calls, newcomers = await form(2, first), [], []
    channels[1]._rendezvous.locator = Locator(parse_address(addresses[1]), None)
    for channel, address in zip(channels, addresses, strict=True):
        channel._state.drop_out = lambda: None  # Neither hears that it was given up.
        channel.keep_only([channel.rank])
        spec = JoinSpec("g", 0, 1, parse_address(address), None, 20, 10)
        newcomers.append(asyncio.ensure_future(join_running_channel(spec, b"")))
        calls.append(channel.grow("vacant", soon()))
    stayed, moved = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(moved, RendezvousError) and "min_size" in str(moved)
    insisted = await channels[1].grow("vacant", soon(), min_size=1)
    assert (stayed[1], insisted[1]) == ([0, None], [None, 1])
    await close(stayed[0], insisted[0], *await asyncio.gather(*newcomers), *channels)
