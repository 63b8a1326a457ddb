"""Services, weight sync and `aiocoll.torch` with CUDA arrays. Each function is one of two ranks."""

import asyncio
import os

import numpy as np
from gpu_arrays import fetch, put, side_stream, stall
from gpu_checklist import RANK, expect
from gpu_libraries import LIBRARIES, ones, this_gpu
from gpu_training import _new_model, _train

from aiocoll.weights import Publisher, Subscriber


async def served_calls(group):
    async def double(scope, array):
        return await scope.allreduce(array * 1)

    async with group.serve(double) as service:
        arrays = [ones(LIBRARIES[i % 2]) * i for i in range(16)]
        for i, total in enumerate(await asyncio.gather(*map(service.call, arrays))):
            expect(total, 2 * i)


async def channel(group):
    """The sender changes its array as soon as `send` returns."""
    async with group.channel(1 - RANK) as ends:
        for library in LIBRARIES:
            array = ones(library, 2**18)
            for step in range(1, 9):
                if RANK:
                    expect(await ends.receive(), step)
                else:
                    await ends.send(array)
                    stall(library, 0.01)
                    array += 1


async def weight_sync(group):
    address, device = f"{os.environ['AIOCOLL_ADDRESS']}-weights", this_gpu()
    whole = (np.arange(3 * 2**20, dtype=np.float32) % 256).reshape(1024, -1)
    for library in LIBRARIES:
        if RANK:
            like = {"w": put(whole.astype(np.float16), device, library), "host": whole}
            async with Subscriber(library, address=address, like=like) as updates:
                for version in range(3):
                    update = await anext(aiter(updates))
                    assert update.version == version and update.state["w"].dtype == like["w"].dtype
                    for array in update.state.values():
                        assert (fetch(array) == whole + version + 1).all()
                    await group.barrier()
        else:
            async with Publisher(library, address=address) as publisher:
                await publisher.wait_subscribers()
                current = side_stream(library)[1]
                with current:
                    weight = put(whole.T.copy(), device, library).T
                for version in range(3):
                    with current:
                        stall(library, 0.05)
                        weight += 1
                        pending = publisher.publish({"w": weight, "host": weight}, version=version)
                    await pending
                    await group.barrier()


async def optimizer(group):
    import torch

    import aiocoll.torch

    for options in {}, {"compression": torch.bfloat16}:
        model, alone = _new_model("cuda"), _new_model("cuda")
        await aiocoll.torch.broadcast_parameters(model, group=group)

        def wrap(inner, options=options):
            return aiocoll.torch.DistributedOptimizer(inner, group, bucket_bytes=2**15, **options)

        await asyncio.to_thread(_train, model, "cuda", 2, RANK, wrap)
        _train(alone, "cuda", 2)
        close = {"rtol": 0, "atol": 1e-3 if options else 1e-5}
        torch.testing.assert_close(list(model.parameters()), list(alone.parameters()), **close)


async def pipeline(group):
    import torch

    import aiocoll.torch

    stage, alone = _new_model("cuda")[2 * RANK :][:2], _new_model("cuda")
    inputs, loss = torch.randn(12, 64).cuda().split(5), torch.nn.functional.mse_loss
    await aiocoll.torch.Pipeline(stage, group, loss=loss).train(inputs, inputs)
    sum(loss(alone(each), each) for each in inputs).backward()
    for found, right in zip(stage.parameters(), alone[2 * RANK :][:2].parameters(), strict=True):
        torch.testing.assert_close(found.grad, right.grad)


async def differentiable(group):
    import torch

    import aiocoll.torch

    x = torch.full((2,), RANK + 1.0, device="cuda", requires_grad=True)
    total = await aiocoll.torch.allreduce(x * x, group=group)
    gathered = await aiocoll.torch.allgather(x, group=group)
    sent = aiocoll.torch.send(x * 3, 1 - RANK, group=group)
    came = await aiocoll.torch.recv(1 - RANK, group=group)
    assert came.is_cuda
    await asyncio.to_thread((total.sum() + gathered.sum() + came.sum() + await sent).backward)
    expect(x.grad, 4 * (RANK + 1) + 2 + 3)


SCENARIOS = [served_calls, channel, weight_sync, optimizer, pipeline, differentiable]
