"""Sends and receives, above all those that are cancelled."""

import gc
import itertools
import random
import threading
import time

import anyio
import numpy as np
import pytest
from waiting import PATIENCE, eventually, failure, results

from aiocoll import CollectiveTimeout, MismatchError, WithdrawnError, register_type
from aiocoll.lowlevel import unlogged


async def cancel_wait(future):
    # By then a turn is due, so even a finished future lets the cancellation in.
    time.sleep(0.002)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await future
    assert scope.cancelled_caught


def test_both_ranks_start_a_large_send_and_a_receive(pair):
    sends = [g.send(np.full(64 << 20, g.rank + 1, np.uint8), 1 - g.rank) for g in pair]
    received = results(group.recv(1 - group.rank) for group in pair)
    assert results(sends) == [None, None]
    assert [(t.size, t.min(), t.max()) for t in received] == [(64 << 20, 2, 2), (64 << 20, 1, 1)]


def test_tags_are_received_in_any_order(pair):
    sends = [pair[0].send(np.array(tag), 1, tag=tag) for tag in (1, 2)]
    assert pair[1].recv(0, tag=2).wait(PATIENCE) == 2
    assert not sends[0].done()
    anyone = pair[1].recv(None, tag=1)
    assert anyone.wait(PATIENCE) == 1 and anyone.source == 0


def test_a_withdrawn_send_counts_and_a_withdrawn_receive_does_not(pair):
    receive, send = pair[1].recv(0), pair[0].send(np.array(1), 1, tag=1)
    for future in (receive, send):
        future.withdraw()
        assert isinstance(failure(future), WithdrawnError)
    assert isinstance(failure(pair[1].recv(0, tag=1)), WithdrawnError)
    assert results([pair[0].send(np.array(2), 1), pair[1].recv(0)]) == [None, 2]


def test_a_message_that_cannot_be_encoded_counts(pair):
    with pytest.raises(TypeError):
        pair[0].send_object(object(), 1)
    assert isinstance(failure(pair[1].recv_object(0)), WithdrawnError)
    assert results([pair[0].send_object("next", 1), pair[1].recv_object(0)]) == [None, "next"]


@pytest.mark.anyio
@pytest.mark.parametrize("with_out", [False, True])
async def test_a_cancelled_receive_is_withdrawn(pair, log, with_out):
    out = np.zeros(2)
    cancelled = pair[1].recv(0, out=out if with_out else None)
    with anyio.move_on_after(0.01):
        await cancelled
    assert isinstance(failure(cancelled), WithdrawnError)
    pair[0].send(np.ones(2), 1)
    assert (await pair[1].recv(0) == 1).all()
    assert not out.any() and not log.records


@pytest.mark.anyio
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
async def test_messages_keep_their_order_whatever_that_of_the_cancellations(pair, order):
    receives = [pair[1].recv_object(0) for _ in range(3)]
    results(pair[0].send_object(number, 1) for number in range(3))
    assert eventually(lambda: all(receive.done() for receive in receives))
    for index in order:
        await cancel_wait(receives[index])
    assert [await pair[1].recv_object(0) for _ in range(3)] == [0, 1, 2]


@pytest.mark.anyio
async def test_rescued_messages_go_to_the_oldest_receives(pair):
    receives = [pair[1].recv_object(0) for _ in range(4)]
    results(pair[0].send_object(number, 1) for number in range(2))
    # A send can end first. The second receive would then be the oldest to want the first message.
    assert eventually(lambda: receives[0].done() and receives[1].done())
    for receive in receives[:2]:
        await cancel_wait(receive)
    receives.append(pair[1].recv_object(0))
    pair[0].send_object(2, 1)
    assert [await receive for receive in receives[2:]] == [0, 1, 2]


@pytest.mark.anyio
async def test_a_rescued_message_waits_for_a_receive_that_fits(triple):
    cancelled = triple[0].recv(None)
    await triple[1].send(np.arange(4.0), 0)
    await cancel_wait(cancelled)
    assert isinstance(failure(triple[0].recv(2, timeout=0.01)), CollectiveTimeout)
    assert isinstance(failure(triple[0].recv(1, out=np.zeros(5))), MismatchError)
    out = np.zeros(8)[::2]
    fitting = triple[0].recv(None, out=out)
    assert await fitting is out and out.tolist() == [0, 1, 2, 3] and fitting.source == 1


