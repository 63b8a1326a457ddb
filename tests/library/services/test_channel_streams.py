"""Channels between ranks that share this process."""

import asyncio
import gc
import itertools
import random
import weakref
from contextlib import suppress

import anyio
import numpy as np
import pytest
from anyio.abc import ObjectStream

import aiocoll
from aiocoll.testing import local_groups

pytestmark = pytest.mark.anyio

LARGE = 100_000
# Long enough for a call that has nothing to wait for, on an idle machine.
MOMENT = 0.02


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def groups(caplog):
    with local_groups(2, backend="shm") as groups:
        yield groups
    gc.collect(1)
    assert not caplog.get_records("call")


def ends(groups, **options):
    return groups[0].channel(1, **options), groups[1].channel(0, **options)


async def assert_nothing_is_left(groups):
    with anyio.fail_after(30):
        while any(group.stats().pending for group in groups):
            await anyio.sleep(0.001)
    totals = [group.allreduce(np.ones(1)) for group in groups]
    assert [await total for total in totals] == [2, 2]


async def test_every_kind_of_item_arrives_in_order_as_it_was_at_the_send(groups):
    def items(array):
        yield from (array, array[:3], array[::2], array[:0], [array, array[:3]], {"x": array})
        yield from ({"x": array, "step": 3}, None, b"bytes", "text" * 5000, [], np.float32(2))

    first, second = ends(groups)
    assert isinstance(first, ObjectStream) and isinstance(first, aiocoll.Channel)

    async def write():
        array = np.empty(LARGE)
        async with first:
            for index, item in enumerate(items(array)):
                array[:] = index
                await first.send(item)
                array[:] = -1

    async with anyio.create_task_group() as tasks, second:
        tasks.start_soon(write)
        got = [item async for item in second]
    assert len(got) == 12
    for index, item in enumerate(got):
        expected = list(items(np.full(LARGE, float(index))))[index]
        assert type(item) is type(expected)
        np.testing.assert_equal(item, expected)
    await assert_nothing_is_left(groups)
    assert [group.stats().failures for group in groups] == [{}, {}]


@pytest.mark.parametrize("size", [1, LARGE])
async def test_capacity_items_travel_ahead_also_after_cancelled_and_refused_sends(groups, size):
    first, second = ends(groups, capacity=3)
    for number in range(3):
        await first.send(np.full(size, number))
    for number in range(3):
        for _ in range(2):
            with anyio.move_on_after(MOMENT) as scope:
                await first.send(np.full(size, -1))
            assert scope.cancelled_caught
        with pytest.raises(TypeError):
            await first.send(object())
        assert (await second.receive())[0] == number
        await first.send(np.full(size, number + 3))
    await first.send_eof()
    assert [item[0] async for item in second] == [3, 4, 5]


async def test_cancellations_at_any_moment_lose_and_duplicate_nothing(groups):
    first, second = ends(groups, capacity=1)
    chance, sent, got = random.Random(0), [], []

    async def write():
        async with first:
            for number in range(150):
                array = np.full(chance.choice([1, LARGE]), number)
                with anyio.move_on_after(chance.random() / 1000):
                    await first.send(chance.choice([array, [array[0], array]]))
                    sent.append(number)
                array[:] = -1

    async with anyio.create_task_group() as tasks, second:
        tasks.start_soon(write)
        with pytest.raises(anyio.EndOfStream):
            while True:
                with anyio.move_on_after(chance.random() / 1000):
                    got.append(np.min((await second.receive())[-1]))
                await anyio.sleep(chance.random() / 1000)
    assert got == sent
    await assert_nothing_is_left(groups)


async def test_a_scope_that_is_cancelled_already_sends_and_takes_nothing(groups):
    first, second = ends(groups)
    await first.send(1)
    for call in (lambda: first.send(2), second.receive):
        with anyio.CancelScope() as scope:
            scope.cancel()
            await call()
        assert scope.cancelled_caught
    await first.aclose()
    assert [item async for item in second] == [1]


def test_asyncios_own_cancellation_is_neither_lost_nor_made_twice(groups):
    async def main():
        first, second = ends(groups)
        numbers, sent, got = itertools.count(), [], []

        async def write(count):
            for number in itertools.islice(numbers, count):
                await first.send(np.full(LARGE, number))
                sent.append(number)

        async def read():
            async for item in second:
                got.append(item[0])

        reader = asyncio.create_task(read())
        for _ in range(20):
            writer = asyncio.create_task(write(None))
            await asyncio.sleep(0.001)
            writer.cancel()
            with pytest.raises(asyncio.CancelledError):
                await writer
            try:
                async with asyncio.timeout(0):
                    await write(1)
            except TimeoutError:
                continue
        await first.aclose()
        await reader
        assert got == sent and not asyncio.current_task().cancelling()

    asyncio.run(main())


async def test_a_reader_that_stops_early_releases_every_writer(groups):
    first, second = ends(groups)

    async def write():
        with pytest.raises(anyio.BrokenResourceError, match="closed by that rank"):
            while True:
                await first.send(np.ones(LARGE))

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(write)
        async with second:
            await second.receive()
            with anyio.move_on_after(MOMENT):
                await write()
    with pytest.raises(anyio.EndOfStream):
        await first.receive()
    await first.aclose()
    await assert_nothing_is_left(groups)


