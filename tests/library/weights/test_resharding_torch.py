"""Resharding of real torch tensors and DTensors. Each rank is played in turn, on a fake group."""

import functools
import itertools
import math
import random
import sys
from contextlib import contextmanager, nullcontext

import ml_dtypes
import numpy as np
import pytest
from resharding_rig import Resharding, reshard

from aiocoll.testing import Ranks
from aiocoll.weights import Shard, _gpus
from aiocoll.weights._packing import Snapshot
from aiocoll.weights._unpacking import Template

torch = pytest.importorskip("torch")

FLOATS = ["float16", "bfloat16", "float32", "float64"]


def hard_values(name):
    """Every 16-bit float, or values at and beside every tie between two of them."""
    bits = torch.arange(-(1 << 15), 1 << 15).to(torch.int16)
    dtype = getattr(torch, name)
    if dtype.itemsize == 2:
        return bits.view(dtype).reshape(-1, 64)
    halves = [bits.view(each).double() for each in (torch.float16, torch.bfloat16)]
    ties = torch.cat([(each + each.roll(1)) / 2 for each in halves]).to(dtype)
    beside = [ties.nextafter(torch.tensor(end, dtype=dtype)) for end in (math.inf, -math.inf)]
    ends = torch.tensor([65519.9, 65520, 3.4e38, 1e300], dtype=torch.float64).to(dtype).repeat(16)
    return torch.cat([ties, *beside, ends]).reshape(-1, 64)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)))
def test_casts_round_as_torch_does(source, target):
    values = hard_values(source)
    expected = values.to(getattr(torch, target))
    numpy_dtype = ml_dtypes.bfloat16 if target == "bfloat16" else target
    columns = [Shard(values[:, at : at + 32], values.shape, (0, at)) for at in (0, 32)]
    split = Resharding([{"w": each} for each in columns], [{"w": expected}]).update()["w"]
    array = reshard({"w": values}, {"w": np.empty(values.shape, numpy_dtype)})["w"]
    assert array.dtype == numpy_dtype
    for result in (split, torch.from_numpy(array.view("u1")).view(expected.dtype)):
        assert torch.equal(result.isnan(), expected.isnan())
        bits = (each.nan_to_num(0, math.inf, -math.inf) for each in (result, expected))
        assert torch.equal(*(each.view(torch.uint8) for each in bits))


@pytest.mark.parametrize("name", ["bool", "float8_e5m2", "bfloat16", "float32", "complex128"])
def test_a_digest_shows_every_element_and_no_stride(name, monkeypatch):
    def digest(tensor):
        return b"".join(_gpus.TorchCopier(0).digest(tensor))

    monkeypatch.setattr(_gpus, "_MOST_WORDS", 10_000)
    monkeypatch.setattr(_gpus, "_torch_stream", lambda _: None)
    monkeypatch.setattr(_gpus.TorchCopier, "_on", lambda *_: nullcontext())
    values = (torch.arange(150 * 131).reshape(150, 131) % 2).to(getattr(torch, name))
    found = {digest(values)}
    assert found == {digest(values.t().contiguous().t())}
    for view in values[3, 4], values[3:4, 4], values[0].expand(40, -1), values.conj():
        assert digest(view) == digest(
            view.resolve_conj().clone(memory_format=torch.contiguous_format)
        )
    for index in range(1, values.numel(), 982):
        changed = values.clone()
        changed.view(-1)[index] = 0
        found.add(digest(changed))
    assert len(found) == 22


@contextmanager
def mesh_of(rank, shape):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist = torch.distributed
    dist.init_process_group("fake", rank=rank, world_size=math.prod(shape), store=FakeStore())
    try:
        # torch caches results by mesh, so the names must tell the ranks' meshes apart.
        names = tuple(f"{axis} of rank {rank}" for axis in range(len(shape)))
        yield init_device_mesh("cpu", shape, mesh_dim_names=names)
    finally:
        dist.destroy_process_group()
        sys.excepthook = sys.__excepthook__  # Each group adds its rank to every line.


def on_each_rank(shape, make):
    states = []
    for rank in range(math.prod(shape)):
        with mesh_of(rank, shape) as mesh:
            states.append(make(mesh))
    return states


def distributed(rng, wholes):
    from torch.distributed.tensor import Replicate, distribute_tensor
    from torch.distributed.tensor import Shard as Along
    from torch.distributed.tensor.placement_types import _StridedShard

    shape = rng.choice([(1,), (2,), (5,), (2, 2), (3, 2), (1, 3)])
    placements = {}
    for name, whole in wholes.items():
        choices = [Replicate(), *map(Along, range(whole.ndim))]
        if whole.ndim:  # Its factor is no mesh dimension's size, as for a fused q, k and v.
            choices.append(_StridedShard(0, split_factor=4))
        placements[name] = rng.choices(choices, k=len(shape))

    def split(whole, mesh, placements):
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)

    return on_each_rank(shape, lambda m: {n: split(w, m, placements[n]) for n, w in wholes.items()})


