"""States whose every element shows its version, and parties that share this process."""

from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import numpy as np

from aiocoll.lowlevel import reserve_address
from aiocoll.weights import Publisher, Shard, Subscriber

SMALL = {"weight": (6, 4), "bias": (5,), "empty": (0, 3)}
# With `small_buckets`, many more than a chain has on their way.
LARGE = {**SMALL, **{f"layer{n}": (256, 256) for n in range(16)}}


def state(version, shapes=SMALL, rank=0, size=1, dim=0):
    """Tensors that lack ``dim`` are whole on every rank."""
    made = {}
    for number, (name, shape) in enumerate(shapes.items()):
        whole = np.arange(np.prod(shape), dtype="float32").reshape(shape)
        whole += version * 1000 + number
        made[name] = whole
        if size > 1 and dim < len(shape):
            parts = np.array_split(whole, size, dim)
            offset = [0] * len(shape)
            offset[dim] = sum(part.shape[dim] for part in parts[:rank])
            made[name] = Shard(parts[rank].copy(), shape, offset)
    return made


def check(version, got, *layout):
    expected = state(version, *layout)
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert np.array_equal(*(getattr(it, "array", it) for it in (got[name], value))), name
    return version


async def gather(*awaitables):
    """The results, with each exception in its result's place."""
    results = [None] * len(awaitables)

    async def run(index):
        try:
            results[index] = await awaitables[index]
        except Exception as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index in range(len(awaitables)):
            tasks.start_soon(run, index)
    return results


@asynccontextmanager
async def entered(*parties):
    """Enters and leaves them all at once, as ranks in separate processes would."""
    stacks = [AsyncExitStack() for _ in parties]
    try:
        for result in await gather(*map(AsyncExitStack.enter_async_context, stacks, parties)):
            if isinstance(result, Exception):
                raise result
        yield parties
    finally:
        with anyio.CancelScope(shield=True):
            assert not any(await gather(*(stack.aclose() for stack in stacks)))


def publish_alone(state):
    with reserve_address(None) as address, Publisher("policy", address=address) as publisher:
        publisher.publish(state, version=1).wait()


def subscribe_alone(like):
    with reserve_address(None) as address, Subscriber("policy", address=address, like=like):
        pass


def synced(state, like):
    """What a subscriber with this ``like`` gets of the state."""
    with (
        reserve_address(None) as address,
        Publisher("policy", address=address) as publisher,
        Subscriber("policy", address=address, like=like) as updates,
    ):
        publisher.wait_subscribers().wait()
        publisher.publish(state, version=1).wait()
        return next(updates).state


def subscriber(address, shapes=SMALL, **options):
    return Subscriber("policy", address=address, like=state(0, shapes), **options)


def assert_same(value, expected):
    if isinstance(expected, Shard):
        assert (value.shape, value.offset) == (expected.shape, expected.offset)
        value, expected = value.array, expected.array
    assert (type(value), value.dtype, value.shape) == (np.ndarray, expected.dtype, expected.shape)
    assert value.tobytes() == expected.tobytes()
