"""Many calls at once, from several tasks and streams, while the allocators reuse memory."""

import asyncio
import random
import time

from gpu_arrays import side_stream, stall
from gpu_checklist import RANK, expect
from gpu_libraries import LIBRARIES, this_gpu

_TASKS, _SECONDS = 6, 8
_COUNTS = 1, 1000, 2**16, 2**20, 3 * 2**20


def _full(library, count, value):
    """Filled on the current stream, so the host does not wait."""
    import cupy
    import torch

    if library == "cupy":
        return cupy.full(count, value, cupy.float32)
    return torch.full((count,), float(value), device=this_gpu())


def _start(group, choices, library, value, key):
    """A call that all ranks choose alike. Gives its future, its result's value, and its sends."""
    size, count, step = group.world_size, choices.choice(_COUNTS), choices.choice([1, 1, 2])
    array, root = _full(library, count * size * step, value + RANK)[::step], choices.randrange(size)
    total, before = size * value + sum(range(size)), (RANK - 1) % size
    match choices.randrange(6):
        case 0:
            return group.allreduce(array, key=key), total, []
        case 1:
            return group.allreduce(array, "max", key=key), value + size - 1, []
        case 2:
            return group.broadcast(array, root, key=key), value + root, []
        case 3:
            return group.reduce_scatter(array, key=key), total, []
        case 4:
            return group.allgather(_full(library, count, value), key=key), value, []
    sent = group.send(array, (RANK + 1) % size, tag=key)
    return group.recv(before, tag=key, like=array), value + before, [sent]


async def _task(group, number):
    library, choices, own = LIBRARIES[number % 2], random.Random(number), random.Random()
    (stream, current), deadline, calls = side_stream(library), time.monotonic() + _SECONDS, 0
    while await group.broadcast_object(time.monotonic() < deadline, 0, key=number):
        with current:
            if own.random() < 0.2:
                stall(library, 0.002)
            pending, right, sends = _start(group, choices, library, calls, number)
            _full(library, own.choice(_COUNTS), -1)  # It takes memory that was freed too soon.
        result = await (pending.on_stream(stream) if own.random() < 0.5 else pending)
        with current:
            seen = result + 0
        for future in pending, *sends:
            await future
        with current:
            expect(seen, right)
        calls += 1
    return calls


async def many_calls(group):
    return sum(await asyncio.gather(*(_task(group, number) for number in range(_TASKS))))


SCENARIOS = [many_calls]
