"""Served calls between processes: on each engine, across hosts, on GPUs, and over many calls."""

import asyncio
import dataclasses
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

import anyio
import numpy as np
import psutil
import pytest
from internals import FOR_GOOD
from internals.faults import log_over_network
from internals.limits import set_limits
from internals.probes import remembered
from request_rig import LARGE, assert_nothing_is_left, outlive_rank_1, serving, until
from simulator.jobs import simulate
from third_party import keep_only
from waiting import eventually

import aiocoll
from aiocoll.testing import Ranks

pytestmark = pytest.mark.usefixtures("forked_ranks")


@dataclasses.dataclass
class Query:
    text: str


async def relay_and_sum(scope, x, fails=None):
    """Each rank multiplies what its left neighbour has."""
    if isinstance(x, Query):
        return None
    right, left = (scope.rank + 1) % scope.world_size, (scope.rank - 1) % scope.world_size
    scope.send(x, right)
    scope.send(x, right, tag="unread")
    got = await scope.recv(left)
    total = await scope.allreduce(got * (scope.rank + 1))
    if scope.rank == fails:
        raise KeyError(fails)
    return total


async def mixed_load(service, rank):
    """Small and large calls, of which some fail, time out or are cancelled at any moment."""
    chance = random.Random(rank)

    async def client(number):
        x = np.full(LARGE if number % 4 == 0 else 3, 100.0 * rank + number)
        with anyio.move_on_after(chance.random() / 20 if number % 3 == 0 else None):
            try:
                timeout = chance.random() / 20 if number % 5 == 0 else None
                total = await service.call(x, 1 if number % 7 == 0 else None, timeout=timeout)
            except aiocoll.CollectiveTimeout:
                assert number % 5 == 0
            except (KeyError, aiocoll.RemoteError) as error:
                assert number % 7 == 0 and isinstance(error, KeyError) == (rank == 1)
            else:
                assert number % 7 and (total == 6 * x).all()

    async with anyio.create_task_group() as tasks:
        for number in range(int(os.environ.get("AIOCOLL_SCHEDULES", 30))):
            tasks.start_soon(client, number)


def serve_then_lose_a_rank(backend):
    async def main():
        group = await aiocoll.join(backend=backend)
        async with group.serve(relay_and_sum, limit=16) as service:
            if group.rank == 2:
                aiocoll.register_type(Query)
                with pytest.raises(aiocoll.RemoteError, match=r"Query.*regist"):
                    await service.call(Query("only here"))
            await mixed_load(service, group.rank)
        await group.barrier()
        await until(lambda: not (remembered(group) or group.stats().pending))
        await group.barrier()
        with pytest.raises(aiocoll.PeerLostError) as caught:
            async with group.serve(relay_and_sum) as service:
                Ranks.report("ready")
                if group.rank == 1:
                    await anyio.to_thread.run_sync(Ranks.hear, "die")
                    os.kill(os.getpid(), signal.SIGKILL)
                while group.rank == 2 and backend != "shm":  # With shm, all are idle.
                    await service.call(np.ones(LARGE))
        return 1 in caught.value.ranks

    return anyio.run(main, backend="trio" if os.environ["AIOCOLL_RANK"] == "2" else "asyncio")


def test_on_one_host():
    outlive_rank_1(Ranks(serve_then_lose_a_rank, 3, "shm"))


def test_across_hosts(across_hosts):
    outlive_rank_1(across_hosts(serve_then_lose_a_rank))