@pytest.mark.parametrize("peer_opens", [True, False])
async def test_closing_releases_this_ends_own_tasks(groups, peer_opens):
    first = groups[0].channel(1, capacity=1)
    if peer_opens:
        second = groups[1].channel(0, capacity=1)
        await first.send("sent")

    async def expect_closed(call, *arguments):
        with pytest.raises(anyio.ClosedResourceError):
            await call(*arguments)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(expect_closed, first.receive)
        tasks.start_soon(expect_closed, first.send, "not sent")
        await anyio.sleep(MOMENT)
        await first.aclose()
    await expect_closed(first.receive)
    await first.aclose()
    async with second if peer_opens else groups[1].channel(0, capacity=1) as second:
        assert [item async for item in second] == ["sent"] * peer_opens
        with pytest.raises(anyio.BrokenResourceError):
            await second.send("late")
    await assert_nothing_is_left(groups)


@pytest.mark.parametrize("how", ["raises", "is cancelled", "raises after send_eof"])
async def test_a_writer_that_fails_does_not_end_its_stream_cleanly(groups, how):
    first, second = ends(groups)
    with suppress(KeyError), anyio.CancelScope() as scope:
        async with first:
            await first.send(np.ones(LARGE))
            await first.send("last")
            if how == "is cancelled":
                scope.cancel()
                await anyio.sleep_forever()
            if how == "raises after send_eof":
                await first.send_eof()
            raise KeyError
    async with second:
        assert (await second.receive()).sum() == LARGE and await second.receive() == "last"
        error, text = {
            "raises": (anyio.BrokenResourceError, "rank 0 was cut short.*KeyError"),
            "is cancelled": (anyio.BrokenResourceError, "cut short.*Cancelled"),
            "raises after send_eof": (anyio.EndOfStream, None),
        }[how]
        for _ in range(2):
            with pytest.raises(error, match=text):
                await second.receive()
    await assert_nothing_is_left(groups)


async def test_after_send_eof_an_end_still_receives(groups):
    first, second = ends(groups)
    await first.send("question")
    await first.send_eof()
    with pytest.raises(anyio.ClosedResourceError, match="send_eof"):
        await first.send("more")
    assert [item async for item in second] == ["question"]
    await second.send("answer")
    assert await first.receive() == "answer"


@pytest.mark.parametrize("closes_channel", [True, False])
async def test_items_outlive_their_senders_group(groups, closes_channel):
    first, second = ends(groups)
    await first.send(np.ones(LARGE))
    await first.send("last")
    if closes_channel:
        await first.aclose()
    with anyio.fail_after(5):
        await groups[0].close(timeout=30)
    with pytest.raises(anyio.ClosedResourceError):
        await first.receive()
    assert (await second.receive()).sum() == LARGE and await second.receive() == "last"
    for _ in range(2):
        with pytest.raises(anyio.EndOfStream if closes_channel else aiocoll.PeerLostError):
            await second.receive()
    with pytest.raises(anyio.BrokenResourceError):
        await second.send(1)


async def test_a_name_can_be_reopened_and_names_are_apart(groups):
    other = ends(groups, name="é" * 128)
    await other[0].send("apart")
    for turn in range(10):
        first, second = ends(groups)
        async with first, second:
            await first.send(turn)
            await first.send("never read")
            assert await second.receive() == turn
    assert await other[1].receive() == "apart"
    for end in other:
        await end.aclose()
    await assert_nothing_is_left(groups)


async def test_capacities_that_differ_are_named_on_both_ends(groups):
    async with groups[0].channel(1) as first, groups[1].channel(0, capacity=5) as second:
        for call in (lambda: first.send(1), second.receive, first.receive):
            with pytest.raises(
                aiocoll.MismatchError, match="=2 on rank 0 and capacity=5 on rank 1"
            ):
                await call()
    await assert_nothing_is_left(groups)
    first, second = ends(groups)
    await first.send(1)
    assert await second.receive() == 1


async def test_an_item_that_cannot_be_decoded_fails_only_its_own_receive(groups):
    class Odd:
        pass

    aiocoll.register_type(Odd, encode=lambda _: 0, decode=lambda zero: 1 / zero)
    first, second = ends(groups)
    await first.send(Odd())
    await first.send("next")
    with pytest.raises(aiocoll.CollectiveError, match="division by zero"):
        await second.receive()
    assert await second.receive() == "next"


async def test_tasks_that_share_an_end_get_each_item_once(groups):
    first, second = ends(groups)
    got = []

    async def read():
        got.extend([item async for item in second])

    async with anyio.create_task_group() as readers:
        for _ in range(3):
            readers.start_soon(read)
        async with first, anyio.create_task_group() as writers:
            for number in range(50):
                writers.start_soon(first.send, number)
    assert sorted(got) == list(range(50))


async def test_an_item_that_has_been_read_is_not_kept(groups):
    first, second = ends(groups)
    await first.send(np.ones(LARGE))
    item = weakref.ref(await second.receive())
    with anyio.fail_after(30):
        while item() is not None:  # The thread that finished the receive may be on its way out.
            await anyio.sleep(0.001)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"peer": 0}, ValueError, "is this rank"),
        ({"peer": 2}, ValueError, "out of range"),
        ({"peer": 1, "capacity": 0}, ValueError, "from 1 to 1024"),
        ({"peer": 1, "capacity": 1.5}, TypeError, "capacity must be an int"),
        ({"peer": 1, "name": 3}, TypeError, "name must be a str"),
        ({"peer": 1, "name": "x" * 257}, ValueError, "at most 256"),
    ],
)
def test_bad_arguments(groups, arguments, error, text):
    with pytest.raises(error, match=text):
        groups[0].channel(**arguments)
    assert not groups[0].stats().pending
