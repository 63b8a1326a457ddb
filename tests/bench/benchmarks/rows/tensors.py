"""Sum allreduce in place of torch tensors, 2 ranks: against mpi4py and DeepSpeed's shared memory.

mpi4py is given the tensor itself. "vs faster" takes the faster peer of each round. A peer that the
case names as "on float32" cannot sum that dtype here: MPI lacks it, or DeepSpeed, without AVX-512,
would fall back to Gloo. It sums float32 of the same byte size instead, which needs no conversion.
"""

import dataclasses

import numpy as np

from benchmarks import deepspeed_peer
from benchmarks.contenders import awaited, on_mpi
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, compare, median_ratio
from benchmarks.report import Point, Row, Target, size_name

RANKS = 2
ENVIRONMENT = deepspeed_peer.ENVIRONMENT
CHART = "Float32 allreduce on 2 ranks, torch tensors"
SMALL = dict.fromkeys((8, 2**10, 2**16), Target("vs faster", at_least=3))
LARGE = {
    2**20: Target("vs DeepSpeed", at_least=1.7),
    2**24: None,
    2**27: Target("vs DeepSpeed", at_least=2),
}


def tensor_of(bench: Bench, size: int, dtype: str):
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    import torch

    tensor = torch.empty(size // np.dtype(dtype).itemsize, dtype=getattr(torch, dtype))
    return tensor, Doubling(bench.group, tensor.view(torch.uint8).numpy().view(dtype))


def mpi_can_sum(bench: Bench, dtype) -> bool:
    """Given a dtype that the MPI library lacks, mpi4py sums the bytes and raises nothing."""
    import torch
    from mpi4py import MPI

    t = torch.ones(16, dtype=dtype)
    bench.comm.Allreduce(MPI.IN_PLACE, t)
    return bool((t == RANKS).all())


async def figures_at(bench: Bench, size: int, dtype: str, unable: list[str]) -> dict[str, float]:
    tensor, data = tensor_of(bench, size, dtype)
    contenders = [awaited(bench.group, tensor)]
    most_calls = data.most_calls
    peers = {"mpi4py": lambda t: on_mpi(bench, t), "DeepSpeed": deepspeed_peer.contender}
    for name, make in peers.items():
        theirs, own = tensor_of(bench, size, "float32") if name in unable else (tensor, data)
        most_calls = min(most_calls, own.most_calls)
        contenders.append(dataclasses.replace(make(theirs), prepare=own.prepare, check=own.check))
    times = await bench.interleave(contenders, data.prepare, data.check, most_calls)
    faster = list(map(min, times["mpi4py"], times["DeepSpeed"]))
    return compare(times) | {"vs faster": median_ratio(faster, times["aiocoll"])}


async def measure(bench: Bench):
    import torch

    deepspeed_peer.start(bench)
    probes = {"mpi4py": mpi_can_sum, "DeepSpeed": deepspeed_peer.uses_shared_memory}
    for dtype in "float32", "bfloat16", "float16":
        unable = [name for name, able in probes.items() if not able(bench, getattr(torch, dtype))]
        if unable and dtype == "float32":
            raise AssertionError(f"{unable[0]} cannot sum float32 through shared memory")
        aside = f" ({' and '.join(unable)} on float32)" if unable else ""
        for size, target in (SMALL | LARGE if dtype == "float32" else SMALL).items():
            if bench.quick and size > 2**24:
                continue
            figures = await figures_at(bench, size, dtype, unable)
            point = Point(CHART, size) if dtype == "float32" else None
            yield Row(f"{size_name(size)} {dtype}{aside}", figures, target, point)