def call_past_a_freeze(role):
    """Rank 0 freezes: as the sequencer before two calls, or as a peer in a call's transfer."""
    log_over_network(FOR_GOOD, when=lambda: role == "sequencer")
    set_limits(FOR_GOOD, served_settle_seconds=0.05)

    async def handler(scope, x, use):
        if use != "freeze":
            return await scope.allreduce(x if use == "in place" else x.copy())
        if scope.rank == 0:
            await scope.recv_object(1)
        total = scope.allreduce(np.ones(10 * LARGE))
        if scope.rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            scope.send_object(None, 0)
        return await total

    async def abandon(service, x):
        if role == "peer":
            call = asyncio.create_task(service.call(x, "freeze"))
            await asyncio.to_thread(Ranks.hear, "frozen")
            call.cancel()
            await asyncio.wait([call])
            return Ranks.report("released")
        Ranks.hear("frozen")
        writer = asyncio.create_task(service.call(x + 1, "in place", timeout=0.01))
        for _ in range(3):
            with pytest.raises(aiocoll.CollectiveTimeout, match="rank 0") as caught:
                await service.call(x, "copy", timeout=0.01)
            assert caught.value.ranks == (0,)
        assert not writer.done()  # Rank 0 could yet have its argument written.
        Ranks.report("released")
        with pytest.raises(aiocoll.CollectiveTimeout):
            await writer

    async def main():
        backend = "shm" if role == "peer" else "zmq"
        async with aiocoll.join(backend=backend, heartbeat_timeout=600) as group:
            async with group.serve(handler) as service:
                await group.barrier()
                Ranks.report("ready")
                if group.rank == 1:
                    await abandon(service, x := np.ones(1))
                    assert await service.call(x, "copy") == 2 * x
            await group.barrier()
            await until(lambda: not (remembered(group) or group.stats().pending))
            await group.barrier()

    asyncio.run(main())


@pytest.mark.parametrize("role", ["sequencer", "peer"])
def test_a_frozen_rank_does_not_hold_a_caller_that_has_given_up(role):
    with Ranks(call_past_a_freeze, 2, role) as job:
        job.expect("ready")
        if role == "sequencer":
            job.stop(0)
        assert eventually(lambda: psutil.Process(job.processes[0].pid).status() == "stopped")
        job.tell("frozen")
        job.expect("released", [1])
        job.resume(0)
        job.results()
        assert not job.stderr(0) and not job.stderr(1)


def serve_on_gpus():
    import cupy

    async def handler(scope, x, fails):
        assert isinstance(x, np.ndarray) or x.device.id == scope.rank
        if scope.rank == fails:
            raise KeyError(fails)
        for _ in range(3):  # The later ones are launched directly, where they can be.
            await scope.allreduce(x)
        scope.send(x, 1 - scope.rank, tag="unread")
        return x

    async def client(service, rank, number):
        with cupy.cuda.Device(rank):
            x = library.asarray(np.full(8, float(number)))
        with anyio.move_on_after(number / 200 if number % 3 == 1 else None):
            if number == 0:
                with pytest.raises(aiocoll.RemoteError, match="KeyError"):
                    await service.call(x, 1 - rank)
            else:
                total = await service.call(x, None)
                assert ((total if library is np else total.get()) == 8 * number).all()
                return number

    async def main(backend):
        with tempfile.TemporaryDirectory() as folder:
            given = {"world_size": 2, "address": f"ipc://{folder}/r", "backend": backend}
            joins = [aiocoll.join(rank=rank, device=rank, **given) for rank in range(2)]
            groups = [await each for each in joins]
            async with serving(groups, handler, alone=False) as services:
                async with anyio.create_task_group() as tasks:
                    for number in range(6):
                        tasks.start_soon(client, services[number % 2], number % 2, number)
                last = await client(services[0], 0, 9)
            await assert_nothing_is_left(groups)
            for closing in [group.close() for group in groups]:
                await closing
        return last

    library = cupy
    through_nccl = anyio.run(main, {"cpu": "shm", "cuda": "nccl"})
    staged = anyio.run(main, {"cpu": "shm", "cuda": "shm"}, backend="trio")
    keep_only("nccl")  # It then carries host arrays too.
    library = np
    return [through_nccl, staged, anyio.run(main, "auto")]


def test_cuda_arrays_through_nccl_and_staged():
    assert simulate(serve_on_gpus, 1, devices=2) == [[9, 9, 9]]


def abandon_a_tenth():
    sys.path.append(str(Path(__file__).parents[2] / "bench"))
    from benchmarks.served_load import memory_after

    async def main():
        async with aiocoll.join() as group:
            measured = await memory_after(group, [1000, 3000])
            await group.barrier()
            await until(lambda: not remembered(group))
            await group.barrier()
            return measured

    return asyncio.run(main())


def test_memory_is_flat_while_calls_are_abandoned():
    with Ranks(abandon_a_tenth, 2) as job:
        for (resident, objects), (resident_later, objects_later) in job.results():
            assert resident_later - resident < 2
            assert objects_later - objects < 300  # Fewer than one for each abandoned call.
