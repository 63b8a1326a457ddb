"""aiocoll's backend for jobs that mpirun starts. MPI is loaded only when a group opens."""

import json
import os
from importlib.util import find_spec

from aiocoll.backend import Backend, Call, Context

__all__ = ["MpiBackend"]

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")


def _launcher_rank() -> str | None:
    return next(filter(None, map(os.environ.get, _RANK_VARIABLES)), None)


class MpiBackend(Backend):
    api_version = 1
    priority = 40
    survives_killed_ranks = False
    # These can be cut into pieces that fit MPI's counts. The core makes the rest from messages.
    operations = ("send", "recv", "broadcast", "allreduce")
    # Vector code in some MPIs saturates narrower integers.
    dtypes = ("int32", "int64", "uint32", "uint64", "float32", "float64")
    reductions = ("sum", "prod", "min", "max", "and", "or", "xor")

    @classmethod
    def reduces(cls, dtype: str, op: str) -> bool:
        # MPI does not say whether a NaN wins, and some compare unsigned numbers as signed.
        exact = op not in ("min", "max") or dtype.startswith("int")
        return exact and super().reduces(dtype, op)

    @classmethod
    def unavailable(cls) -> str | None:
        if find_spec("mpi4py") is None:
            return "mpi4py is not installed: pip install mpi4py"
        if _launcher_rank() is None:
            return "this process was not started by mpirun"
        return None

    @classmethod
    def describe_interface(cls, context: Context) -> str:
        return "the interface that MPI chose, which mpirun's options set"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # Checked first, because MPI hangs or aborts on either.
        own = json.dumps([os.environ.get("PMIX_NAMESPACE"), _launcher_rank()])
        jobs, ranks = zip(*map(json.loads, context.exchange(own.encode())), strict=True)
        if len(set(jobs)) > 1:
            raise RuntimeError("the ranks belong to different MPI jobs. Start all with one mpirun")
        if len(set(ranks)) < len(ranks):
            raise RuntimeError("two ranks share one MPI process. Give each its own, with mpirun -n")

        from ._communicator import Communicator

        self._communicator = Communicator(context)

    def start(self, call: Call) -> None:
        self._communicator.start(call)

    def close(self) -> None:
        self._communicator.close()
