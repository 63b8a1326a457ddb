"""Shared by the tests of scopes, served calls and channels."""

from contextlib import asynccontextmanager

import anyio
import numpy as np
from internals.probes import has_messages_or_scopes, has_operations, remembered

LARGE = 100_000
PATIENCE = 60


async def on_each(groups, work):
    """What ``work(group)`` gives or raises on each rank."""
    outcomes = {}

    async def run(group):
        try:
            outcomes[group.rank] = await work(group)
        except Exception as error:
            outcomes[group.rank] = error

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            for group in groups:
                tasks.start_soon(run, group)
    return [outcomes[group.rank] for group in groups]


@asynccontextmanager
async def serving(groups, handler, *, alone=True, **options):
    """Each rank's `Service`, served by a task of its own."""
    services, ready, over = {}, anyio.Event(), anyio.Event()

    async def serve(group):
        async with group.serve(handler, **options) as services[group.rank]:
            if len(services) == len(groups):
                ready.set()
            await over.wait()

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            for group in groups:
                tasks.start_soon(serve, group)
            await ready.wait()
            yield [services[group.rank] for group in groups]
            over.set()
    if alone:
        await assert_nothing_is_left(groups)


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.001)


async def assert_nothing_is_left(groups):
    totals = [group.allreduce(np.ones(1)) for group in groups]
    assert [await total for total in totals] == [len(groups)] * len(groups)
    await until(lambda: not any(map(remembered, groups)))
    await until(lambda: not any(map(has_operations, groups)))
    assert not any(map(has_messages_or_scopes, groups))


def outlive_rank_1(job):
    """Of three ranks, it is told to die once all are ready. The others must return True."""
    with job:
        job.expect("ready")
        job.tell("die")
        assert job.results([0, 2]) == [True, True]