def check(states, likes):
    job = Resharding(states, likes, 256)
    for rank, like in enumerate(likes):
        for name, value in [*job.update(rank).items(), *job.stream(rank)]:
            expected = like[name]
            assert type(value) is type(expected) and value.shape == expected.shape
            if hasattr(expected, "placements"):
                assert value.placements == expected.placements
                assert value.device_mesh == expected.device_mesh
                value, expected = value.to_local(), expected.to_local()
            torch.testing.assert_close(value, expected, rtol=0, atol=0)


def random_dtensors():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(12):
        shapes = [rng.choices([1, 2, 3, 7, 12, 25], k=rng.randint(0, 3)) for _ in range(6)]
        wholes = {str(n): torch.randn(shape) for n, shape in enumerate(shapes)}
        cast = {name: whole.bfloat16() for name, whole in wholes.items()}
        check(distributed(rng, wholes), distributed(rng, cast))


def fsdp_with_tensor_parallelism():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard as Along
    from torch.distributed.tensor import distribute_tensor

    sizes = itertools.product([1, 5, 16, 25], [0, 1])
    wholes = {f"w{rows}_{dim}": torch.randn(rows, 8) for rows, dim in sizes}

    def sharded(mesh):
        module, (dp, tp) = torch.nn.Module(), (mesh[name] for name in mesh.mesh_dim_names)
        for name, whole in wholes.items():
            part = distribute_tensor(whole, tp, [Along(int(name[-1]))], src_data_rank=None)
            module.register_parameter(name, torch.nn.Parameter(part))
        return fully_shard(module, mesh=dp).state_dict()

    states = on_each_rank((2, 4), sharded)
    assert type(states[0]["w25_0"].placements[0]).__name__ == "_StridedShard"
    check(states, [wholes])
    check([wholes], states)


def meshes_in_another_order():
    """FSDP, like full_tensor(), goes by a rank's place in its group, and not that in the mesh."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    def sharded(ranks, axes, wholes, world):
        names = [f"{axis} in {world.mesh_dim_names}" for axis in range(np.ndim(ranks))]
        mesh = DeviceMesh("cpu", ranks, mesh_dim_names=tuple(names))
        module = torch.nn.ParameterDict({name: whole.clone() for name, whole in wholes.items()})
        state = fully_shard(module, mesh=mesh[tuple(names[axes])]).state_dict()
        check([wholes], [state])
        return state

    even = {"even": torch.randn(4, 2)}
    for ranks, axes in [
        ([2, 0, 3, 1], slice(1)),
        ([[3, 1], [0, 2]], slice(2)),  # HSDP
        ([[0, 2], [1, 3]], slice(1, 2)),  # A submesh
    ]:
        for wholes in even, even | {"uneven": torch.randn(5, 2)}:
            states = on_each_rank((4,), functools.partial(sharded, ranks, axes, wholes))
        with pytest.raises(ValueError, match=r"'even' .* no process groups"):
            Snapshot(states[0]).describe()


def strided_shards_that_fsdp_did_not_make():
    """For some uneven sizes, distribute_tensor cuts these placements otherwise than FSDP."""
    from torch.distributed.tensor import Shard as Along
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    wholes = {str(size): torch.arange(size) for size in range(1, 33)}
    placements = [_StridedShard(0, split_factor=4), Along(0)]

    def split(mesh):
        return [distribute_tensor(w, mesh, placements, src_data_rank=None) for w in wholes.values()]

    by_tensor = zip(*on_each_rank((2, 4), split), strict=True)
    for (name, whole), parts in zip(wholes.items(), by_tensor, strict=True):
        try:
            check([{name: part} for part in parts], [{name: whole}])
        except ValueError as error:
            assert len(whole) % 4 and "its local tensor has shape" in str(error)


def odd_dtensors():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Partial
    from torch.distributed.tensor import Shard as Along

    with mesh_of(0, (2,)) as mesh:
        with pytest.raises(ValueError, match=r"'w' .*Partial.* Call redistribute"):
            Snapshot({"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])}).describe()
        uneven = DTensor.from_local(torch.ones(1), mesh, [Along(0)], shape=(4,), stride=(1,))
        with pytest.raises(ValueError, match=r"'w' .* shape \(1,\), but .* \(2,\) of \(4,\)"):
            _ = Template({"w": uneven}).layout
        whole = torch.arange(12.0).reshape(4, 3)
        like = {
            "meta": DTensor.from_local(torch.empty(2, 3, device="meta"), mesh, [Along(0)]),
            "turned": DTensor.from_local(torch.empty(3, 2), mesh, [Along(1)]).T,
            "absent": DTensor.from_local(
                torch.empty(0), DeviceMesh("cpu", [1]), [Along(0)], shape=(4, 3), stride=(3, 1)
            ),
        }
        update = reshard(dict.fromkeys(like, whole), like)
        assert torch.equal(update["meta"].to_local(), whole[:2])
        assert torch.equal(update["turned"].to_local(), whole[:2])
        assert update["turned"].is_contiguous() and not update["absent"].to_local().numel()


def dtensors():
    random_dtensors()
    fsdp_with_tensor_parallelism()
    strided_shards_that_fsdp_did_not_make()
    meshes_in_another_order()
    odd_dtensors()


def test_dtensors(forked_with_torch):
    """In one process of its own, since the fake group is global and the imports are slow."""
    Ranks.run(dtensors, 1, timeout=110)
