import inspect
import re
from dataclasses import dataclass
from pathlib import PosixPath

import numpy as np
from snippets import Page

import aiocoll

page = Page("docs/api.md")


def signature(block):
    name, parameters = re.fullmatch(r"aiocoll\.(\w+)(\(.*\)) -> .*\n", block.text, re.S).groups()
    shown = eval(f"(lambda {parameters[1:-1]}: None)")
    real = inspect.signature(getattr(aiocoll, name)).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in real]
    assert list(inspect.signature(shown).parameters.values()) == bare


page.in_test("-> Join[Group]")(signature)
page.in_test("-> Spawn")(signature)


@page.in_test("async def total")
def spawn(block):
    results = block.replacing({"aiocoll.spawn": "results = aiocoll.spawn"}).run().results
    assert [each.tolist() for each in results] == [[30, 30]] * 3


@page.on_ranks('"samples": 32')
async def numbers(block, group):
    grads = [np.ones(2)]
    after = await block.run(group=group, grads=grads)
    assert after.mean == 0.5 / 64
    assert after.totals["grads"] is grads
    assert grads[0].tolist() == [2, 2]


@page.on_ranks("@aiocoll.register_type")
async def registered_types(block, group):
    query = block.run(dataclass=dataclass, PosixPath=PosixPath).Query("text", np.ones(2))
    sent = [query, PosixPath("/a")] if group.rank == 0 else None
    got, path = await group.broadcast_object(sent)
    assert (type(got), got.text, got.vector.tolist()) == (type(query), "text", [1, 1])
    assert path == PosixPath("/a")


@page.on_ranks("on_stream(consumer)", gpus=2)
async def streams(block, group):
    import torch

    torch.cuda.set_device(group.rank)
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(producer):
        grads = torch.ones(2, device=f"cuda:{group.rank}")
    await block.run(group=group, grads=grads, producer=producer, consumer=consumer)
    assert grads.tolist() == [2, 2]
