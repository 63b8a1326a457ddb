"""Ranks that share this process, for the tests of scopes and served calls."""

import gc
from contextlib import asynccontextmanager

import anyio
import numpy as np
import pytest

from aiocoll._backends import selection
from aiocoll.testing import local_groups

LARGE = 100_000
PATIENCE = 60


@pytest.fixture(
    params=[
        pytest.param(("asyncio", {}, False), id="asyncio"),
        pytest.param(("asyncio", {"use_uvloop": True}, True), id="uvloop-network"),
        pytest.param(("trio", {}, False), id="trio"),
    ]
)
def setting(request):
    return request.param


@pytest.fixture
def anyio_backend(setting):
    return setting[:2]


@pytest.fixture
def groups(setting, caplog, monkeypatch):
    """Three ranks, whose log is in shared memory or goes through a sequencer."""
    if setting[2]:
        monkeypatch.setattr(selection, "all_share_memory", lambda offers: False)
    with local_groups(3, backend="zmq" if setting[2] else "shm") as groups:
        assert groups[0]._dispatcher.log.shared is not setting[2]
        yield groups
    gc.collect(1)
    assert not caplog.get_records("call")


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


def remembered(group):
    """How many keys and scopes this rank's matcher holds."""
    group._dispatcher.log.waiting()  # An idle rank has not read the latest records.
    return group._dispatcher.native.remembered()


async def assert_nothing_is_left(groups):
    totals = [group.allreduce(np.ones(1)) for group in groups]
    assert [await total for total in totals] == [len(groups)] * len(groups)
    await until(lambda: not any(map(remembered, groups)))
    for dispatcher in (group._dispatcher for group in groups):
        await until(lambda d=dispatcher: not (d.stats().pending or d.operations))
        assert not (dispatcher.inbox.boxes or dispatcher.open_scopes or dispatcher.queued)
