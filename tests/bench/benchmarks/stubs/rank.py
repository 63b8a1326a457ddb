"""One rank over the stubs. Each line of its input is a request, and it answers with a line.

It uses only what commit 0175fc2 has too.
"""

import asyncio
import ctypes
import json
import os
import sys
import time

import cupy
import numpy as np

import aiocoll

BYTES = 4096
LONGEST_BUSY_NS = 100_000_000

driver, nccl = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(os.environ["AIOCOLL_NCCL_LIBRARY"])
launches = ctypes.c_long.in_dll(nccl, "stub_launches")
launched_ns = ctypes.c_int64.in_dll(nccl, "stub_launched_ns")


async def repeat(group, array, calls, names):
    """For each call: the seconds, the CPU seconds of all threads, and the driver's calls."""
    counters = {name: ctypes.c_long.in_dll(driver, f"{name}_calls") for name in names}
    await group.allreduce(array)  # lines the ranks up
    before, launched = {name: each.value for name, each in counters.items()}, launches.value
    began, used = time.perf_counter(), time.process_time()
    for _ in range(calls):
        await group.allreduce(array)
    took, used = time.perf_counter() - began, time.process_time() - used
    assert launches.value == launched + calls
    made = {name: (each.value - before[name]) / calls for name, each in counters.items()}
    return {"time": took / calls, "cpu": used / calls, "driver": made}


async def launch(group, array, calls, lateness_ns, busy):
    """When each call was made, and when it was launched."""
    moments = []
    for _ in range(calls):
        start = max(await group.allgather_object(time.monotonic_ns())) + 1_000_000
        while time.monotonic_ns() < start + group.rank * lateness_ns:
            os.sched_yield()
        before, called = launches.value, time.monotonic_ns()
        future = group.allreduce(array)
        # Nothing in this loop gives up the GIL.
        while busy[group.rank] and launches.value == before:
            if time.monotonic_ns() > called + LONGEST_BUSY_NS:
                break
        await future
        assert launches.value == before + 1
        moments.append((called, launched_ns.value))
    return moments


async def main(rank, address):
    cupy.cuda.Device(rank).use()
    array = cupy.ndarray(np.full(BYTES // 4, rank + 1, np.float32))
    options = {"device": f"cuda:{rank}", "backend": {"cuda": "nccl"}}
    async with aiocoll.join(rank=rank, world_size=2, address=address, **options) as group:
        await group.allreduce(array)
        assert (array.host == 3).all()
        ctypes.c_int.in_dll(nccl, "stub_sums").value = 0
        print(json.dumps([aiocoll.__file__, group.backends]), flush=True)
        for name, *arguments in map(json.loads, sys.stdin):
            answer = await {"repeat": repeat, "launch": launch}[name](group, array, *arguments)
            print(json.dumps(answer), flush=True)
        await group.barrier()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), sys.argv[2]))
