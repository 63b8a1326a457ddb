from types import SimpleNamespace

from snippets import Page

import aiocoll

page = Page("docs/gpu.md")
page.cannot_run("make gpu-wheels", "It needs a real GPU")


def values(tensor):
    return tensor.cpu().numpy().tolist()


@page.on_ranks("LOCAL_RANK", gpus=2)
async def first_job(block, rank):
    import torch

    launched = SimpleNamespace(environ={"LOCAL_RANK": str(rank)})
    after = await block.run(os=launched, torch=torch)
    assert values(after.gradient) == [1] * 4


@page.on_ranks("on_stream(compute)", gpus=2)
async def streams(block, rank):
    import torch

    torch.cuda.set_device(rank)
    compute = torch.cuda.Stream()
    with torch.cuda.stream(compute):
        layer = torch.full((2, 2), rank, dtype=torch.float32, device="cuda")
        errors = torch.ones(2, 2, device="cuda")
    async with aiocoll.join(device=f"cuda:{rank}") as group:
        after = await block.run(
            torch=torch, group=group, compute=compute, layer=layer, errors=errors
        )
        with torch.cuda.stream(compute):
            assert values(after.gradient) == [[1, 1], [1, 1]]
        await after.pending


@page.on_ranks("join_devices", ranks=1, gpus=2)
async def two_devices(block):
    import torch

    a, b = (torch.full((2,), 1.0 + index, device=f"cuda:{index}") for index in range(2))
    after = await block.run(a=a, b=b)
    assert values(after.a) == values(after.b) == [3, 3]
