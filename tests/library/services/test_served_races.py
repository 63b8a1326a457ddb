"""Served calls whose ends meet: losses, cancellations of both kinds, and regrouping."""

import asyncio
import gc
import os
import random
import signal
import weakref
from collections import Counter
from contextlib import suppress

import anyio
import numpy as np
import pytest
from hosts import Hosts
from internals.limits import set_limits
from request_rig import LARGE, on_each, serving, until

import aiocoll
from aiocoll.testing import local_groups

pytestmark = pytest.mark.anyio

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class Halt(BaseException):
    pass


async def count(scope):
    return (await scope.allreduce(np.ones(1)))[0]


@on_asyncio
async def test_a_handler_may_work_for_longer_than_keys_are_remembered(monkeypatch):
    async def handler(scope, seconds):
        if seconds and scope.rank == 0:
            for _ in range(3):  # The log looks for old scopes only when it has a record.
                await anyio.sleep(seconds)
                await services[0].call(0)
        return "done"

    set_limits(monkeypatch, key_memory_seconds=0.01)
    async with (
        local_groups(2, backend="shm") as pair,
        serving(pair, handler, alone=False) as services,
    ):
        assert await services[0].call(0.02) == "done"


async def test_a_base_exception_in_a_handler_ends_only_its_call(groups):
    async def handler(scope, error):
        if error and scope.rank == 2:
            raise Halt if error == "Halt" else BaseExceptionGroup("two", [Halt(), KeyError()])
        return await count(scope)

    async with serving(groups, handler) as services:
        for error in "Halt", "BaseExceptionGroup":
            with pytest.raises(aiocoll.RemoteError, match=f"rank 2 raised {error}"):
                await services[0].call(error)
        assert await services[0].call(None) == 3


async def test_a_loss_is_not_wrapped_by_the_task_groups_of_a_body_or_a_handler(groups):
    began, errors = [], []

    async def handler(scope):
        async def wait_for_rank_2():
            began.append(scope.rank)
            with anyio.CancelScope(shield=True):
                await scope.recv(2)

        async with anyio.create_task_group() as tasks:
            if scope.rank != 2:
                tasks.start_soon(wait_for_rank_2)
            await anyio.sleep_forever()

    async def call(service):
        try:
            with anyio.CancelScope(shield=True):
                await service.call()
        except Exception as error:
            errors.append(error)
            raise

    async def work(group):
        async with group.serve(handler) as service, anyio.create_task_group() as tasks:
            if group.rank == 0:
                tasks.start_soon(call, service)
            elif group.rank == 2:
                await until(lambda: len(began) == 2)
                group.abort()
            await anyio.sleep_forever()

    caller, follower, _ = await on_each(groups, work)
    assert [type(each) for each in (caller, follower, *errors)] == [aiocoll.PeerLostError] * 3


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_cancelled_caller_gets_no_error_that_only_follows_from_another_ranks():
    async def meet(scope):
        with anyio.CancelScope(shield=True):
            try:
                await scope.barrier()
            finally:
                cancel.cancel()

    async def handler(scope):
        if scope.rank:
            raise KeyError
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(meet, scope)
            await anyio.sleep_forever()

    async with local_groups(2, backend="shm") as pair, serving(pair, handler) as services:
        with anyio.CancelScope() as cancel:
            await services[0].call()
        assert cancel.cancelled_caught


@on_asyncio
async def test_a_deadline_that_ends_a_send_which_nobody_awaits_is_not_logged(caplog):
    async def handler(scope):
        if scope.rank:
            scope.send(np.ones(1), 0)
            sent.set()
        else:
            await anyio.sleep_forever()

    sent = anyio.Event()
    async with local_groups(2, backend="shm") as pair, serving(pair, handler) as services:
        while not sent.is_set():
            with pytest.raises(aiocoll.CollectiveTimeout):
                await services[0].call(timeout=0.03)
    assert not caplog.records


@pytest.mark.parametrize(
    ("setting", "where"), [(("asyncio", {}, True), "body"), (("trio", {}, False), "task")]
)
async def test_a_stuck_rank_is_excluded_from_inside_the_block(groups, where):
    kept = {}

    async def handler(scope):
        if scope.rank == 2:
            await anyio.sleep_forever()
        await scope.barrier()

    async def evict(group, service):
        with pytest.raises(aiocoll.CollectiveTimeout):
            await service.call(timeout=0.02)
        kept[0] = await group.shrink(exclude=[2])
        if where == "body":
            with pytest.raises(aiocoll.CollectiveError):
                await service.call()
            await anyio.sleep(0.01)

    async def work(group):
        lost = False
        try:
            async with group.serve(handler) as service, anyio.create_task_group() as tasks:
                if group.rank == 0 and where == "body":
                    await evict(group, service)
                elif group.rank == 0:
                    tasks.start_soon(evict, group, service)
                    await anyio.sleep_forever()
        except aiocoll.PeerLostError:
            lost = True
        if group.rank:
            kept[group.rank] = await group.shrink()
        try:
            async with kept[group.rank].serve(count) as service:
                return lost, await service.call()
        finally:
            await kept[group.rank].close()

    evicting, follower, evicted = await on_each(groups, work)
    assert (evicting, follower) == ((where == "task", 2), (True, 2))
    assert isinstance(evicted, aiocoll.PeerLostError)


