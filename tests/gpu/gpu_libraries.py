"""What depends on how the real torch, CuPy and JAX behave. Each function is one of two ranks."""

import asyncio
import gc
import importlib.util
import os
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
from device_scenarios import raises
from gpu_arrays import fetch, put, side_stream, stall
from gpu_checklist import RANK, expect

import aiocoll

LIBRARIES = "torch", "cupy"


def ones(library, count=1024):
    return put(np.ones(count, np.float32), this_gpu(), library)


def this_gpu():
    import torch

    return f"cuda:{torch.cuda.current_device()}"


async def mixed_libraries(group):
    """One rank has torch's arrays and the other CuPy's, whose results are of their own kind."""
    library, device = LIBRARIES[RANK], this_gpu()
    table = np.arange(24, dtype=np.float32).reshape(4, 6)
    mine = put(table, device, library)
    gathered = await group.allgather(mine.T[::2])
    assert type(gathered) is type(mine)
    assert (fetch(gathered) == table.T[::2]).all()
    await group.allreduce({"column": mine[:, 1], "count": 1, "other": ones(LIBRARIES[0])})
    assert (fetch(mine) == table * [1, 2, 1, 1, 1, 1]).all()
    for like in None, mine, table:
        sent = group.send(mine, 1 - RANK)
        came = await group.recv(1 - RANK, like=like)
        await sent
        assert type(came).__module__.startswith(
            LIBRARIES[1 - RANK] if like is None else type(like).__module__
        )
        assert (fetch(came) == fetch(mine)).all()
    for number, came in enumerate(await group.allgather_object({"array": mine})):
        assert type(came["array"]).__module__.startswith(LIBRARIES[number])
        assert (fetch(came["array"]) == fetch(mine)).all()


async def every_kind_of_stream(group):
    """The producer is slow, so a call that did not follow it would add up the old values."""
    import cupy
    import torch

    def streams():
        stream, current = side_stream("torch")
        for given in None, stream, stream.cuda_stream:
            yield "torch", current, given
        yield "torch", (generic := torch.Stream("cuda")), generic
        yield "torch", torch.cuda.stream(torch.cuda.default_stream()), None
        for stream in side_stream("cupy")[0], cupy.cuda.Stream.null, cupy.cuda.Stream.ptds:
            yield "cupy", stream, None
            yield "cupy", stream, stream

    for library, current, given in streams():
        for step in 1, 2:  # The second is not contiguous.
            with current:
                array = ones(library)[::step]
                stall(library, 0.05)
                array += 1
                pending = group.allreduce(array) if given is None else None
            expect(await (pending or group.allreduce(array, stream=given)), 4)


async def exchange_protocols(group):
    def dlpack(array):
        names = "__dlpack__", "__dlpack_device__"
        return type("Exported", (), {name: staticmethod(getattr(array, name)) for name in names})()

    def interface(array):
        return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)

    for library, export in ("torch", dlpack), ("cupy", dlpack), ("cupy", interface):
        for step in 1, 2:
            with side_stream(library)[1]:
                array = ones(library)[::step]
                stall(library, 0.05)
                array += 1
                pending = group.allreduce(export(array))
            await pending
            expect(array, 4)
            expect(await group.allgather(export(array)), 4)


async def torchs_dtypes_and_tensors(group):
    import torch

    for dtype in torch.float16, torch.bfloat16, torch.float32, torch.float64:
        for op, right in ("min", 0), ("max", 1):
            values = torch.full((3,), RANK, dtype=dtype, device="cuda")
            values[RANK] = torch.nan
            await group.allreduce(values, op)
            assert values.isnan().tolist() == [True, True, False] and values[2] == right
    small = torch.tensor([1.0, 2.0], device="cuda").to(torch.float8_e4m3fn)
    assert (await group.allgather(small)).float().tolist() == [[1, 2]] * 2
    weight = torch.nn.Parameter(torch.ones(4, 4, device="cuda"))
    with torch.inference_mode():
        inferred = torch.ones(4, 4, device="cuda")
        pending = group.allreduce([weight, inferred.T, torch.ones(0, device="cuda")])
    await pending
    expect(weight.detach() + inferred, 4)
    conjugate = torch.full((2,), 1j, device="cuda").conj()
    expect(await group.allgather(conjugate), -1j)


async def jax_arrays(group):
    if not importlib.util.find_spec("jax"):
        return "there is no JAX"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    array = jax.numpy.ones(1024) * (RANK + 1)
    total = await group.allreduce(array)
    assert isinstance(total, jax.Array) and total.devices() == array.devices()
    assert (total == 3).all() and (array == RANK + 1).all()
    gathered = await group.allgather(array)
    assert fetch(gathered)[:, 0].tolist() == [1, 2]
    return f"{jax.__version__} on {array.device.platform}"


async def graph_capture(group):
    """A call is refused in a capture. One that ends meanwhile does not spoil the capture."""
    import torch

    array, counter = ones("torch"), ones("torch")
    for attempt in range(3):  # While connecting, from the launch thread, and directly.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        counter += 0
        torch.cuda.synchronize()
        if RANK:
            await asyncio.sleep(0.2)
        pending = group.allreduce(array, "max" if attempt == 1 else "avg")
        with torch.cuda.stream(stream):
            graph.capture_begin()
            counter += 1
            pending.wait()
            with raises(ValueError, "capturing"):
                group.allreduce(array)
            graph.capture_end()
        graph.replay()
        expect(counter, attempt + 2)
        expect(array, 1)


@contextmanager
def _no_room():
    import torch

    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


async def out_of_memory(group):
    import torch

    array = ones("torch", 2**23)
    await group.allreduce(array)
    if RANK:
        with _no_room(), raises(torch.OutOfMemoryError):
            group.allgather(array)
        with _no_room(), raises(aiocoll.BackendError):
            await group.recv(0)
    else:
        with raises(aiocoll.WithdrawnError):
            await group.allgather(array)
        await asyncio.gather(group.send(array, 1), return_exceptions=True)
    expect(await group.allreduce(array), 4)


async def nothing_is_kept(group):
    import cupy
    import torch

    async def calls():
        for library in LIBRARIES:
            array = ones(library, 2**16)
            await group.allreduce([array[::2], ones(library)], "max")
            sent = group.send(await group.allgather(array), 1 - RANK)
            await group.recv(1 - RANK)
            await sent

    def in_use():
        gc.collect()
        return torch.cuda.memory_allocated() + cupy.get_default_memory_pool().used_bytes()

    before = in_use()
    for _ in range(20):
        await calls()
    deadline = time.monotonic() + 5
    await group.barrier()
    while in_use() > before:
        assert time.monotonic() < deadline, "arrays are still held"
        await asyncio.sleep(0.01)


SCENARIOS = [
    mixed_libraries,
    every_kind_of_stream,
    exchange_protocols,
    torchs_dtypes_and_tensors,
    graph_capture,
    out_of_memory,
    nothing_is_kept,
    jax_arrays,
]
