"""One rank of a benchmark against torch.distributed, on the same tensors.

Both use the same NCCL. Where aiocoll stages through shm, torch stages through Gloo.
"""

import os
import statistics
import time

import aiocoll

GOAL = 1.05
GOAL_FROM_BYTES = 16 * 2**20
_ROUNDS, _CALLS = 9, 4


async def benchmark(sizes, device_type="cuda", backend="nccl"):
    """The median milliseconds of a finished float32 allreduce, as (ours, torch's) for each size."""
    import torch
    import torch.distributed as dist

    rank, on_gpu = int(os.environ["AIOCOLL_RANK"]), device_type == "cuda"
    device = f"cuda:{rank % torch.cuda.device_count()}" if on_gpu else "cpu"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpu and backend == "nccl" else "gloo",
        init_method=f"{os.environ['AIOCOLL_ADDRESS']}-torch",
        rank=rank,
        world_size=int(os.environ["AIOCOLL_WORLD_SIZE"]),
    )

    async def theirs(tensor):
        dist.all_reduce(tensor)
        if on_gpu:
            torch.cuda.current_stream().synchronize()

    found, backends = {}, {"cuda": backend} if on_gpu else "auto"
    async with aiocoll.join(device=device, backend=backends) as group:
        for nbytes in sizes:
            tensor = torch.zeros(nbytes // 4, device=device)
            times = {group.allreduce: [], theirs: []}
            for _ in range(_ROUNDS):  # They alternate, so that both meet the same noise.
                for allreduce, taken in times.items():
                    await allreduce(tensor.fill_(1))
                    for _ in range(_CALLS):
                        began = time.perf_counter()
                        await allreduce(tensor)
                        taken.append(1000 * (time.perf_counter() - began))
                    assert (tensor == float(group.world_size) ** (_CALLS + 1)).all()
            found[nbytes] = [statistics.median(taken) for taken in times.values()]
        await group.barrier()
    dist.destroy_process_group()
    return found


def judge(results):
    """A row for each size, by the slowest rank."""
    rows = []
    for nbytes in results[0]:
        ours, theirs = (max(each[nbytes][side] for each in results) for side in (0, 1))
        goal = "none" if nbytes < GOAL_FROM_BYTES else "met" if ours <= GOAL * theirs else "missed"
        times = {"aiocoll, ms": ours, "torch, ms": theirs, "ratio": ours / theirs}
        rows.append({"bytes": nbytes, **{k: round(v, 3) for k, v in times.items()}, "goal": goal})
    return rows
