"""The torch backend under torch's own wrappers. Each function is one rank of a job.

A model that the ranks train must end up as one that a single process trains on all their data.
"""

import os
from contextlib import nullcontext
from datetime import timedelta

from gpu_arrays import stall

_WIDTH, _BATCH, _STEPS = 64, 8, 4


def run(scenarios, device_type="cuda"):
    """Gives the backends that the default group took, and torch's release."""
    import torch
    import torch.distributed as dist

    import aiocoll.torch

    rank, size = int(os.environ["AIOCOLL_RANK"]), int(os.environ["AIOCOLL_WORLD_SIZE"])
    device = torch.device(device_type)
    if device_type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
        torch.zeros(1, device=device)  # Until CUDA has started, a DeviceMesh picks a GPU itself.
    store = f"{os.environ['AIOCOLL_ADDRESS']}-training"
    dist.init_process_group("aiocoll", store, timedelta(seconds=120), size, rank)
    for scenario in scenarios:
        scenario(device)
    dist.all_reduce(torch.zeros(1, device=device))  # A mesh may have used only its own groups.
    backends = dict(aiocoll.get_group(f"aiocoll.torch/{dist.group.WORLD.group_name}").backends)
    dist.barrier()
    dist.destroy_process_group()
    return {"backends": backends, "torch": str(torch.__version__)}


def _new_model(device):
    import torch
    from torch.nn import Linear, Sequential, Tanh

    torch.manual_seed(0)
    blocks = [
        Sequential(Linear(_WIDTH, 2 * _WIDTH), Tanh(), Linear(2 * _WIDTH, _WIDTH)) for _ in range(3)
    ]
    return Sequential(*blocks).to(device)


def _train(model, device, replicas, replica=None, wrap=lambda optimizer: optimizer):
    """With no ``replica``, on the data of all."""
    import torch

    optimizer = wrap(torch.optim.SGD(model.parameters(), lr=0.5))
    random = torch.Generator().manual_seed(1)
    for _ in range(_STEPS):
        data = torch.randn(replicas, _BATCH, _WIDTH, generator=random)
        x = (data.flatten(0, 1) if replica is None else data[replica]).to(device)
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()


def _train_and_compare(model, device, replicas, replica):
    import torch

    _train(model, device, replicas, replica)
    _train(alone := _new_model(device), device, replicas)
    for found, right in zip(model.parameters(), alone.parameters(), strict=True):
        whole = found.full_tensor() if hasattr(found, "full_tensor") else found
        torch.testing.assert_close(whole.detach().cpu(), right.detach().cpu(), rtol=0, atol=1e-5)


def ddp(device):
    """Plainly, and then with a hook on a side stream, which the future's events must order."""
    import torch
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    on_gpu = device.type == "cuda"
    for hooked in False, True:
        with torch.cuda.stream(torch.cuda.Stream()) if hooked and on_gpu else nullcontext():
            model = torch.nn.parallel.DistributedDataParallel(
                _new_model(device), bucket_cap_mb=0.05
            )
            if hooked:
                model.register_comm_hook(None, allreduce_hook)
            _train_and_compare(model, device, dist.get_world_size(), dist.get_rank())


def _shard(model, mesh, device):
    from torch.distributed.fsdp import fully_shard

    for module in *model, model:
        fully_shard(module, mesh=mesh)
    _train_and_compare(model, device, mesh.size(), mesh.get_local_rank())


def fsdp2(device):
    import torch.distributed as dist

    _shard(_new_model(device), dist.init_device_mesh(device.type, (dist.get_world_size(),)), device)


def fsdp2_with_tp(device):
    """Two groups on each GPU, whose calls come from different streams and threads."""
    import torch.distributed as dist
    from torch.distributed.tensor import parallel

    shape, model = (dist.get_world_size() // 2, 2), _new_model(device)
    mesh = dist.init_device_mesh(device.type, shape, mesh_dim_names=("data", "tensor"))
    for block in model:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh["tensor"], plan)
    _shard(model, mesh["data"], device)


