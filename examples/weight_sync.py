"""A trainer pushes its weights to servers, which may die, restart and rejoin at any time.

    python examples/weight_sync.py trainer
    python examples/weight_sync.py server      # any number of these; kill and restart them

The trainer starts as a group of one. It grows the group when servers wait to join, and shrinks it
when one is lost.
"""

import argparse
import asyncio
import itertools

import numpy as np

import aiocoll

SHAPES = {"embedding": (1000, 256), "head": (256, 10)}


def make_weights() -> dict[str, np.ndarray]:
    return {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}


async def train(address: str) -> None:
    weights = make_weights()
    group = await aiocoll.join("weights", rank=0, world_size=1, address=address)
    for version in itertools.count(1):
        await asyncio.sleep(0.1)  # This and the next two lines stand for a training step.
        for array in weights.values():
            array += 1
        try:
            joiners = await group.wait_joiners(timeout=0)
            await group.broadcast_object([version, joiners])
            await group.broadcast(weights)
            print(f"version {version} sent to {group.world_size - 1} servers", flush=True)
            if joiners:
                group = await group.grow(None)
        except aiocoll.PeerLostError:
            # No majority is needed: the side that has the trainer is the one that goes on.
            group = await group.shrink(min_size=1)


async def serve(address: str) -> None:
    weights, incoming = make_weights(), make_weights()
    group = await aiocoll.join_running("weights", address=address)
    while True:
        try:
            version, joiners = await group.broadcast_object(None)
            # A broadcast that fails leaves its arrays undefined, so never receive into live ones.
            await group.broadcast(incoming)
            weights, incoming = incoming, weights
            means = [float(array.mean(dtype=float)) for array in weights.values()]
            print(f"serving version {version}, means {means}", flush=True)
            if joiners:
                group = await group.grow(None)
        except aiocoll.PeerLostError:
            group = await group.shrink(min_size=1)
            if group.parent_ranks[0] != 0:
                print("the trainer has gone")
                return await group.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Keep servers' weights in step with a trainer's.")
    parser.add_argument("role", choices=["trainer", "server"])
    parser.add_argument("--address", default="tcp://127.0.0.1:29400")
    options = parser.parse_args()
    asyncio.run((train if options.role == "trainer" else serve)(options.address))
