"""Trains on a 2 by 2 mesh of simulated GPUs: python cuda_mesh_ranks.py LIBRARY FOLDER."""

import gc
import importlib
import os
import sys
from pathlib import Path

import simulated_cuda
import simulator


def main(library, folder):
    gc.disable()
    native = simulated_cuda.load(library)
    for name in ("distributed.fsdp", "distributed.tensor.parallel", "_dynamo"):
        importlib.import_module(f"torch.{name}")
    gc.freeze()  # Or each rank's collector would copy every page.
    gc.enable()
    children = []
    for rank in range(4):
        if not (child := os.fork()):
            return run_rank(native, folder, rank)
        children.append(child)
    statuses = [os.waitpid(child, 0)[1] for child in children]
    os._exit(any(statuses))


def run_rank(native, folder, rank):
    import torch

    place = {"RANK": str(rank), "WORLD_SIZE": "4", "ADDRESS": f"file://{folder}/store"}
    os.environ.update({f"AIOCOLL_{name}": value for name, value in place.items()})
    # Each rank is a host with one GPU.
    os.environ.update(NCCL_HOSTID=f"host {rank}", CUDA_VISIBLE_DEVICES=str(rank))
    simulator.install(libraries=(), devices=1, stall_seconds=30)
    simulated_cuda.install(native)
    simulated_cuda.streams.cached = {}
    torch.set_num_threads(1)
    torch.cuda.device_count = lambda: 1
    sys.path.append(str(Path(__file__).parents[1] / "gpu"))
    import gpu_training

    gpu_training._STEPS = 2
    assert gpu_training.run([gpu_training.fsdp2_with_tp])["backends"]["cuda"] == "nccl"
    assert not simulator.violations()


if __name__ == "__main__":
    main(*sys.argv[1:])
