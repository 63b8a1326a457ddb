"""Futures in asyncio's own functions."""

import asyncio
import threading

import numpy as np
import pytest
import uvloop
from ports import free_port
from waiting import piles_up, results

import aiocoll
from aiocoll.testing import local_groups


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def run(request):
    """Runs ``main(first, second)``. In debug mode, a loop refuses calls from other threads."""
    with (
        local_groups(2) as groups,
        asyncio.Runner(debug=True, loop_factory=request.param) as runner,
    ):
        yield lambda main: runner.run(asyncio.wait_for(main(*groups), 60))


def test_wait_and_its_relatives(run):
    async def main(first, second):
        early, late = (first.allreduce(np.ones(1), key=key) for key in "ab")
        assert await asyncio.wait([early, late], timeout=0.01) == (set(), {early, late})
        assert not await piles_up(lambda: asyncio.wait([early], timeout=0))
        threading.Timer(0.02, lambda: second.allreduce(np.ones(1), key="a").wait()).start()
        outcome = await asyncio.wait([early, late], return_when=asyncio.FIRST_COMPLETED)
        assert outcome == ({early}, {late}) and early.result() == 2

        bad = [first.allreduce(1, key="c"), second.barrier(key="c")]
        done, _ = await asyncio.wait([late, bad[0]], return_when=asyncio.FIRST_EXCEPTION)
        assert done == {bad[0]} and not bad[0].cancelled()
        errors = await asyncio.gather(*bad, return_exceptions=True)
        assert [type(error) for error in errors] == [aiocoll.MismatchError] * 2

        task = asyncio.ensure_future(asyncio.shield(second.allreduce(np.ones(1), key="b")))
        assert await asyncio.wait([late, task, early]) == ({late, task, early}, set())
        totals = asyncio.as_completed([group.allreduce(2) for group in (first, second)])
        assert [await total for total in totals] == [4, 4]

    run(main)


def test_cancelling_what_is_pending_loses_no_message(run):
    async def main(first, second):
        idle, raced, alone = second.recv_object(0, tag=1), second.recv_object(0), first.barrier()
        await asyncio.wait([idle, raced, alone], timeout=0)
        await first.send_object("kept", 1)
        while not raced.done():
            await asyncio.sleep(0.001)
        assert [future.cancel() for future in (idle, raced, alone)] == [True] * 3
        for future in idle, raced, alone, second.barrier():
            with pytest.raises(aiocoll.WithdrawnError):
                await future
        assert idle.cancelled() and raced.cancelled() and alone.cancelled()

        again = second.recv_object(0)
        await asyncio.wait([again])
        assert not again.cancel() and not again.cancelled() and again.result() == "kept"

    run(main)


def test_cancelling_a_wait_for_a_change_of_ranks_ends_only_that_wait():
    async def main(group, other):
        kept = group.wait_lost(), group.wait_joiners()
        waits = group.wait_lost(), group.wait_joiners(), group.wait_joiners(600)
        _, pending = await asyncio.wait(waits, timeout=0)
        assert [future.cancel() for future in pending] == [True] * 3
        errors = await asyncio.gather(*pending, return_exceptions=True)
        assert [type(error) for error in errors] == [aiocoll.WithdrawnError] * 3
        assert all(future.cancelled() for future in pending)
        other.close()
        assert await kept[0] == [1] and not kept[1].done()

    address = f"127.0.0.1:{free_port()}"
    groups = results([aiocoll.join("w", rank=r, world_size=2, address=address) for r in (0, 1)])
    try:
        asyncio.run(asyncio.wait_for(main(*groups), 20))
    finally:
        results([group.close() for group in groups])


def test_a_users_callback_does_not_wait_for_the_loop(run):
    async def main(first, second):
        called, removed = threading.Event(), []
        future = first.barrier()
        for callback in removed.append, removed.append, lambda _: called.set():
            future.add_done_callback(callback)
        assert [future.remove_done_callback(removed.append) for _ in range(2)] == [2, 0]
        second.barrier()
        assert called.wait(30) and not removed

    run(main)
