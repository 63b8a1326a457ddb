"""Operations keep their place in the user's streams. The simulator also fails any race."""

import asyncio
import gc

import numpy as np
import pytest
import simulator
from simulator import DLPackOnly, InterfaceOnly

import aiocoll
from aiocoll.testing import local_groups

BOTH = {"libraries": ("cupy", "torch"), "devices": 2}


class Protocol:
    def __init__(self, handle):
        self._handle = handle

    def __cuda_stream__(self):
        return 0, self._handle


async def join():
    import cupy

    group = await aiocoll.join()
    cupy.cuda.Device(group.rank).use()
    await group.allreduce(cupy.ones(1))
    return group


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            gc.collect()
            await asyncio.sleep(0.005)


async def slow_producers():
    import cupy
    import torch

    group = await join()
    ours, theirs = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()

    def produce(stream):
        with stream:
            t = cupy.zeros(4) if stream is ours else torch.zeros(4, device="cuda")
            simulator.delay(0.01, stream, group.rank)
            t += 1
        return t

    for stream in (ours, theirs):
        handle = stream.__cuda_stream__()[1]
        for given in (stream, handle, Protocol(handle)):
            assert (await group.allreduce(produce(stream), stream=given)).tolist() == [2] * 4
        for wrap in (DLPackOnly, InterfaceOnly):
            t = produce(stream)
            await group.allreduce(wrap(t[::2]), stream=stream)
            assert t.tolist() == [2, 1, 2, 1]

    a, b = produce(ours), produce(theirs)
    with ours, theirs:
        pending = group.allreduce([a[::2], b])
    await pending
    assert (a.tolist(), b.tolist()) == ([2, 1, 2, 1], [2] * 4)

    for wrap in (DLPackOnly, InterfaceOnly):
        t = produce(ours)
        with ours:
            pending = group.allgather(wrap(t))
        assert (await pending).tolist() == [[1] * 4] * 2

    for start in (
        lambda t: group.allgatherv(t),
        lambda t: group.alltoall([t, t]),
        lambda t: group.allgather_object(t),
    ):
        t = produce(ours)
        with ours:
            pending = start(t)
        assert [each.tolist() for each in await pending] == [[1] * 4] * 2
    await group.close()


def test_an_operation_follows_a_slow_producer_however_its_stream_is_named(simulate):
    simulate(slow_producers, 2, **BOTH)


async def recycled_memory():
    import cupy

    group = await join()
    side, other = cupy.cuda.Stream(non_blocking=True), 1 - group.rank
    for start in (
        lambda t: group.allgather(t),
        lambda t: group.allgatherv(t),
        lambda t: (group.send(t, other), group.recv(other))[1],
    ):
        with side:
            t = cupy.ones(256)
            # Blocks of the results' sizes go back to the pool while a kernel has yet to write them.
            simulator.delay(0.02, side, group.rank)
            cupy.full(256, 7.0), cupy.full(512, 7.0)
            pending = start(t)
            del t
            usurper = cupy.full(256, 9.0)
        result = await pending
        assert {float(each.min()) for each in result} == {float(e.max()) for e in result} == {1}
        del usurper
    await group.close()


def test_a_dropped_input_is_held_and_a_recycled_output_is_waited_for(simulate):
    simulate(recycled_memory, 2, **BOTH)


