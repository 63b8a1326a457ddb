"""Float32 sum allreduce on UCC, 2 ranks: awaited, and Open MPI's blocking call."""

import ctypes
import os
import tempfile

import numpy as np

from benchmarks.contenders import awaited, on_mpi
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, compare
from benchmarks.report import Row, Target, size_name

RANKS = 2
LOG_STREAMS = 64
SPEED = {8: None, 2**16: None, 2**24: 0.85}
ENVIRONMENT = {
    "OMPI_MCA_coll_ucc_enable": "1",
    "OMPI_MCA_coll_ucc_priority": "100",
    "UCX_NET_DEVICES": "lo",
}


def require_mpi_over_ucc(bench: Bench, t: np.ndarray) -> None:
    """Open MPI falls back in silence, so one call is made with its logs turned up, and read."""
    from mpi4py import MPI

    libmpi = ctypes.CDLL(os.environ["MPI4PY_LIBMPI"])
    levels = [libmpi.opal_output_get_verbosity(stream) for stream in range(LOG_STREAMS)]
    stderr = os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        for stream in range(LOG_STREAMS):
            libmpi.opal_output_set_verbosity(stream, 3)
        bench.comm.Allreduce(MPI.IN_PLACE, t)
        for stream, level in enumerate(levels):
            libmpi.opal_output_set_verbosity(stream, level)
        os.dup2(stderr, 2)
        os.close(stderr)
        log.seek(0)
        said = log.read()
    if "running ucc allreduce" not in said or "fallback" in said:
        raise AssertionError(f"Open MPI did not use UCC. It logged: {said!r}")


async def measure(bench: Bench):
    async with bench.join("ucc") as group:
        for size, speed in SPEED.items():
            data = Doubling.of_size(bench.group, size)
            require_mpi_over_ucc(bench, np.zeros_like(data.t))
            contenders = [awaited(group, data.t), on_mpi(bench, data.t, "Open MPI")]
            times = await bench.interleave(contenders, data.prepare, data.check, data.most_calls)
            target = Target("vs Open MPI", at_least=speed) if speed else None
            yield Row(size_name(size), compare(times), target)
