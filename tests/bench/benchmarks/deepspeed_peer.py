"""DeepSpeed's ``inference_all_reduce``, from the folder that ``make bench`` installs it in."""

import os
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

from benchmarks.harness import Bench, Contender

# Off the usual path, because transformers and Ray act differently when they find these packages.
FOLDER = Path(sys.prefix, "peers")
ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "PATH": f"{FOLDER / 'bin'}{os.pathsep}{os.environ['PATH']}",  # for ninja
    "TORCH_EXTENSIONS_DIR": str(FOLDER / "built"),
}


def version() -> str:
    found = metadata.distributions(name="deepspeed", path=[str(FOLDER)])
    return next((each.version for each in found), "missing")


def start(bench: Bench) -> None:
    """Build its shared-memory op, the first time, and set it up on the ranks' Gloo group."""
    if not (FOLDER / "deepspeed").exists():
        raise RuntimeError(f"DeepSpeed is not in {FOLDER}: `make bench` installs it")
    sys.path.append(str(FOLDER))
    import deepspeed

    # With Gloo already up, nothing connects to this address: it only names the op's segments.
    job = bench.scratch.name
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=job, LOCAL_SIZE=str(bench.comm.size))
    bench.gloo.barrier()
    try:
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        bench.gloo.barrier()
    finally:
        # DeepSpeed never removes them.
        for segment in Path("/dev/shm").glob(f"deepspeed_*_{job}_{bench.comm.rank}"):
            segment.unlink()


def uses_shared_memory(bench: Bench, dtype) -> bool:
    """It falls back to Gloo in silence, as it does for 16-bit floats without AVX-512."""
    import deepspeed.comm
    import torch

    t = torch.ones(16, dtype=dtype)
    with mock.patch.object(bench.gloo, "all_reduce") as fallback:
        deepspeed.comm.inference_all_reduce(t)
    return not fallback.called and bool((t == bench.comm.size).all())


def contender(tensor) -> Contender:
    from deepspeed.comm import inference_all_reduce

    async def repeat(calls: int) -> None:
        for _ in range(calls):
            inference_all_reduce(tensor)

    # Its launcher has --bind_cores_to_rank for CPU inference.
    return Contender("DeepSpeed", repeat, bound=True)
