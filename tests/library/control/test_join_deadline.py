"""Every kind of `Join` ends at `join_timeout`, counted from the call."""

import asyncio
import threading
import time
from contextlib import ExitStack

import pytest
from aiocoll_zmq import ZmqBackend
from internals.faults import before
from ports import free_address

import aiocoll
from aiocoll._control import ControlChannel
from aiocoll._runtime import lifecycle
from aiocoll.testing import local_groups

pytestmark = pytest.mark.timeout(60)

# Far below every limit that a step has of its own.
PATIENCE = 10


def failure(join):
    with pytest.raises(aiocoll.CollectiveError) as caught:
        join.wait(PATIENCE)
    return caught.value


@pytest.fixture
def address():
    yield free_address()
    aiocoll.destroy_group().wait(PATIENCE)


@pytest.fixture
def hang():
    """A function that blocks until the test is over."""
    over = threading.Event()
    yield lambda *arguments, **options: over.wait()
    over.set()


def pair(address, timeouts):
    place = {"world_size": 2, "address": address}
    return [aiocoll.join(rank=r, join_timeout=t, **place) for r, t in enumerate(timeouts)]


def test_a_split_names_the_absent_rank_and_leaves_the_group_usable():
    with local_groups(2, join_timeout=1) as groups:
        for group in groups:
            error = failure(group.split(0))
            assert isinstance(error, aiocoll.WithdrawnError) and error.ranks == (1,)
        with ExitStack() as stack:
            assert all(map(stack.enter_context, [group.split(0) for group in groups]))


def test_a_split_names_a_rank_that_matched_and_then_stalled(monkeypatch, address):
    groups = [join.wait(PATIENCE) for join in pair(address, [1, 1])]
    split = ControlChannel.split

    async def stall(self, *arguments):
        await asyncio.sleep(2 * self.rank)
        return await split(self, *arguments)

    monkeypatch.setattr(ControlChannel, "split", stall)
    first, second = (group.split(0) for group in groups)
    assert "rank 1 did not finish" in str(failure(first))
    failure(second)


def test_the_time_spent_waiting_for_ranks_is_not_given_again(monkeypatch, address):
    deadlines, open_log = {}, lifecycle.open_log

    def note(control, name, deadline, *rest):
        deadlines[control.rank] = deadline
        return open_log(control, name, deadline, *rest)

    monkeypatch.setattr(lifecycle, "open_log", note)

    def check(*calls):
        joins, latest = [], []
        for call in calls:
            joins.append(call())
            latest.append(time.monotonic() + 100)
            time.sleep(0.05)
        groups = [join.wait(PATIENCE) for join in joins]
        assert all(deadlines.pop(rank) <= each for rank, each in enumerate(latest))
        return groups

    place = {"address": address, "join_timeout": 100}
    groups = check(*(lambda r=r: aiocoll.join(rank=r, world_size=2, **place) for r in range(2)))
    for part in check(*(lambda g=g: g.split(0) for g in groups)):
        part.abort()
    groups = check(*(group.shrink for group in groups))
    check(*(group.grow for group in groups), lambda: aiocoll.join_running(**place))


def test_a_backend_that_never_loads_ends_the_join(monkeypatch, hang):
    before(monkeypatch, "sharing memory", hang)
    error = failure(aiocoll.join_devices(["cpu", "cpu"], backend="shm", join_timeout=0.5))
    assert "did not end within join_timeout" in str(error)


def test_a_plugin_that_never_imports_ends_the_join(monkeypatch, hang):
    monkeypatch.setattr(ZmqBackend, "unavailable", hang)
    assert "loaded its backends" in str(failure(aiocoll.join(backend="zmq", join_timeout=0.1)))


def test_a_rank_does_not_wait_for_the_later_deadline_of_another(monkeypatch, address):
    open_log = lifecycle.open_log

    async def stall(control, *rest):
        if control.rank:
            await control.departure()
        return await open_log(control, *rest)

    monkeypatch.setattr(lifecycle, "open_log", stall)
    hasty, patient = pair(address, [1, 300])
    error = failure(hasty)
    assert isinstance(error, aiocoll.RendezvousError) and "rank 1 did not finish" in str(error)
    assert failure(patient).ranks == (0,)


def test_the_earliest_deadline_ends_a_grow_on_every_rank(address):
    groups = [join.wait(PATIENCE) for join in pair(address, [300, 1])]
    for error in map(failure, [group.grow() for group in groups]):
        assert isinstance(error, aiocoll.RendezvousError) and "0 of 1 newcomers" in str(error)
