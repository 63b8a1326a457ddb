"""Publishers and subscribers that share this process."""

import gc
import logging
import operator
import threading
import time
from contextlib import ExitStack

import anyio
import numpy as np
import psutil
import pytest
from internals.faults import before
from internals.limits import set_limits, small_buckets
from internals.probes import groups_that_are_open, tasks_and_waits
from sync_rig import LARGE, SMALL, check, entered, gather, state, subscriber
from waiting import piles_up

import aiocoll
from aiocoll import lowlevel
from aiocoll.testing import local_groups
from aiocoll.weights import Publisher, Shard, Subscriber

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def address(caplog):
    at_first = groups_that_are_open()
    with lowlevel.reserve_address(None) as address, small_buckets():
        yield address
    gc.collect(1)
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]
    assert groups_that_are_open() <= at_first


def replica(address, groups):
    likes = [state(0, SMALL, group.rank, len(groups), 1) for group in groups]
    return [
        Subscriber("policy", address=address, like=like, group=group)
        for like, group in zip(likes, groups, strict=True)
    ]


def trainers(address, groups):
    return [Publisher("policy", address=address, group=group) for group in groups]


async def publish(publishers, version):
    size = len(publishers)
    return await gather(
        *(
            each.publish(state(version, SMALL, rank, size), version=version)
            for rank, each in enumerate(publishers)
        )
    )


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_sharded_parties_with_groups_that_stay_the_users(address):
    async with (
        local_groups(2, "trainers", check=False, op_timeout=0.01) as ours,
        local_groups(3, "replica") as theirs,
        entered(*replica(address, theirs)) as ranks,
        subscriber(address, label="alone") as single,
        entered(*trainers(address, ours)) as publishers,
    ):
        pending = theirs[0].allreduce(np.ones(1))
        for each in publishers:
            labels = await each.wait_subscribers(2)
            assert sorted(labels) == sorted([*theirs[0].labels, "alone"])
        first, second = await publish(publishers, 1)
        assert first == second and sorted(first) == sorted(labels)
        held = await anext(single)

        # One rank asks early, and gives up. The others come when there are newer versions.
        with anyio.move_on_after(0.02) as scope:
            await anext(ranks[0])
        assert scope.cancelled_caught
        for version in 2, 3, 4:
            assert await publish(publishers, version) == [first, first]
        for rank, update in enumerate(await gather(*map(anext, ranks))):
            assert check(update.version, update.state, SMALL, rank, 3, 1) == 4
        assert check(held.version, held.state) == 1
        assert check(4, (await anext(single)).state)

        await gather(*(group.allreduce(np.ones(1)) for group in theirs[1:]))
        assert await pending == 3


def test_with_no_event_loop_and_a_successor(address):
    with subscriber(address, label="server") as updates:
        for version in 7, 3:
            with Publisher("policy", address=address) as publisher:
                publisher.wait_subscribers().wait()
                pending = publisher.publish(state(version), version=version)
            assert pending.result() == ["server"]
            update = next(iter(updates))
            assert check(update.version, update.state) == version
    assert list(updates) == []
    with pytest.raises(aiocoll.GroupClosedError, match="publisher 'policy' is closed"):
        publisher.publish(state(8), version=8).wait()


async def test_a_late_subscriber_starts_with_the_next_publish(address):
    async with Publisher("policy", address=address) as publisher:
        assert await publisher.publish(state(1), version=1) == []
        with pytest.raises(aiocoll.CollectiveTimeout, match="0 of 1 subscribers"):
            await publisher.wait_subscribers(timeout=0.01)
        async with subscriber(address, label="late") as updates:
            await publisher.wait_subscribers()
            with anyio.move_on_after(0.02) as scope:
                await anext(updates)
            assert scope.cancelled_caught
            for version in 1, 2:
                assert await publisher.publish(state(version), version=version) == ["late"]
            assert (await anext(updates)).version == 2