class Unbuildable:
    """It can be sent, but its receiver cannot make one."""


register_type(Unbuildable, encode=lambda _: 0, decode=lambda zero: 1 / zero)


def withdrawn_send(sender, to):
    sent = sender.send_object(1, to)
    sent.withdraw()
    assert isinstance(failure(sent), WithdrawnError)
    return WithdrawnError


def late_send(sender, to):
    assert isinstance(failure(sender.send_object(1, to, timeout=0)), CollectiveTimeout)
    return CollectiveTimeout


def send_of_an_array(sender, to):
    unlogged(sender.send(np.ones(1), to))
    return MismatchError


def send_that_cannot_be_built(sender, to):
    sender.send_object(Unbuildable(), to)
    return TypeError


@pytest.mark.anyio
@pytest.mark.parametrize("src", [0, 1], ids=["from another", "from itself"])
@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize(
    "send", [withdrawn_send, late_send, send_of_an_array, send_that_cannot_be_built]
)
async def test_a_cancelled_receive_leaves_a_failed_message_to_the_next(
    pair, log, send, has_ended, src
):
    sender, receiver = pair[src], pair[1]
    error = send(sender, 1)
    second = sender.send_object(2, 1)
    cancelled = receiver.recv_object(src)
    assert not has_ended or eventually(cancelled.done)
    await cancel_wait(cancelled)
    assert type(failure(cancelled)) is WithdrawnError and failure(cancelled).ranks == (1,)
    assert isinstance(failure(receiver.recv_object(src)), error)
    assert (await receiver.recv_object(src), await second) == (2, None)
    del cancelled
    gc.collect()
    assert not log.records


@pytest.mark.anyio
async def test_a_receive_that_a_rescued_message_does_not_fit_has_nothing_to_give_back(pair):
    cancelled = pair[1].recv(0)
    await pair[0].send(np.array(1), 1)
    assert eventually(cancelled.done)  # Or the next would still wait for it, and be withdrawn.
    await cancel_wait(cancelled)
    await cancel_wait(unfit := pair[1].recv_object(0))
    assert isinstance(failure(unfit), MismatchError)
    pair[0].send(np.array(2), 1)
    assert [await pair[1].recv(0) for _ in range(2)] == [1, 2]


@pytest.mark.anyio
@pytest.mark.parametrize(("seed", "receivers"), [(0, 1), (1, 4)])
async def test_cancelled_receives_lose_and_repeat_nothing(triple, log, seed, receivers):
    count, got, chance = 150, [], random.Random(seed)

    def sender(group):
        chance = random.Random(seed * 10 + group.rank)
        for number in range(count):
            size = chance.choice([1, 1, 5_000, 400_000])
            sent = group.send(np.full(size, 1000 * group.rank + number), 0)
            if chance.random() < 0.7:
                sent.wait(PATIENCE)
                time.sleep(chance.random() * 0.001)

    async def receiver():
        misses = 0
        while len(got) < 2 * count:
            misses += 1  # On a slow machine every receive would time out, so the limits grow.
            with anyio.move_on_after(chance.choice([0, 0.0002, 0.001, 0.003]) * (1 + misses // 8)):
                future = triple[0].recv(chance.choice([None, 1, 2]))
                time.sleep(chance.choice([0, 0, 0.0006]))
                message = await future
                assert message[0] == message[-1] and message[0] // 1000 == future.source
                got.append(int(message[0]))
                misses, patience.deadline = 0, anyio.current_time() + PATIENCE

    senders = [threading.Thread(target=sender, args=[group]) for group in triple[1:]]
    for thread in senders:
        thread.start()
    with anyio.fail_after(PATIENCE) as patience:
        async with anyio.create_task_group() as tasks:
            for _ in range(receivers):
                tasks.start_soon(receiver)
    for thread in senders:
        thread.join()
    assert sorted(got) == [1000 * rank + number for rank in (1, 2) for number in range(count)]
    if receivers == 1:
        assert sorted(got, key=lambda value: value // 1000) == sorted(got)
    assert isinstance(failure(triple[0].recv(None, timeout=0.02)), CollectiveTimeout)
    assert not log.records
