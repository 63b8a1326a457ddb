"""A shrink in which a host is left out, over real sockets."""

import asyncio

import pytest
from control_helpers import close, form, on_reactor, soon

from aiocoll import PeerLostError


@on_reactor
async def test_a_rank_that_is_left_out_is_refused_if_the_rest_die_before_they_vote():
    kept, dropped = await form(2)
    kept.hosts = dropped.hosts = b"first", b"second"
    kept._reconfiguration.advance = lambda parts: kept._state.leave(clean=False)
    shrinking = asyncio.ensure_future(kept.shrink(1, soon(), cut_off=[1]))
    with pytest.raises(PeerLostError, match="needs 1 ranks and found 0 of 2"):
        await dropped.shrink(1, soon())
    shrinking.cancel()
    await close(kept, dropped)
