"""How long a frozen rank holds a caller that has given up."""

import asyncio
import os
import time

import numpy as np
import psutil
import pytest
from internals import FOR_GOOD
from internals.faults import log_over_network
from waiting import eventually

import aiocoll
from aiocoll.testing import Ranks

pytestmark = pytest.mark.usefixtures("forked_ranks")

HEARTBEAT = 1.0


async def give_up_in_every_way(backend, frozen):
    """The frozen rank has made its calls, so they match unless it is the sequencer."""

    def start(group, **options):
        return group.allreduce(np.zeros(2**18), **options)

    async def cancelled_scope():
        async with asyncio.timeout(0.01), group.scope("cancelled") as scope:
            await start(scope)

    async def late_scope():
        async with group.scope("late", timeout=HEARTBEAT / 2) as scope:
            await start(scope)

    log_over_network(FOR_GOOD, when=lambda: backend != "shm")
    async with aiocoll.join(backend=backend, heartbeat_timeout=HEARTBEAT) as group:
        if int(os.environ["AIOCOLL_RANK"]) == frozen:
            with group.scope("cancelled") as first, group.scope("late") as second:
                for each in first, second, group, group:
                    start(each)
                await group.barrier(key="made")
                Ranks.report("ready")
                return Ranks.hear("never")
        await group.barrier(key="made")
        Ranks.report("ready")
        Ranks.hear("frozen")
        began, pending = time.monotonic(), start(group)
        for future in pending, group.recv(frozen):
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.01):
                    await future
        assert not pending.done()
        late = start(group, timeout=0.01)
        ways = cancelled_scope(), late_scope(), late, pending
        cancelled, *errors = await asyncio.gather(*ways, return_exceptions=True)
        assert type(cancelled) is TimeoutError
        for error in errors:
            assert isinstance(error, aiocoll.PeerLostError) and error.ranks == (frozen,), error
        return time.monotonic() - began


@pytest.mark.parametrize(
    ("backend", "frozen"), [("zmq", 0), ("zmq", 1), ("shm", 1)], ids=["sequencer", "engine", "shm"]
)
def test_a_cancelled_wait_ends_at_once_and_all_else_when_the_rank_is_lost(backend, frozen):
    with Ranks(give_up_in_every_way, 2, backend, frozen) as job:
        job.expect("ready")
        job.stop(frozen)
        assert eventually(lambda: psutil.Process(job.processes[frozen].pid).status() == "stopped")
        job.tell("frozen")
        (seconds,) = job.results([1 - frozen])
        assert seconds < HEARTBEAT + 5
