"""One subscriber that is slow, stuck or out of date, beside others that are not."""

import time
from contextlib import ExitStack

import pytest
from internals.faults import before, block_thread
from internals.limits import set_limits, small_buckets
from sync_rig import LARGE, SMALL, check, entered, state, subscriber

import aiocoll
from aiocoll import lowlevel
from aiocoll.testing import local_groups
from aiocoll.weights import Publisher


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def address():
    with lowlevel.reserve_address(None) as address, small_buckets():
        yield address


@pytest.fixture
def publisher(address):
    with Publisher("policy", address=address, timeout=30) as publisher:
        yield publisher


@pytest.mark.anyio
async def test_a_rank_that_runs_no_python_counts_as_frozen(address, publisher, monkeypatch, caplog):
    """As when it holds the GIL: its heartbeats go on."""
    set_limits(monkeypatch, tick_seconds=0.05)
    async with (
        local_groups(2, "replica") as groups,
        entered(*(subscriber(address, group=group) for group in groups)) as ranks,
    ):
        await publisher.wait_subscribers()
        resume = block_thread(ranks[1])
        try:
            assert await publisher.publish(state(1), version=1) == []
        finally:
            resume.set()
        assert "did not get version 1: it has not answered for 0.5 s" in caplog.text
        monkeypatch.undo()
        await publisher.wait_subscribers()
        assert await publisher.publish(state(2), version=2) == list(groups[0].labels)


def test_a_long_bucketing_does_not_count_as_frozen(address, publisher, monkeypatch):
    before(monkeypatch, "bucketing for a subscriber", lambda *_: time.sleep(0.8))
    set_limits(monkeypatch, tick_seconds=0.06)
    with subscriber(address, label="server"):
        publisher.wait_subscribers().wait()
        assert publisher.publish(state(1), version=1).wait() == ["server"]


@pytest.mark.anyio
async def test_a_slow_stream_does_not_set_the_pace_of_whole_updates(address, monkeypatch):
    set_limits(monkeypatch, longest_stall_seconds=30)
    set_limits(monkeypatch, consumer_seconds=5)
    # Too large for an engine to hold for a receiver that is not ready.
    shapes = {f"layer{n}": (256, 256) for n in range(64)}
    async with (
        Publisher("policy", address=address) as publisher,
        subscriber(address, shapes) as whole,
        subscriber(address, shapes) as streaming,
    ):
        stream = streaming.stream()
        await publisher.wait_subscribers(2)
        pending = publisher.publish(state(1, shapes), version=1)
        unread = await anext(stream)
        check(1, (await anext(whole)).state, shapes)
        check(1, {name: array async for name, array in unread}, shapes)
        assert len(await pending) == 2


def test_a_stream_that_is_still_being_read_gets_the_last_version(address, publisher, monkeypatch):
    shapes = {f"bias{n}": (5,) for n in range(40)}
    with subscriber(address, shapes, label="server") as updates:
        stream = updates.stream()
        publisher.wait_subscribers().wait()
        pending = publisher.publish(state(1, shapes), version=1)
        first = next(stream)
        pending.wait()
        set_limits(monkeypatch, longest_stall_seconds=0.5)
        pending = publisher.publish(state(2, shapes), version=2)
        for _ in first:
            time.sleep(0.02)
        assert not pending.done()
        check(2, dict(next(stream)), shapes)
        assert pending.wait() == ["server"]


def test_a_subscriber_of_the_old_shapes_does_not_stop_one_of_the_new(address, publisher):
    grown = {**SMALL, "bias": (6,)}
    with subscriber(address, label="old") as old:
        publisher.wait_subscribers().wait()
        publisher.publish(state(1), version=1).wait()
        held = next(old)
        with subscriber(address, grown, label="new") as new:
            publisher.wait_subscribers(2).wait()
            assert publisher.publish(state(2, grown), version=2).wait() == ["new"]
            check(2, next(new).state, grown)
        with pytest.raises(aiocoll.MismatchError, match="'bias'"):
            next(old)
        check(1, held.state)


def test_a_version_that_only_some_got_cannot_be_gone_back_from(address, publisher, monkeypatch):
    def pack(snapshot, bucket, buffer):
        if any(piece.item.source == "layer0" for piece in bucket.pieces):
            raise MemoryError

    before(monkeypatch, "packing a bucket", pack)
    with ExitStack() as stack:
        small, _ = (stack.enter_context(subscriber(address, each)) for each in (SMALL, LARGE))
        publisher.wait_subscribers(2).wait()
        with pytest.raises(MemoryError):
            publisher.publish(state(5, LARGE), version=5).wait()
        assert next(small).version == 5
        monkeypatch.undo()
        with pytest.raises(ValueError, match="goes backwards"):
            publisher.publish(state(4, LARGE), version=4).wait()
