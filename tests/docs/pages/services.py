import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
from snippets import Page

import aiocoll
from aiocoll.lowlevel import reserve_address

page = Page("docs/services.md")


@page.in_test("uvicorn app:app", "# app.py")
def web_server(block, tmp_path):
    with reserve_address(None) as address:
        app = page.block("# app.py").replacing({"localhost:29500": address})
        (tmp_path / "app.py").write_text(app.text)
        in_one_terminal = {
            "--port 8000": "--uds http >&2 &\ntrap 'kill $!; wait' EXIT",
            "curl": "curl --unix-socket http --retry 80 --retry-delay 1 --retry-all-errors",
        }
        assert block.replacing(in_one_terminal).shell(tmp_path) == "10"


@page.on_ranks("async def predict")
async def served_call(block, group):
    after = await block.run(group=group, shard=np.eye(2), x=np.full(2, group.rank))
    assert after.y.tolist() == [2 * group.rank] * 2


@page.on_ranks("group.scope(")
async def scope(block, group):
    index = SimpleNamespace(search=lambda query: query + group.rank)
    after = await block.run(group=group, request_id="a", index=index, query=np.ones(1))
    assert after.scores.tolist() == [[1], [2]]


@page.on_ranks("group.channel(", ranks=3)
async def middle_stage(block, group):
    if group.rank == 1:
        await block.run(group=group, layer=np.negative)
        return
    async with group.channel(1) as channel:
        if group.rank == 0:
            for number in range(5):
                await channel.send(np.full(1, number))
        else:
            assert [batch[0] async for batch in channel] == [0, -1, -2, -3, -4]


@page.on_ranks("/healthz")
async def health(block, group):
    app = SimpleNamespace(get=lambda path: lambda function: function)
    health = block.run(group=group, app=app, Response=dict).health
    assert await health() == {"status_code": 200}
    if group.rank == 0:
        await group.send_object("you may go", 1)
        await group.wait_lost()
        assert await health() == {"status_code": 503}
    else:
        await group.recv_object(0)
        await group.close()


@page.on_ranks("exclude=error.ranks", ranks=3)
async def eviction(block, group):
    if group.rank == 2:
        await group.wait_lost()
        return
    with pytest.raises(aiocoll.CollectiveTimeout) as caught:
        # Only rank 1 has a deadline, which starts once rank 0 has made its call.
        if group.rank == 0:
            pending = group.barrier()
            await group.send_object("called", 1)
            await pending
        else:
            await group.recv_object(0)
            await group.barrier(timeout=0.05)
    # A shrink breaks the old group, so neither starts before both have the error.
    other = 1 - group.rank
    exchange = group.send_object(0, other), group.recv_object(other)
    await asyncio.gather(*exchange, return_exceptions=True)
    after = await block.run(group=group, error=caught.value)
    assert list(after.group.parent_ranks) == [0, 1]


@page.on_ranks("await group.replace()")
async def replacement(block, group):
    stopping = asyncio.Event()

    async def predict(scope):
        stopping.set()
        return await scope.allreduce(1)

    await group.barrier()
    if group.rank == 0:
        after = await block.run(group=group, predict=predict, stopping=stopping)
        assert list(after.group.parent_ranks) == [0, None]
    else:
        await group.close()
        async with aiocoll.join_running() as group, group.serve(predict) as service:
            assert await service.call() == 2
