"""A wait for a shrink or a grow that is cancelled when the call has just succeeded."""

import asyncio

import numpy as np
import pytest
from ports import free_address
from waiting import PATIENCE, assert_usable, failure, results

import aiocoll

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def address():
    yield free_address()
    aiocoll.destroy_group().wait(PATIENCE)


def form(address):
    return results(aiocoll.join(rank=rank, world_size=2, address=address) for rank in range(2))


@pytest.fixture(params=["shrink", "grow"])
def cancelled(request, address):
    """Rank 0's old group, its call, the join that it cancelled, and the others' new groups."""
    old, other = form(address)
    call = getattr(old, request.param)

    async def cancel_too_late():
        task = asyncio.ensure_future(join := call())
        await asyncio.sleep(0)
        others = [getattr(other, request.param)()]
        if request.param == "grow":
            others.append(aiocoll.join_running(address=address))
        join._outcome.wait(PATIENCE)  # This holds the loop, so the task has not heard.
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        return join, [each.wait(PATIENCE) for each in others]

    return old, call, *asyncio.run(cancel_too_late())


@pytest.mark.parametrize("way", ["call", "join", "get_group"])
def test_the_new_group_is_kept(cancelled, way):
    old, call, join, others = cancelled
    assert old.closed
    if way == "get_group":
        new = aiocoll.get_group(rank=0)
    else:
        new = (call() if way == "call" else join).wait(PATIENCE)
    old.close().wait(PATIENCE)
    sums = [group.allreduce(np.ones(1)) for group in (new, *others)]
    assert all(each.wait(PATIENCE) == new.world_size for each in sums)
    with pytest.raises(aiocoll.GroupClosedError):
        call()


@pytest.mark.parametrize("end", ["close", "abort"])
def test_a_group_that_nobody_took_ends_with_the_old_one(cancelled, end):
    old, _, _, others = cancelled
    getattr(old, end)()
    with pytest.raises(aiocoll.PeerLostError) as caught:
        others[0].barrier().wait(PATIENCE)
    assert caught.value.ranks == (0,)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("moment", ["vote", "result"])
def test_a_grow_that_is_cancelled_too_late_gives_the_others_answer_next(address, rank, moment):
    groups = form(address)
    driver = groups[rank]._runtime.control._reconfiguration
    owner, name = (driver._regroup, "_enter") if moment == "vote" else (driver, "finish")
    original = getattr(owner, name)

    def cancel_after(*arguments):
        original(*arguments)
        if moment == "result" or arguments[0] == "vote":
            delattr(owner, name)
            driver._regroup.abandon()  # The result cannot overtake the cancellation.
            cancelled._task.cancel()

    setattr(owner, name, cancel_after)
    cancelled = groups[rank].grow(None)
    assert groups[1 - rank].grow(None).wait(PATIENCE) is groups[1 - rank]
    assert "given up" in str(failure(cancelled))
    assert groups[rank].grow(None).wait(PATIENCE) is groups[rank]
    late = aiocoll.join_running(address=address)
    assert groups[0].wait_joiners().wait(PATIENCE) == 1
    assert_usable(results([*(group.grow(None) for group in groups), late]))
