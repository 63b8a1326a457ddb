"""Which parts of a tensor a DTensor's local array holds. It never imports torch."""

import functools
import sys
from collections.abc import Callable
from itertools import accumulate, product
from typing import Any, NamedTuple

from aiocoll.weights._boxes import Box, Ints
from aiocoll.weights._layout import Block


class _Split(NamedTuple):
    """One mesh dimension's cut of a tensor's dimension."""

    dim: int
    ranks: int
    coordinate: int
    factor: int
    """The dimension is first cut into this many parts, and the rank has a chunk of each."""


def blocks_of(dtensor: Any, local_shape: Ints) -> tuple[Block, ...]:
    """This rank's blocks. torch's helper gives one offset, which is wrong for strided shards."""
    spec, shape = dtensor._spec, tuple(dtensor.shape)
    if (coordinate := _coordinate(spec.mesh)) is None:
        return ()
    # The spec would be a quicker key, but the cache would keep its process groups alive.
    order = tuple(tuple(each.mesh_dims) for each in getattr(spec, "shard_order", None) or ())
    ordered = getattr(spec, "use_strided_shard_as_shard_order", True)
    placements = tuple(map(_dim_and_factor, spec.placements))
    sizes = tuple(spec.mesh.shape)
    blocks, expected = _blocks(shape, placements, sizes, coordinate, order, ordered)
    if expected != local_shape and (blocks or 0 not in local_shape):
        raise ValueError(
            f"its local tensor has shape {local_shape}, but its placements {spec.placements} give "
            f"this rank {expected} of {shape}. Give such a part as an aiocoll.weights.Shard"
        )
    return blocks


def _coordinate(mesh: Any) -> Ints | None:
    """This rank's place in each of the mesh's groups, by which FSDP and full_tensor() go.

    A group sorts its ranks, so for a mesh such as [1, 0] that is not the mesh's own coordinate.
    """
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    try:
        return tuple(mesh.get_group(axis).rank() for axis in range(len(coordinate)))
    except RuntimeError:
        ranks = mesh._get_root_mesh().mesh.flatten().tolist()
        if ranks != sorted(ranks):
            raise ValueError(
                "its mesh's ranks are not in rising order, and it has no process groups to tell "
                "which shard is whose. Destroy those only afterwards"
            ) from None
        return tuple(coordinate)


def maker_of(dtensor: Any) -> Callable[[Any], Any]:
    """A function from a contiguous local tensor to a DTensor that is sharded as this one is."""
    spec = dtensor._spec
    if not dtensor.is_contiguous():
        stride = sys.modules["torch"].empty(dtensor.shape, device="meta").stride()
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(stride=stride))
    kind = type(dtensor)
    # Unlike from_local, this keeps the order of the shards.
    return lambda local: kind(local, spec, requires_grad=False)


def _dim_and_factor(placement: Any) -> tuple[int, int] | None:
    """None for Replicate. A class is known by its exact name, as a subclass may cut otherwise."""
    kind = type(placement).__name__
    if kind == "Replicate":
        return None
    if kind in ("Shard", "_StridedShard"):
        return placement.dim, int(getattr(placement, "split_factor", 1))
    raise ValueError(
        f"its placement {placement!r} is neither Shard nor Replicate"
        + (", so no rank has its values" if placement.is_partial() else "")
        + ". Call redistribute() first"
    )


@functools.lru_cache(maxsize=1024)
def _blocks(
    shape: Ints,
    placements: tuple[tuple[int, int] | None, ...],
    sizes: Ints,
    coordinate: Ints,
    order: tuple[Ints, ...],
    ordered: bool,
) -> tuple[tuple[Block, ...], Ints]:
    """The blocks, and the shape of the local array. ``order`` lists mesh dimensions, if known."""
    axes = [axis for each in order for axis in each]
    if len(axes) != sum(map(bool, placements)):
        axes = list(range(len(sizes)))
    splits = [
        _Split(placement[0] % len(shape), sizes[axis], coordinate[axis], placement[1])
        for axis in axes
        if (placement := placements[axis])
    ]
    by_dim, local_shape = [], []
    for dim, length in enumerate(shape):
        mine = [split for split in splits if split.dim == dim]
        runs = [range(length)] if length else []
        for split in (ordered and _as_fsdp_cuts(mine)) or mine:
            runs = _keep(runs, split)
        *starts, total = accumulate(map(len, runs), initial=0)
        by_dim.append(list(zip(runs, starts, strict=True)))
        local_shape.append(total)
    blocks = tuple(
        Block(
            Box(tuple(run.start for run, _ in runs), tuple(run.stop for run, _ in runs)),
            tuple(start - run.start for run, start in runs),
        )
        for runs in product(*by_dim)
    )
    return blocks, tuple(local_shape)


def _as_fsdp_cuts(splits: list[_Split]) -> list[_Split] | None:
    """The plain cuts for which strided ones stand, in their order, or None if there are none.

    FSDP cuts what tensor parallelism has left, though its mesh dimension comes first, and says so
    by a factor. For uneven shards, taking the factor literally gives other chunks than it made.
    """
    plain: list[_Split] = []
    for split in reversed(splits):
        before = list(accumulate((each.ranks for each in plain), int.__mul__, initial=1))
        if split.factor not in before:
            return None
        plain.insert(before.index(split.factor), split._replace(factor=1))
    return plain


def _keep(runs: list[range], split: _Split) -> list[range]:
    """What a rank keeps of the indices in ``runs``, which lie one after another."""
    *starts, total = accumulate(map(len, runs), initial=0)
    kept: list[range] = []
    for part in range(split.factor):
        chunk = _chunk(_chunk(range(total), split.factor, part), split.ranks, split.coordinate)
        for run, start in zip(runs, starts, strict=True):
            if run := run[max(0, chunk.start - start) : max(0, chunk.stop - start)]:
                if kept and kept[-1].stop == run.start:
                    run = range(kept.pop().start, run.stop)
                kept.append(run)
    return kept


def _chunk(indices: range, count: int, number: int) -> range:
    """As torch.chunk: the last chunks are short or empty."""
    length = -(-len(indices) // count)
    return indices[number * length : (number + 1) * length]
