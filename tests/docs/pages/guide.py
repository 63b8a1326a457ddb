import asyncio

import numpy as np
import pytest
from snippets import Page

import aiocoll

page = Page("docs/guide.md")


@page.on_ranks("# hello.py")
def first_job(block, rank):
    assert block.run().printed == f"rank {rank} of 2: [3. 3. 3. 3.]\n"


@page.in_test("aiocoll run")
def launch(block, tmp_path):
    (tmp_path / "hello.py").write_text(page.block("# hello.py").text)
    assert sorted(block.shell(tmp_path).splitlines()) == [
        *(f"[{rank}] rank {rank} of 4: [10. 10. 10. 10.]" for rank in range(4)),
        "rank 0 of 1: [1. 1. 1. 1.]",
    ]


@page.on_ranks('join("workers"')
async def explicit_join(block, rank, address):
    place = {"rank=1, world_size=4": f"rank={rank}, world_size=2", "localhost:29500": address}
    group = (await block.replacing(place).run()).group
    assert (group.name, group.rank, group.closed) == ("workers", rank, True)


@page.on_ranks('rank="auto"')
async def workers(block, address):
    after = await block.replacing({"=4": "=2", "ipc:///run/api.sock": address}).run()
    assert await after.group.allgather_object(after.group.rank) == [0, 1]
    await after.group.close()


@page.on_ranks("compute()")
async def overlap(block, group):
    gradients = {"layer": [np.full(2, 2.0 * group.rank)]}
    await block.run(group=group, gradients=gradients, compute=list)
    assert gradients["layer"][0].tolist() == [1, 1]


@page.on_ranks(".wait()")
def no_loop(block):
    assert block.run().total.tolist() == [2, 2, 2]


@page.on_ranks("key=request_id")
async def keys(block, group):
    handle = block.run(group=group, shard=np.eye(2)).handle
    order = [1, 2] if group.rank else [2, 1]
    results = await asyncio.gather(*(handle(each, np.full(2, each)) for each in order))
    assert [each[0] for each in results] == [2 * each for each in order]


@page.on_ranks("key=request_id")
async def mismatch_as_shown(rank):
    async with aiocoll.join(label=f"node0:{71 + rank}") as group:
        with pytest.raises(aiocoll.MismatchError) as caught:
            await group.allreduce(np.ones(100 * (rank + 1), np.float32))
    assert f"aiocoll.MismatchError: {caught.value}\n" in page.path.read_text(), caught.value


@page.on_ranks("group.send(")
async def messages(block, group):
    after = await block.run(group=group, activations=np.full(2, group.rank))
    assert after.received.tolist() == [1 - group.rank] * 2


@page.on_ranks("broadcast_object")
async def objects(block, group):
    assert (await block.run(group=group)).config["lr"] == 0.1


@page.on_ranks("group.split(")
async def subgroups(block, group):
    after = await block.run(group=group)
    assert after.printed == f"{group.rank} 2 {after.row.parent_ranks}\n"
    await after.row.close()


@page.on_ranks("world_size(3)", ranks=3)
async def marked_test(block, group):
    test = block.run(pytest=pytest).test_sum
    assert [mark.args for mark in test.pytestmark] == [(group.world_size,)]
    await test(group)
