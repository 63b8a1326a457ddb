"""Channels and lists of arrays between processes: on each engine, across hosts, and on GPUs."""

import itertools
import os
import random
import signal
import tempfile
import time
from contextlib import suppress
from functools import partial
from unittest import mock

import anyio
import numpy as np
import psutil
import pytest
from components import require
from mpirun import run_script
from request_rig import LARGE, outlive_rank_1, until
from simulator.jobs import simulate
from test_served_jobs import mixed_load, relay_and_sum
from third_party import keep_only

import aiocoll
from aiocoll.testing import Ranks

pytestmark = pytest.mark.usefixtures("forked_ranks")


def items(make):
    large, small = make(np.arange(LARGE, dtype="float64")), make(np.arange(3, dtype="int8"))
    batch = {"b": small, "a": large[::2], "empty": small[:0]}
    return [large, small, batch, {"step": 1, "x": large}, None, (small, large), "text" * 30_000]


def on_host(item):
    if isinstance(item, dict):
        return {key: on_host(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(on_host, item))
    return item.get() if hasattr(item, "get") else item


async def relay(group, make=np.asarray):
    """Rank 0's items go round the ring, and a list of arrays goes straight to the last rank."""
    rank, size = group.rank, group.world_size
    source = group.channel((rank - 1) % size, name=f"to {rank}")
    sink = group.channel((rank + 1) % size, name=f"to {(rank + 1) % size}")

    async def feed():
        for item in items(make):
            await sink.send(item)
        await sink.send_eof()

    async with source, sink, anyio.create_task_group() as tasks:
        if rank == 0:
            tasks.start_soon(feed)
            got = [item async for item in source]
            assert list(map(type, got)) == list(map(type, items(make)))
            assert list(map(type, got[2].values())) == [type(got[0])] * 3
            np.testing.assert_equal(on_host(got), on_host(items(np.asarray)))
        else:
            async for item in source:
                await sink.send(item)

    if rank == 0:
        await group.send(items(make)[2], size - 1)
    elif rank == size - 1:
        out = {"empty": np.zeros(0, "int8"), "a": np.zeros(LARGE), "b": np.zeros(3, "int8")}
        out = {key: make(value) for key, value in out.items()}
        out["a"] = out["a"][::2]
        assert await group.recv(0, out=out) is out
        np.testing.assert_equal(on_host(out), items(np.asarray)[2])


async def cancel_at_random(group, make=np.asarray):
    """Rank 0 sends to rank 1, which stops early. Both are cancelled at random moments."""
    if group.rank > 1:
        return
    chance, numbers = random.Random(group.rank), []
    async with group.channel(1 - group.rank, name="cancelled", capacity=1) as channel:
        with suppress(anyio.BrokenResourceError):
            for number in itertools.count():
                if group.rank == 1 and len(numbers) == 12:
                    break
                array = make(np.full(chance.choice([1, LARGE // 10]), number))
                with anyio.move_on_after(chance.random() * number / 2000):
                    if group.rank == 0:
                        await channel.send(chance.choice([[array], [None, array]]))
                        numbers.append(number)
                    else:
                        numbers.append(on_host(await channel.receive())[-1].min())
                        await anyio.sleep(0.003)
    if group.rank == 0:
        await group.send_object(numbers, 1)
    else:
        assert (await group.recv_object(0))[:12] == numbers


def relay_then_lose_a_rank(backend):
    async def main():
        group = await aiocoll.join(backend=backend)
        await relay(group)
        await cancel_at_random(group)
        channels = [group.channel(peer) for peer in ((0, 2) if group.rank == 1 else (1,))]
        for channel in channels:
            await channel.send("last")
        await group.barrier()
        Ranks.report("ready")
        if group.rank == 1:
            Ranks.hear("die")
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(anyio.BrokenResourceError) as caught:
            while group.rank == 0:
                await channels[0].send(np.ones(LARGE))
            assert await channels[0].receive() == "last"
            await channels[0].receive()
        return isinstance(caught.value, aiocoll.PeerLostError) and 1 in caught.value.ranks

    return anyio.run(main, backend="trio" if os.environ["AIOCOLL_RANK"] == "2" else "asyncio")


@pytest.mark.parametrize("backend", ["shm", "zmq"])
def test_on_one_host(backend):
    outlive_rank_1(Ranks(relay_then_lose_a_rank, 3, backend))


def test_across_hosts(across_hosts):
    outlive_rank_1(across_hosts(relay_then_lose_a_rank))


def time_out_on_a_frozen_reader():
    async def main():
        async with (
            aiocoll.join(backend="shm", heartbeat_timeout=20) as group,
            group.channel(1 - group.rank) as channel,
        ):
            await channel.send(None)
            await channel.receive()
            await group.barrier()
            Ranks.report("ready")
            if group.rank == 1:
                return [item async for item in channel]
            Ranks.hear("frozen")
            with anyio.move_on_after(0.05) as scope:
                await channel.send("text" * 5000)
            Ranks.report("released")
            await channel.send("next")
            return scope.cancelled_caught

    return anyio.run(main)


def test_the_send_of_a_large_object_can_be_cancelled_while_its_reader_is_frozen():
    with Ranks(time_out_on_a_frozen_reader, 2) as job:
        job.expect("ready")
        job.signal(1, signal.SIGSTOP)
        while psutil.Process(job.processes[1].pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.001)
        job.tell("frozen")
        job.expect("released", [0])
        job.signal(1, signal.SIGCONT)
        assert job.results() == [True, ["next"]]


async def use_every_service(group):
    await relay(group)
    await cancel_at_random(group)
    async with group.serve(relay_and_sum, limit=16) as service:
        await mixed_load(service, group.rank)
    with pytest.raises((KeyError, aiocoll.WithdrawnError)):
        async with group.scope("request") as scope:
            assert (await relay_and_sum(scope, np.ones(LARGE)) == 6).all()
            await scope.barrier() if group.rank else {}[0]


def test_every_service_on_mpi(tmp_path):
    require("mpi")
    assert run_script(__file__, 3, tmp_path).count("relayed") == 3


def relay_on_gpus():
    import cupy
    import simulator

    def to_gpu(device, array):
        with cupy.cuda.Device(device):
            return cupy.asarray(array)

    async def new_arrays_are_for_the_readers_stream(writer, reader):
        """Also the first ones, whose receives another thread posts."""
        with cupy.cuda.Device(1):
            stream = cupy.cuda.Stream(non_blocking=True)
            with stream:
                source = reader.channel(0)
        streams, allocate = [], cupy.empty

        def empty(shape, *arguments, **options):
            if shape == (3,):
                streams.append(cupy.cuda.get_current_stream().ptr)
            return allocate(shape, *arguments, **options)

        async with source, writer.channel(1) as sink:
            with mock.patch.object(cupy, "empty", empty):
                await sink.send(to_gpu(0, np.ones(3)))
                await until(lambda: streams)
            assert streams == [stream.ptr]
            assert (await source.receive()).shape == (3,)

    async def main(backend, make):
        async def on_every_rank(work):
            async with anyio.create_task_group() as tasks:
                for group in groups:
                    tasks.start_soon(work, group, make or partial(to_gpu, group.rank))

        with tempfile.TemporaryDirectory() as folder:
            given = {"world_size": 3, "address": f"ipc://{folder}/r", "backend": backend}
            joins = [aiocoll.join(rank=rank, device=rank, **given) for rank in range(3)]
            groups = [await each for each in joins]
            before = len(simulator.kernels())
            await on_every_rank(relay)
            launched = [call for each in simulator.kernels()[before:] for call in each]
            await on_every_rank(cancel_at_random)
            await new_arrays_are_for_the_readers_stream(*groups[:2])
            for closing in [group.close() for group in groups]:
                await closing
        return sum(call.startswith("send") for call in launched)

    through_nccl = anyio.run(main, {"cpu": "shm", "cuda": "nccl"}, None)
    staged = anyio.run(main, {"cpu": "shm", "cuda": "shm"}, None, backend="trio")
    keep_only("nccl")  # It then carries host arrays too.
    host_arrays = anyio.run(main, "auto", np.asarray)
    return through_nccl, staged, host_arrays


def test_arrays_and_lists_of_them_stay_on_the_gpus():
    # Four of the items make three hops each, and one more list is sent.
    assert simulate(relay_on_gpus, 1, devices=3) == [(13, 0, 13)]


if __name__ == "__main__":
    with aiocoll.join(backend="mpi") as world:
        anyio.run(use_every_service, world)
        print("relayed")
