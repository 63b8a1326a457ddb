"""Streams batches through three stages, one on each rank, and times it with and without overlap.

    aiocoll run -n 3 examples/streaming_stages.py

The ranks form a ring of channels: rank 0 feeds the batches in, and gets the results back. Each
stage applies a layer, and takes ``--seconds`` more, which stands for an accelerator's time.
"""

import argparse
import time

import anyio
import numpy as np

import aiocoll

STAGES, ROWS, WIDTH = 3, 512, 64

# A real stage would load only its own layer.
LAYERS = np.random.default_rng(0).normal(0, WIDTH**-0.5, (STAGES, WIDTH, WIDTH))


async def stage(rank: int, batch: np.ndarray, seconds: float) -> np.ndarray:
    await anyio.sleep(seconds)
    return np.tanh(batch @ LAYERS[rank])


async def one_at_a_time(sink, source, batches, seconds):
    results = []
    for batch in batches:
        await sink.send(await stage(0, batch, seconds))
        results.append(await source.receive())
    return results


async def overlapped(sink, source, batches, seconds):
    async def feed() -> None:
        for batch in batches:
            # This waits only while the next stage is `capacity` batches behind.
            await sink.send(await stage(0, batch, seconds))
        await sink.send_eof()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(feed)
        return [result async for result in source]


async def main(count: int, seconds: float) -> None:
    async with aiocoll.join() as group:
        if group.world_size != STAGES:
            raise SystemExit(f"Run this on {STAGES} ranks.")
        before, after = (group.rank - 1) % STAGES, (group.rank + 1) % STAGES
        batches = np.random.default_rng(1).normal(size=(count, ROWS, WIDTH))
        for way, run in ("without", one_at_a_time), ("with", overlapped):
            await group.barrier()
            async with group.channel(before) as source, group.channel(after) as sink:
                if group.rank == 0:
                    began = time.perf_counter()
                    results = await run(sink, source, batches, seconds)
                    took = time.perf_counter() - began
                    print(f"{way} overlap: {took:.2f} s, total {np.sum(results):.6f}")
                else:
                    async for batch in source:
                        await sink.send(await stage(group.rank, batch, seconds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Stream batches through three stages.")
    parser.add_argument("--batches", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=0.02, help="for one stage of one batch")
    options = parser.parse_args()
    anyio.run(main, options.batches, options.seconds)