async def test_a_bad_publish_fails_on_every_trainer_and_nowhere_else(address):
    good = [state(5, SMALL, rank, 2) for rank in range(2)]
    overlapping = {**good[1], "bias": Shard(np.zeros(3, "float32"), (5,), (2,))}
    longer = [state(5, {**SMALL, "bias": (6,)}, rank, 2) for rank in range(2)]
    async with (
        local_groups(2, "trainers") as ours,
        entered(*trainers(address, ours)) as publishers,
        subscriber(address, label="server") as updates,
    ):
        await publishers[0].wait_subscribers()
        await publish(publishers, 5)
        for states, versions, kind, text in [
            (good, (4, 4), ValueError, "version 4 goes backwards"),
            (good, (6, 7), aiocoll.MismatchError, "different versions"),
            (good, (6, "6"), TypeError, "version must be an int"),
            ([None, good[1]], (6, 6), TypeError, "the state"),
            ([good[0], {**good[1], "bias": "text"}], (6, 6), TypeError, "bias"),
            ([good[0], overlapping], (6, 6), ValueError, "bias"),
            (longer, (6, 6), aiocoll.MismatchError, "does not fit server: 'bias'"),
        ]:
            calls = zip(publishers, states, versions, strict=True)
            for error in await gather(*(it.publish(s, version=v) for it, s, v in calls)):
                assert type(error) is kind and text in str(error), repr(error)
        assert check(5, (await anext(updates)).state)
        assert await publish(publishers, 6) == [["server"]] * 2
        assert check(6, (await anext(updates)).state)


