"""What only a real GPU can prove. Each function is one rank of a job, and returns what it saw.

``nbytes`` is the size of a large array, so that the simulator can run them too.
"""

import asyncio
import ctypes
import gc
import importlib
import os
import signal
import statistics
import time

import gpu_arrays
import numpy as np
from aiocoll_nccl import NcclBackend, _finding, _library
from device_scenarios import raises
from gpu_arrays import fetch

import aiocoll
from aiocoll._cuda.device import Allocation, Event, get_device

RANK = int(os.environ.get("AIOCOLL_RANK", 0))
VICTIM = 2


class Gpu:
    def __init__(self, library=None):
        self.library = library or gpu_arrays.libraries("cuda")[0]
        self.device = f"cuda:{RANK % gpu_arrays.count(self.library)}"
        gpu_arrays.select(self.device, self.library)

    def join(self, name="default"):
        return aiocoll.join(name, device=self.device, backend={"cuda": "nccl"})

    def put(self, values):
        return gpu_arrays.put(values, self.device, self.library)

    def full(self, nbytes, value):
        return self.put(np.full(nbytes // 4, value, np.float32))


def expect(array, value):
    values = fetch(array)
    assert (values == value).all(), f"expected {value}, and found {np.unique(values)[:5]}"


async def one_rank(nbytes):
    gpu = Gpu()
    async with gpu.join() as group:
        expect(await group.allreduce(gpu.full(nbytes, 3)), 3)
        sent = group.send(gpu.full(nbytes, 4), 0)
        expect(await group.recv(0), 4)
        await sent
        nccl = _library.load()
        names = gpu_arrays.libraries("cuda")
        return {
            "nccl": f"{_finding.spell(nccl.version)} from {nccl.path}",
            "backends": group.backends,
            **{name: importlib.import_module(name).__version__ for name in names},
        }


async def reductions(nbytes):
    """Every op and dtype against NumPy, with integers that wrap and floats that are NaN."""
    # Here, since it brings ml_dtypes, whose import takes longer than most cases.
    from aiocoll.testing._conformance.reference import OPS, UFUNCS

    gpu, random, checked = Gpu(), np.random.default_rng(0), 0
    async with gpu.join() as group:
        for dtype in map(np.dtype, "?bBhHiIlLefdFD"):
            limit = {"b": 2, "i": 120, "u": 250}.get(dtype.kind, 8)
            table = random.integers(0, limit, (group.world_size, 60)).astype(dtype)
            if dtype.kind == "f":
                np.fill_diagonal(table, np.nan)
            for op in OPS[dtype.name]:
                found = fetch(await group.allreduce(gpu.put(table[RANK]), op))
                if op == "avg":
                    close = 4 * np.finfo(dtype).eps
                    np.testing.assert_allclose(found, table.mean(0), close, err_msg=str(dtype))
                else:
                    right = UFUNCS[op].reduce(table, dtype=dtype)
                    np.testing.assert_array_equal(found, right, f"{op} of {dtype}")
                checked += 1
        with raises((TypeError, ValueError), "avg"):
            group.allreduce(gpu.put(np.ones(1, np.int32)), "avg")
        await group.barrier()
    return {"pairs": checked}


async def slow_producer(nbytes):
    for library in gpu_arrays.libraries("cuda"):
        gpu = Gpu(library)
        async with gpu.join() as group:
            await group.allreduce(gpu.full(nbytes, 0))
            stream, current = gpu_arrays.side_stream(library)
            with current:
                array = gpu.full(nbytes, 0)
                for _ in range(500):
                    array += 1
                pending = group.allreduce(array)
            await pending.on_stream(stream)
            with current:
                expect(array + 1, 500 * group.world_size + 1)
            await pending
            await group.barrier()


async def dropped_input(nbytes):
    """The allocator would hand the memory out again at once, were it not held."""
    gpu = Gpu()
    async with gpu.join() as group:
        if RANK == 0:
            waiting = asyncio.ensure_future(group.allgather(gpu.full(nbytes, 1)))
            await asyncio.sleep(0)
            waiting.cancel()
            del waiting
            gc.collect()
            fresh = [gpu.full(nbytes, -1) for _ in range(4)]
            await group.send_object(None, 1)
            await group.allreduce(gpu.full(4, 0))
            for array in fresh:
                expect(array, -1)
        else:
            await group.recv_object(0)
            expect(await group.allgather(gpu.full(nbytes, 1)), 1)
            await group.allreduce(gpu.full(4, 0))


async def head_to_head(nbytes):
    gpu, other = Gpu(), 1 - RANK
    async with gpu.join() as group:
        for _ in range(2):  # While connecting, and once connected.
            sent = group.send(gpu.full(nbytes, RANK), other)
            expect(await group.recv(other), other)
            await sent
        await group.barrier()


async def two_groups(nbytes):
    """Each rank starts with another group. A first launch of each kind waits for the peer's."""
    gpu, size = Gpu(), int(os.environ["AIOCOLL_WORLD_SIZE"])

    async def work(group, value):
        for step, each in enumerate([4, nbytes, 4, nbytes], value):
            expect(await group.allreduce(gpu.full(each, step)), step * size)
            sent = group.send(gpu.full(each, step + RANK), (RANK + 1) % size)
            expect(await group.recv((RANK - 1) % size), step + (RANK - 1) % size)
            await sent
            expect(await group.allgather(gpu.full(each, step)), step)

    async with gpu.join("one") as one, gpu.join("other") as other:
        groups = [(one, 10), (other, 20)][:: -1 if RANK % 2 else 1]
        pending = [(group.allreduce(gpu.full(nbytes, value)), value) for group, value in groups]
        for future, value in pending:
            expect(await future, value * size)
        await asyncio.gather(*(work(group, value) for group, value in groups))
        await asyncio.gather(one.barrier(), other.barrier())


async def late_peer(nbytes):
    """Meanwhile the loop runs, and so does a kernel that has never been loaded."""
    gpu = Gpu()
    array, other = gpu.full(nbytes, 1), gpu.put(np.arange(8, dtype=np.int16))
    async with gpu.join() as group:
        await asyncio.sleep(RANK)
        pending, longest = group.allreduce(array), 0
        assert fetch(other * other).tolist() == [i * i for i in range(8)]
        while not pending.done():
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            longest = max(longest, time.perf_counter() - began - 0.001)
        expect(await pending, 2)
        await group.barrier()
    return {"longest stall, ms": round(1000 * longest, 2)}


def _die_at(function):
    call = _library.Library.call

    def calling(self, name, *arguments):
        if name == function:
            time.sleep(0.3)  # So that the others are waiting in NCCL.
            os.kill(os.getpid(), signal.SIGKILL)
        call(self, name, *arguments)

    if RANK == VICTIM:
        _library.Library.call = calling


async def killed_while_opening(nbytes):
    _die_at("ncclCommInitRankConfig")
    with raises(aiocoll.PeerLostError, f"rank {VICTIM}"):
        await Gpu().join()


async def _survive(nbytes, healthy):
    if RANK == VICTIM:  # A direct launch would get past `_die_at`. The others keep theirs.
        NcclBackend.launch_function = lambda *_: None
    gpu = Gpu()
    async with gpu.join() as group:
        for _ in range(healthy):
            expect(await group.allreduce(gpu.full(nbytes, 1)), 3)
        await group.barrier()
        _die_at("ncclAllReduce")
        with raises(aiocoll.PeerLostError, f"rank {VICTIM}"):
            await group.allreduce(gpu.full(nbytes, 1))
        async with group.shrink() as smaller:
            expect(await smaller.allreduce(gpu.full(nbytes, 1)), 2)
            await smaller.barrier()


async def killed_while_connecting(nbytes):
    await _survive(nbytes, 0)


async def killed_in_an_operation(nbytes):
    await _survive(nbytes, 2)


async def abort_and_join_again(nbytes):
    gpu = Gpu()
    for _ in range(2):
        group = await gpu.join()
        expect(await group.allreduce(gpu.full(nbytes, 1)), 2)
        if RANK == 0:
            await group.recv_object(1)
            group.abort()
        else:
            waiting = group.allreduce(gpu.full(nbytes, 1))
            await asyncio.gather(group.send_object(None, 0), return_exceptions=True)
            with raises(aiocoll.PeerLostError):
                await waiting
        await group.close()


async def exit_without_closing(nbytes):
    gpu = Gpu()
    group = await gpu.join()
    expect(await group.allreduce(gpu.full(nbytes, 1)), 2)
    await group.barrier()


def _median_us(action):
    times = []
    for _ in range(50):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return round(1e6 * statistics.median(times), 1)


def latencies(nbytes):
    """Microseconds for a message to oneself: through aiocoll, and in bare NCCL each way."""
    gpu = Gpu()
    device, nccl = get_device(0), _library.load()
    stream, state = device.new_stream(), ctypes.c_int()
    memory = Allocation(device, 512, stream)
    source, target = gpu.full(4, 1), gpu.full(4, 0)

    def settle():
        state.value = _library.IN_PROGRESS
        while state.value == _library.IN_PROGRESS:
            nccl.call("ncclCommGetAsyncError", comm, ctypes.byref(state))
        assert state.value == _library.SUCCESS

    def launch():
        nccl.call("ncclGroupStart")
        nccl.call("ncclSend", memory.address, 4, 1, 0, comm, stream)
        nccl.call("ncclRecv", memory.address + 256, 4, 1, 0, comm, stream)
        nccl.call("ncclGroupEnd")
        settle()
        return Event(device, stream)

    def poll():
        event = launch()
        while not event.done():
            os.sched_yield()

    def message():
        for future in group.send(source, 0), group.recv(0, out=target):
            future.wait()

    with gpu.join() as group:
        found = {"aiocoll": _median_us(message)}
    with device.current():
        for blocking, mode in enumerate(["non-blocking", "blocking"]):
            comm, config = ctypes.c_void_p(), _library.non_blocking()
            config.blocking = blocking
            unique = _library.UniqueId.from_buffer_copy(nccl.new_unique_id())
            nccl.call(
                "ncclCommInitRankConfig", ctypes.byref(comm), 1, unique, 0, ctypes.byref(config)
            )
            settle()
            found[f"{mode}, sleeping"] = _median_us(lambda: launch().wait())
            found[f"{mode}, polling"] = _median_us(poll)
            nccl.call("ncclCommDestroy", comm)
    return found