def call_until_a_rank_dies():
    async def handler(scope, x):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(count, scope)
            return await scope.allreduce(x * 1)

    async def client(group, service, size):
        for number in range(10**6):
            if (group.rank, size, number) == (0, LARGE, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            with suppress(aiocoll.CollectiveTimeout):
                x = np.full(size, float(number))
                assert (await service.call(x, timeout=0.005 if number % 2 else None) == 3 * x).all()

    async def main():
        group = await aiocoll.join(backend="zmq")
        with pytest.raises(aiocoll.PeerLostError):
            async with group.serve(handler, limit=6) as service, anyio.create_task_group() as tasks:
                for size in 1, 1, 1500, LARGE:
                    tasks.start_soon(client, group, service, size)
        async with group.shrink() as group, group.serve(handler) as service:
            return (await service.call(np.ones(1)))[0]

    return anyio.run(main, backend="trio" if os.environ["AIOCOLL_RANK"] == "2" else "asyncio")


@pytest.mark.usefixtures("forked_ranks")
def test_the_rank_that_orders_the_log_dies_while_all_hosts_call():
    with Hosts(2) as hosts:
        env = hosts.meeting()
        with hosts.ranks(call_until_a_rank_dies, [0, 0, 1], env=env) as job:
            assert job.results([1, 2]) == [2, 2]


@on_asyncio
async def test_one_rank_can_serve_alone_but_not_without_checks():
    async with local_groups(1, backend="shm") as alone:
        assert (await run_at_random(alone, True, calls=15))["answer"]
    async with local_groups(1, backend="shm", check=False) as (unchecked,):
        with pytest.raises(ValueError, match="check=False"):
            unchecked.serve(count)


async def test_calls_that_end_in_every_way_at_random(groups, setting):
    calls = int(os.environ.get("AIOCOLL_SCHEDULES", 30))
    for _ in range(2):  # The second block has the same name and the same numbers.
        ends = await run_at_random(groups, setting[0] == "asyncio", calls)
        assert ends["answer"] and ends["error"]


async def run_at_random(groups, is_asyncio, calls):
    """Every rank calls. Returns how the calls ended, having checked each and what is left."""
    chance, size = random.Random(int(os.environ.get("AIOCOLL_SEED", 0))), len(groups)
    ends, live, running, left = Counter(), weakref.WeakSet(), Counter(), []

    async def handler(scope, x, how, who):
        live.add(scope)
        running[scope.rank] += how != "inner"
        total, mine = x * (scope.rank + 1), scope.rank == who
        try:
            assert running[scope.rank] <= 4
            if mine and how == "swallows":
                with suppress(anyio.get_cancelled_exc_class()):
                    await anyio.sleep(0.005)
            elif mine and how == "nests":
                await services[scope.rank].call(x[:1], "inner", who)
            summed = scope.allreduce(total, key="$")  # As the key of the scope's outcome is.
            if mine and how in ("raises", "halts"):
                raise KeyError(who) if how == "raises" else Halt
            if size > 1:
                scope.send(x[:1].copy(), (scope.rank + 1) % size, tag="#0")
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(count, scope)
                    assert await scope.recv((scope.rank - 1) % size, tag="#0") == x[0]
            return await summed
        finally:
            running[scope.rank] -= how != "inner"
            if scope.rank == int(x[0]) % size and how != "inner":
                totals[x[0]] = total

    async def call(rank, x, how, who, timeout):
        try:
            total = await services[rank].call(x, how, who, timeout=timeout)
        except aiocoll.CollectiveTimeout:
            assert timeout is not None
            ends["timeout"] += 1
        except (aiocoll.RemoteError, KeyError, Halt) as error:
            assert how in ("raises", "halts") and getattr(error, "rank", rank) == who, error
            ends["error"] += 1
        else:
            assert how not in ("raises", "halts") and (total == x * sum(range(size + 1))).all()
            ends["answer"] += 1
        finally:
            if (total := totals.pop(x[0], None)) is not None:
                total[:] = -1
                left.append(total)

    async def client(start, cancel, after, *arguments):
        await anyio.sleep(start)
        if cancel == "anyio" or (cancel and not is_asyncio):
            with anyio.move_on_after(after):
                await call(*arguments)
        elif cancel == "timeout":
            with suppress(TimeoutError):
                async with asyncio.timeout(after):
                    await call(*arguments)
        elif cancel == "twice":
            task = asyncio.create_task(call(*arguments))
            await asyncio.sleep(after)
            while task.cancel():
                await asyncio.sleep(0)
            assert task.cancelled() or task.result() is None
        else:
            await call(*arguments)

    totals = {}
    async with serving(groups, handler, limit=4) as services, anyio.create_task_group() as tasks:
        for number in range(calls):
            x = np.full(chance.choice([1, 1, 1500, LARGE]), float(number))
            how = chance.choice(["plain", "plain", "swallows", "nests", "raises", "halts"])
            cancel = chance.choice([None, None, None, "anyio", "timeout", "twice"])
            timeout = chance.choice([None, None, chance.random() / 50])
            start, after = chance.random() * calls / 300, chance.random() / 50
            arguments = number % size, x, how, chance.randrange(size), timeout
            tasks.start_soon(client, start, cancel, after, *arguments)
    assert all((total == -1).all() for total in left)  # None was written after its call's end.
    await until(lambda: not live or (gc.collect(), not live)[1])
    return ends