async def cancellation():
    import cupy

    group, peer = await local_groups(2)
    side = cupy.cuda.Stream(non_blocking=True)

    with side:
        t = cupy.ones(4)
    address, witness = t.data.ptr, cupy.ones(4)
    with simulator.held(side):
        task = asyncio.ensure_future(group.allreduce(t, stream=side))
        theirs = peer.allreduce(witness)
        del t
        await asyncio.sleep(0.02)
        task.cancel()
        await asyncio.wait([task])
        del task
        gc.collect()
        assert simulator.is_live(address)
    assert (await theirs).tolist() == [2] * 4
    await until(lambda: not simulator.is_live(address))

    # Withdrawn, while the copy that packs it has yet to run.
    t = cupy.ones(4)
    address = t.data.ptr
    t.get()
    with simulator.held(side):
        pending = group.allreduce(t[::2], stream=side)
        pending.withdraw()
        await until(pending.done)
        assert isinstance(pending.exception(), aiocoll.WithdrawnError)
        del t, pending
        gc.collect()
        assert simulator.is_live(address)
    await until(lambda: not simulator.is_live(address))

    # The message of a cancelled receive goes to the next, whatever that asks for.
    out = cupy.zeros(8)
    for options in ({}, {"out": out[:4]}, {"out": out[::2]}, {"like": np.empty(0)}):
        with side:
            t = cupy.arange(4.0)
        with simulator.held(side):
            task = asyncio.ensure_future(peer.recv(0))
            sent = group.send(t, 1, stream=side)
            await asyncio.sleep(0.05)
            task.cancel()
            await asyncio.wait([task])
        assert (await peer.recv(0, **options)).tolist() == [0, 1, 2, 3]
        await sent
    await asyncio.gather(group.close(), peer.close())


def test_cancelling_frees_no_array_early_and_loses_no_message(simulate):
    simulate(cancellation, 1, **BOTH)


async def handoffs():
    import cupy

    group = await join()
    producer, consumer = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with producer:
        ones = [cupy.ones(4) for _ in range(3)]
    for start, expected in (
        (lambda: group.allreduce(ones[0], stream=producer), [4] * 4),
        (lambda: group.allgather(ones[1], concat=True, stream=producer), [2] * 8),
        (lambda: group.scatter(ones[2], stream=producer), [2] * 2),
    ):
        with simulator.held(producer, group.rank):
            pending = start()
            result = await pending.on_stream(consumer)
            assert pending.on_stream(consumer.ptr).wait(5) is result
            assert not pending.done()
            with consumer:
                doubled = result * 2
        with consumer:
            assert doubled.tolist() == expected
        assert await pending is result

    with simulator.held(producer, group.rank):  # A chain on one array is queued without waiting.
        chain = [group.allreduce(ones[0], stream=producer) for _ in range(2)]
        await chain[1].on_stream(consumer)
    assert (await chain[1]).tolist() == [8] * 4

    strided = cupy.ones(4)[::2]
    pending = group.allreduce(strided)
    assert await pending.on_stream(consumer) is strided
    assert pending.done()
    assert (await group.allreduce(np.ones(1)).on_stream(consumer)).tolist() == [2]
    with pytest.raises(aiocoll.MismatchError):
        await group.allreduce(cupy.ones(1 + group.rank)).on_stream(consumer)
    with pytest.raises(TypeError, match="stream must be"):
        pending.on_stream(None)

    receive = group.recv(1 - group.rank, out=cupy.ones(1))
    with pytest.raises(TimeoutError):
        receive.on_stream(consumer).wait(0.01)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(receive.on_stream(consumer), 0.01)
    with pytest.raises(aiocoll.WithdrawnError):
        await receive
    await group.barrier()
    await group.close()


def test_on_stream_returns_once_the_stream_waits(simulate):
    simulate(handoffs, 2, **BOTH)


async def capture():
    import cupy

    group = await join()
    side, t = cupy.cuda.Stream(non_blocking=True), cupy.ones(4)
    with simulator.capturing(side):
        for given in (t, t[::2], DLPackOnly(t), InterfaceOnly(t)):
            with pytest.raises(ValueError, match="capturing a CUDA graph"):
                group.allreduce(given, stream=side)
        for given in (t, InterfaceOnly(t)):
            with side, pytest.raises(ValueError, match="capturing a CUDA graph"):
                group.allgather(given)
    assert (await group.allreduce(t)).tolist() == [1] * 4
    await group.close()


def test_graph_capture_is_refused(simulate):
    simulate(capture, 1, **BOTH)
