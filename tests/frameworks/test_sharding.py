"""DTensor, FSDP2 and distributed checkpoints."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from jobs import TIMEOUT, assert_same_as_gloo, die, outcomes, run
from models import WIDE, assert_trained_alike, network, samples
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.utils._pytree import tree_map_only


def sharded(layout, dtype=None):
    """The model, its optimizer, and which share of the samples this rank takes."""
    model, share = network(WIDE), dist.get_rank()
    if layout == "flat":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    elif layout == "hybrid":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    else:
        both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(model, both["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh, share = both["data"], both["data"].get_local_rank()
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    return model, torch.optim.Adam(model.parameters(), lr=0.01), share


def train(model, optimizer, share, steps):
    losses = []
    for step in steps:
        inputs, targets = samples(4, seed=10 * step + share)
        loss = mse_loss(model(inputs).float(), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def state(model, optimizer):
    return dict(zip(("weights", "optimizer"), get_state_dict(model, optimizer), strict=True))


def whole(tree):
    return tree_map_only(DTensor, lambda each: each.full_tensor().clone(), tree)


def with_fsdp(backend, layout, dtype=None, fatal=False):
    dist.init_process_group(backend, timeout=TIMEOUT)
    model, optimizer, share = sharded(layout, dtype)
    losses = train(model, optimizer, share, range(2))
    if fatal:
        die()
    losses += train(model, optimizer, share, range(2, 4))
    return {"losses": losses, "weights": whole(model.state_dict())}


def redistribute(backend):
    dist.init_process_group(backend, timeout=TIMEOUT)
    mesh = init_device_mesh("cpu", (2, 2))
    full = torch.randn(5, 7)
    kinds = Replicate(), Shard(0), Shard(1)
    layouts = [(first, second) for first in kinds for second in kinds]
    sources = [distribute_tensor(full, mesh, layout) for layout in layouts]
    for op in "sum", "avg", "max":
        sources.append(DTensor.from_local(full * dist.get_rank(), mesh, [Partial(op)] * 2))
    return [[each.redistribute(mesh, layout).to_local() for layout in layouts] for each in sources]


def save(backend, folder, in_background):
    dist.init_process_group(backend, timeout=TIMEOUT)
    model, optimizer, share = sharded("tensor")
    train(model, optimizer, share, range(2))
    saved = tree_map_only(torch.Tensor, torch.clone, whole(state(model, optimizer)))
    if in_background:
        # Its thread makes collectives while training goes on, so it needs a group of its own.
        saving = dcp.async_save(
            state(model, optimizer), checkpoint_id=folder / backend, process_group=dist.new_group()
        )
        train(model, optimizer, share, range(2, 4))
        saving.result()
    else:
        dcp.save(state(model, optimizer), checkpoint_id=folder / backend)
    return {"weights": saved["weights"], "optimizer": saved["optimizer"]["state"]}


def load(backend, folder):
    dist.init_process_group(backend, timeout=TIMEOUT)
    model, optimizer, _ = sharded("flat")
    loaded = state(model, optimizer)
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["weights"], optim_state_dict=loaded["optimizer"]
    )
    loaded = whole(state(model, optimizer))
    return {"weights": loaded["weights"], "optimizer": loaded["optimizer"]["state"]}


@pytest.mark.parametrize(
    ("layout", "dtype"), [("tensor", None), ("hybrid", None), ("hybrid", torch.bfloat16)], ids=str
)
def test_fsdp2_on_a_2_by_2_mesh(layout, dtype):
    ranks = assert_same_as_gloo(with_fsdp, 4, layout, dtype)
    assert_trained_alike([each["weights"] for each in ranks])


def test_dtensor_goes_from_each_layout_to_each_other():
    assert_same_as_gloo(redistribute, 4)


@pytest.mark.parametrize("in_background", [False, True], ids=["save", "async_save"])
def test_a_checkpoint_from_a_2_by_2_mesh_loads_on_3_ranks(tmp_path, in_background):
    saved = assert_same_as_gloo(save, 4, tmp_path, in_background)
    loaded = run(load, 3, "aiocoll", tmp_path / "aiocoll")
    torch.testing.assert_close(loaded, saved[:3], rtol=0, atol=0)


def test_a_rank_that_dies_in_a_2_by_2_mesh_is_named_by_its_global_rank():
    apart, *beside, _ = outcomes(with_fsdp, 4, "aiocoll", "tensor", None, True)
    for outcome in beside:
        assert "rank 3" in outcome["error"]
    # Rank 0 shares no subgroup with it, and may first miss a rank that has exited because of it.
    assert re.search("Connection closed by peer: .*rank [123]", apart["error"]), apart["traceback"]
