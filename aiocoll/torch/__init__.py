"""Training with PyTorch. docs/training.md teaches it."""

from aiocoll.lowlevel import exclude_from_compile as _exclude_from_compile
from aiocoll.torch._autograd.collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    gather,
    reduce,
    reduce_scatter,
    scatter,
)
from aiocoll.torch._autograd.messages import recv, send
from aiocoll.torch._optimizer.broadcasts import broadcast_optimizer_state, broadcast_parameters
from aiocoll.torch._optimizer.optimizer import DistributedOptimizer
from aiocoll.torch._pipeline.call import StageError
from aiocoll.torch._pipeline.pipeline import Pipeline
from aiocoll.torch._process_group.registration import register as _register

__all__ = [
    "DistributedOptimizer",
    "Pipeline",
    "StageError",
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "gather",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
]

_register()
_exclude_from_compile(__name__)