def torch_calls(device):
    """Messages before any collective, as a pipeline sends them, and then what wrappers call."""
    import torch
    import torch.distributed as dist

    rank, size = dist.get_rank(), dist.get_world_size()
    ranks, before = list(range(size)), (rank - 1) % size

    def tensor(*values):
        return torch.tensor(values, dtype=torch.float32).to(device)

    for _ in range(2):  # While connecting, and once connected.
        came = tensor(-1)
        send = dist.P2POp(dist.isend, tensor(rank), (rank + 1) % size)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, came, before)]):
            work.wait()
        assert came.tolist() == [before]
    dist.all_reduce(greatest := tensor(rank, -rank), dist.ReduceOp.MAX)
    assert greatest.tolist() == [size - 1, 0]
    whole = tensor(*[rank] * size)
    dist.all_gather_into_tensor(whole, whole[rank : rank + 1])
    assert whole.tolist() == ranks
    dist.reduce_scatter_tensor(share := whole[rank : rank + 1], whole)
    assert share.tolist() == [rank * size]
    dist.all_to_all_single(whole, tensor(*[rank] * size))
    assert whole.tolist() == ranks


def torch_overlap(device):
    """``wait()`` returns while the producer still runs, and later work sees the sum."""
    import torch
    import torch.distributed as dist

    for stalled in False, True:  # Loading a kernel for the first time may wait for the GPU.
        values, produced = torch.zeros(1024, device=device), torch.cuda.Event()
        stall("torch", 2 if stalled else 0)
        values += 1
        produced.record()
        dist.all_reduce(values, async_op=True).wait()
        assert not (stalled and produced.query()), "wait() waited for the GPU"
        assert (values + 1).tolist() == [dist.get_world_size() + 1] * 1024


def pipelining(device):
    import torch
    import torch.distributed as dist
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, loss = dist.get_rank(), torch.nn.functional.mse_loss
    stage, alone = _new_model(device)[2 * rank :][:2], _new_model(device)
    data = torch.randn(4 * _BATCH, _WIDTH).to(device)
    schedule = Schedule1F1B(PipelineStage(stage, rank, 2, device), 4, loss)
    loss(alone(data), data).backward()
    for _ in range(3):
        stage.zero_grad()
        schedule.step(target=data) if rank else schedule.step(data)
    for found, right in zip(stage.parameters(), alone[2 * rank :][:2].parameters(), strict=True):
        torch.testing.assert_close(found.grad, right.grad)


def compiled(device):
    """The compiler's own code starts the collectives, waits for them, and reuses their buffers."""
    import torch
    import torch.distributed as dist

    def step(x):
        dist.all_reduce(y := x.sin())
        whole = y.new_empty(dist.get_world_size() * len(y))
        dist.all_gather_into_tensor(whole, y.cos())
        return whole + 1

    fast = torch.compile(step, fullgraph=True)
    for _ in range(3):
        x = torch.randn(2**16, device=device)
        torch.testing.assert_close(fast(x), step(x))


def sharded_weights(device):
    """FSDP2's DTensors, and a tensor that all ranks hold, go to a subscriber beside each rank."""
    import torch
    import torch.distributed as dist
    from device_scenarios import raises

    import aiocoll
    from aiocoll.weights import Publisher, Subscriber

    rank, size = dist.get_rank(), dist.get_world_size()
    _shard(model := _new_model(device), dist.init_device_mesh(device.type, (size,)), device)
    right = {name: each.full_tensor().bfloat16() for name, each in model.state_dict().items()}
    right["held"] = torch.arange(2.0**21, device=device)
    state = {**model.state_dict(), "held": right["held"].clone()}
    address = f"{os.environ['AIOCOLL_ADDRESS']}-weights"
    with (
        aiocoll.join("trainers") as trainers,
        Publisher("model", address=address, group=trainers) as publisher,
        Subscriber("model", address=address, like=right) as updates,
    ):
        publisher.wait_subscribers(size).wait()
        publisher.publish(state, version=0).wait()
        torch.testing.assert_close(dict(next(iter(updates)).state), right, rtol=0, atol=0)
        state["held"][-12345] += rank
        with raises(aiocoll.MismatchError, "held"):
            publisher.publish(state, version=1).wait()