async def test_trainers_must_agree_on_what_several_of_them_hold(address):
    def held():
        large = np.arange(600_000, dtype="float32").reshape(600, 1000).T
        return {"large": large, "tied": large, "step": np.array(1), "nan": np.full(3, np.nan)}

    states = [held() | {"part": Shard(np.full(2, r // 2), (4,), (r // 2 * 2,))} for r in range(3)]
    async with (
        local_groups(3, "trainers") as ours,
        entered(*trainers(address, ours)) as publishers,
        Subscriber("policy", address=address, like=held(), label="server") as updates,
    ):
        await publishers[0].wait_subscribers()
        calls = list(zip(publishers, states, strict=True))
        for rank, name, index in (2, "large", (-1, -1)), (1, "step", ()), (1, "part", 0):
            array = getattr(states[rank][name], "array", states[rank][name])
            array[index] += 1
            for error in await gather(*(it.publish(own, version=2) for it, own in calls)):
                assert type(error) is aiocoll.MismatchError
                assert f"ranks 0 and {rank} hold different values of {name!r}" in str(error)
            array[index] -= 1
        states[0]["step"] += 5
        del states[1]["step"], states[2]["step"]
        assert await gather(*(it.publish(own, version=1) for it, own in calls)) == [["server"]] * 3
        update = await anext(updates)
        assert (update.version, update.state["step"]) == (1, 6)
        assert np.array_equal(update.state["large"], held()["large"])


async def test_the_statistics_of_a_batch_norm_are_those_of_the_lowest_rank_that_has_them(address):
    def held(rank):
        mean = np.full(600_000, rank, "float32")  # Many buckets, which ranks would share.
        return {
            "module.norm.weight": np.ones(3),
            "module.norm.running_mean": mean,
            "module.norm.running_var": np.full(600_000, rank + 10, "float32"),
            "num_batches_tracked": np.array(rank + 20),
            "alias": mean,
        }

    states, like = [held(rank) for rank in range(3)], held(0)
    del states[0]["num_batches_tracked"], like["module.norm.running_mean"]
    async with (
        local_groups(3, "trainers") as ours,
        entered(*trainers(address, ours)) as publishers,
        Subscriber("policy", address=address, like=like, label="server") as updates,
    ):
        await publishers[0].wait_subscribers()
        calls = list(zip(publishers, states, strict=True))
        assert await gather(*(it.publish(own, version=1) for it, own in calls)) == [["server"]] * 3
        got = (await anext(updates)).state
        assert [np.unique(got[name]).tolist() for name in like] == [[1], [10], [21], [0]]
        states[2]["module.norm.weight"] += 1
        for error in await gather(*(it.publish(own, version=2) for it, own in calls)):
            assert "different values of 'module.norm.weight'" in str(error)


async def test_equal_values_pass_although_their_bits_differ(address):
    def held(sign):
        values = np.array([sign * 0.0, np.copysign(np.nan, sign), 1.5, -np.inf])
        made = {name: values.astype(name) for name in ("f2", "f4", "c8", "longdouble")}
        if np.finfo("longdouble").nmant == 63:  # Of its 16 bytes, x86 uses 10.
            made["longdouble"].view("u1")[15::16] = sign + 1
        return made

    async with (
        local_groups(2, "trainers") as ours,
        entered(*trainers(address, ours)) as publishers,
    ):
        calls = list(zip(publishers, states := [held(1), held(-1)], strict=True))
        assert await gather(*(it.publish(own, version=1) for it, own in calls)) == [[], []]
        for name, array in states[1].items():
            array[2] += np.finfo(array.dtype).eps
            for error in await gather(*(it.publish(own, version=1) for it, own in calls)):
                assert f"different values of {name!r}" in str(error)
            array[2] = 1.5


async def test_a_version_travels_while_it_is_checked_but_a_stream_waits(address, monkeypatch):
    def wait_until_sent(*_):
        assert sent.wait(20)

    async def read(updates):
        update = await anext(updates)
        return check(update.version, {name: array async for name, array in update})

    sent = threading.Event()
    before(monkeypatch, "comparing trainers", wait_until_sent)
    before(monkeypatch, "packing a bucket", lambda *_: sent.set())
    async with (
        local_groups(2, "trainers") as ours,
        entered(*trainers(address, ours)) as (first, second),
        subscriber(address, label="whole") as whole,
        subscriber(address, label="stream") as streamed,
    ):

        async def publish():
            await first.wait_subscribers(2)
            errors = await gather(*(it.publish(state(n), version=9) for n, it in ranks))
            assert [type(error) for error in errors] == [aiocoll.MismatchError] * 2
            sent.clear()
            return await gather(*(it.publish(state(3), version=3) for _, it in ranks))

        ranks = list(enumerate([first, second]))
        updates = streamed.stream()
        labels, version, update = await gather(publish(), read(updates), anext(whole))
        assert [sorted(each) for each in labels] == [["stream", "whole"]] * 2
        assert version == check(update.version, update.state) == 3


async def test_waits_for_subscribers_that_are_given_up_do_not_pile_up(address):
    async def wait_in_vain():
        with anyio.move_on_after(0.001):
            await publisher.wait_subscribers()

    async with Publisher("policy", address=address) as publisher:
        kept, withdrawn = publisher.wait_subscribers(), publisher.wait_subscribers()
        await publisher.wait_subscribers(0)
        assert not await piles_up(wait_in_vain)
        withdrawn.withdraw()
        assert isinstance(withdrawn.exception(), aiocoll.WithdrawnError)
        async with subscriber(address, label="late"):
            assert await kept == ["late"]


async def test_only_the_party_at_fault_fails(address, monkeypatch):
    set_limits(monkeypatch, full_group_seconds=0.2)

    async def second_publisher():
        async with Publisher("policy", address=address, token="right"):
            pass

    async with (
        subscriber(address, token="wrong") as stranger,
        subscriber(address, {**SMALL, "weight": (4, 6)}, token="right") as misfit,
        subscriber(address, token="right", label="good") as good,
        Publisher("policy", address=address, token="right") as publisher,
    ):
        refused, unknown = await gather(second_publisher(), anext(stranger))
        assert type(refused) is aiocoll.RendezvousError and "another live pub" in str(refused)
        assert type(unknown) is aiocoll.RendezvousError and "different token" in str(unknown)
        await publisher.wait_subscribers(2)
        assert await publisher.publish(state(1), version=1) == ["good"]
        with pytest.raises(aiocoll.MismatchError, match=r"'weight' has shape \(4, 6\)"):
            await anext(misfit)
        assert check(1, (await anext(good)).state)


async def test_one_ranks_bad_like_or_token_fails_its_whole_party(address):
    async with (
        local_groups(2, "replica") as groups,
        Publisher("policy", address=address, token="right"),
    ):

        def ranks(likes, tokens):
            return [
                Subscriber("policy", address=address, like=like, group=group, token=token)
                for group, like, token in zip(groups, likes, tokens, strict=True)
            ]

        bad = ranks([state(0), {"bias": "text"}], ["right"] * 2)
        for error in await gather(*(each.__aenter__() for each in bad)):
            assert isinstance(error, TypeError) and "bias" in str(error)
        publishers = [
            Publisher("other", address=address, group=group, token=token)
            for group, token in zip(groups, ["right", "wrong"], strict=True)
        ]
        async with entered(*ranks([state(0)] * 2, ["right", "wrong"])) as bad:
            for error in await gather(*map(anext, bad), *(it.__aenter__() for it in publishers)):
                assert isinstance(error, aiocoll.RendezvousError) and "token" in str(error)


def test_bad_arguments(address):
    for options, kind in [
        ({"group": 0}, TypeError),
        ({"address": None}, TypeError),
        ({"timeout": 0}, ValueError),
        ({"timeout": float("nan")}, ValueError),
        ({"timeout": "5"}, TypeError),
    ]:
        with pytest.raises(kind, match=next(iter(options))):
            Publisher("policy", **{"address": address, **options})
    with pytest.raises(ValueError, match="name"):
        Publisher("x" * 201, address=address)
    with pytest.raises(RuntimeError, match="only inside"):
        Publisher("policy", address=address).publish({}, version=1)
    for party in Publisher("policy", address="tcp://"), subscriber("tcp://"):
        with pytest.raises(ValueError, match="address"), party:
            next(party)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_stream(address):
    async def take(stream, count=None):
        update, got = await anext(stream), {}
        async for name, array in update:
            got[name] = array
            if len(got) == count:
                return update
        return check(update.version, got, LARGE)

    async with (
        Publisher("policy", address=address) as publisher,
        subscriber(address, LARGE, label="whole") as whole,
        subscriber(address, LARGE, label="stream") as streaming,
    ):
        await publisher.wait_subscribers(2)
        await publisher.publish(state(1, LARGE), version=1)
        stream = streaming.stream()
        assert await take(stream) == 1  # It came before the call.
        with pytest.raises(RuntimeError, match="not both"):
            await anext(streaming)

        weights = state(2, LARGE)
        labels, version = await gather(publisher.publish(weights, version=2), take(stream))
        assert sorted(labels) == ["stream", "whole"] and version == 2

        # Its consumer sets the pace, until it asks for the next update.
        pending = publisher.publish(weights, version=2)
        left = await take(stream, 1)
        await anyio.sleep(0.1)
        assert not pending.done()

        async def publish_next():
            assert await pending == ["whole"]
            await publisher.publish(state(3, LARGE), version=3)

        assert await gather(publish_next(), take(stream)) == [None, 3]
        with pytest.raises(aiocoll.WithdrawnError):
            await anext(left)
        assert check(3, (await anext(whole)).state, LARGE)


def test_a_stream_that_is_not_read_holds_nothing_up(address, monkeypatch):
    set_limits(monkeypatch, consumer_seconds=0.1)
    set_limits(monkeypatch, longest_stall_seconds=0.3)
    weights = state(1, LARGE)
    with subscriber(address, LARGE) as updates:
        stream = updates.stream()
        with Publisher("policy", address=address) as publisher:
            publisher.wait_subscribers().wait()
            assert publisher.publish(weights, version=1).wait(30) == []
            set_limits(monkeypatch, longest_stall_seconds=30)
            pending = publisher.publish(weights, version=2)
            stalled = next(stream)
            assert pending.wait(30) == []
            with pytest.raises(aiocoll.CollectiveTimeout, match="version 2 was cut short"):
                list(stalled)

            set_limits(monkeypatch, consumer_seconds=30)
            pending = publisher.publish(weights, version=3)
            cut = next(stream)
            publisher.__exit__(KeyboardInterrupt)
        assert isinstance(pending.exception(), aiocoll.GroupClosedError)
        with pytest.raises(aiocoll.PeerLostError, match="version 3 was cut short"):
            list(cut)


def test_equal_replicas_share_one_feed_however_slow_that_is(address, monkeypatch):
    def pack(snapshot, bucket, buffer):
        packed.append(bucket.index)
        if len(packed) == 2:
            time.sleep(1.5)

    packed = []
    before(monkeypatch, "packing a bucket", pack)
    set_limits(monkeypatch, gathering_seconds=30)
    set_limits(monkeypatch, longest_stall_seconds=30)
    with Publisher("policy", address=address) as publisher, ExitStack() as stack:
        replicas = [stack.enter_context(subscriber(address)) for _ in range(3)]
        publisher.wait_subscribers(3).wait()
        publisher.publish(state(6), version=6).wait()
        set_limits(monkeypatch, longest_stall_seconds=1)
        assert len(publisher.publish(state(7), version=7).wait()) == 3
        assert [check(7, next(each).state) for each in replicas] == [7] * 3
    assert packed == [0, 0]


def test_nothing_is_left_of_subscribers_that_have_gone(address):
    def visit(version):
        with subscriber(address) as first, subscriber(address) as second:
            publisher.wait_subscribers(2).wait()
            assert len(publisher.publish(state(version), version=version).wait()) == 2
            assert next(first).version == next(second).version == version
        while publisher.wait_subscribers(0).wait():
            time.sleep(0.005)

    def used():
        gc.collect(1)
        process = psutil.Process()
        threads = process.num_threads(), threading.active_count()
        return process.num_fds(), *threads, len(groups_that_are_open())

    with Publisher("policy", address=address) as publisher:
        visit(0)
        at_first = used()
        for version in range(1, 5):
            visit(version)
        deadline = time.monotonic() + 20
        while tasks_and_waits(publisher) != (2, 0) or any(map(operator.gt, used(), at_first)):
            assert time.monotonic() < deadline, (at_first, used(), tasks_and_waits(publisher))
            time.sleep(0.01)
