"""The one job, of three ranks, whose results test_process_group.py examines."""

import copy
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from distributed_calls import BEYOND_GLOO, SHARED_WITH_GLOO, N
from job_outcomes import attempt, failure
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import aiocoll
import aiocoll.torch
from aiocoll.testing import Ranks

BRIEF = timedelta(seconds=0.4)


def make_model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2)
    return torch.nn.Sequential(*layers).double()


def train(model, rows):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in torch.randn(4, 2 * N, 5, dtype=torch.float64):
        optimizer.zero_grad()
        model(batch[rows]).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def ddp(group):
    rows = slice(dist.get_rank(), None, N)
    variants = {}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}
    seen = [train(DistributedDataParallel(make_model(), **each), rows) for each in variants]
    return seen, [train(make_model(), slice(None))] * len(variants)


def ddp_join(group):
    def uneven(group, divide):
        model = DistributedDataParallel(make_model(), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with model.join(divide_by_initial_world_size=divide):
            for step in range(1 + dist.get_rank()):
                optimizer.zero_grad()
                model(torch.full((1, 5), step + dist.get_rank()).double()).sum().backward()
                optimizer.step()
        return [parameter.detach() for parameter in model.parameters()]

    gloo = dist.new_group(backend="gloo", timeout=timedelta(seconds=30))
    return [[uneven(each, divide) for divide in (True, False)] for each in (group, gloo)]


def fsdp(group):
    mesh, model = init_device_mesh("cpu", (N,)), make_model()
    alone = copy.deepcopy(model)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    shards = train(model, slice(dist.get_rank(), None, N))
    return [shard.full_tensor() + 0 for shard in shards], train(alone, slice(None))


def mismatches(group):
    def start():
        return dist.all_reduce(t, async_op=True)

    t = torch.ones(2 + (dist.get_rank() == 1))
    model = DistributedDataParallel(make_model())
    loss = model(torch.ones(1, 5).double()).sum()
    return {
        "blocking": failure(lambda: dist.all_reduce(t)),
        "wait": failure(lambda: start().wait()),
        "future": failure(lambda: start().get_future().wait()),
        "barrier": failure(lambda: (start(), dist.barrier())),
        "next barrier": failure(dist.barrier),
        "ddp": failure(dist.barrier if dist.get_rank() == 1 else loss.backward),
    }


def timeouts(group):
    hasty, t = dist.new_group(), torch.ones(2)
    hasty.set_timeout(BRIEF)
    seen = {}
    if dist.get_rank() == 0:
        seen["async"] = failure(lambda: dist.all_reduce(t, group=hasty, async_op=True).wait())
        seen["recv"] = failure(lambda: dist.recv(t, 2, hasty, tag=7))
    hasty = dist.new_group()
    punctual = dist.all_reduce(t, group=hasty, async_op=True) if dist.get_rank() == 1 else None
    dist.barrier()
    if punctual is not None:
        seen["blocking"] = failure(punctual.wait)
    if dist.get_rank() == 0:
        hasty.set_timeout(BRIEF)
        seen["blocking"] = failure(lambda: dist.all_reduce(t, group=hasty))
        work = dist.barrier(async_op=True)
        seen["wait"] = failure(lambda: work.wait(BRIEF / 10))
    dist.barrier(dist.new_group())
    (work if dist.get_rank() == 0 else dist.barrier(async_op=True)).wait()
    return seen


def bad_arguments(group):
    t = torch.ones(N)
    return [
        failure(lambda: dist.all_gather_single(torch.ones(2), t)),
        failure(lambda: dist.all_to_all_single(t, t, [1, 1], [1, 1, 1])),
        failure(lambda: dist.all_reduce(t, dist.ReduceOp.BAND)),
    ]


def everything(folder):
    rank = int(os.environ["AIOCOLL_RANK"])
    torch.set_num_threads(1)
    users = aiocoll.join().wait()
    os.environ.update(AIOCOLL_RANK="7", AIOCOLL_WORLD_SIZE="9", AIOCOLL_TOKEN=f"only {rank}'s")
    store = dist.FileStore(f"{folder}/store", N)
    place = {"store": store, "rank": rank, "world_size": N, "timeout": timedelta(seconds=30)}
    dist.init_process_group("aiocoll", **place)
    world, gloo = dist.group.WORLD, dist.new_group(backend="gloo", timeout=place["timeout"])
    seen = {c.__name__: (attempt(c, world), attempt(c, gloo)) for c in SHARED_WITH_GLOO}
    for case in [*BEYOND_GLOO, ddp, ddp_join, fsdp, mismatches, timeouts, bad_arguments]:
        seen[case.__name__] = attempt(case, world)
    dist.barrier()
    gathered = torch.zeros(2, 2 * N).t()
    dist.all_gather_single(gathered, torch.ones(2, 2), async_op=True)
    dist.destroy_process_group()
    seen["last"] = gathered.sum().item()
    seen["destroyed"] = failure(world.barrier)

    if rank == 0:
        seen["alone"] = failure(
            lambda: dist.init_process_group("aiocoll", **{**place, "timeout": BRIEF})
        )
        dist.distributed_c10d._world.group_count = 0  # torch counts a group that failed to form.
    users.barrier().wait()
    dist.init_process_group("aiocoll", **place)
    dist.all_reduce(total := torch.ones(1))
    seen["again"] = dist.get_backend(), total.item()
    seen["users"] = aiocoll.get_group() is users, users.allgather_object(rank).wait()

    model = DistributedDataParallel(make_model())
    loss = model(torch.ones(1, 5).double()).sum()
    os.environ["AIOCOLL_RANK"] = str(rank)
    if rank == 2:
        store.wait(["ready 0", "ready 1"])
        Ranks.report("result", seen)
        os._exit(0)
    store.set(f"ready {rank}", "")
    seen["lost"] = failure(loss.backward)
    work = dist.all_reduce(total, async_op=True)
    seen["lost barrier"], seen["lost work"] = failure(dist.barrier), failure(work.wait)
    return seen  # With no destroy_process_group.


def across_hosts(store_host):
    rank = int(os.environ["AIOCOLL_RANK"])
    host = "localhost" if rank == 0 else store_host
    dist.init_process_group("aiocoll", init_method=f"tcp://{host}:29500", rank=rank, world_size=2)
    dist.all_reduce(total := torch.full((2,), rank + 1.0))
    dist.destroy_process_group()
    return total.tolist()
