"""Turns the arguments of a torch.distributed call into those of an aiocoll operation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_KINDS: Any = dist.ReduceOp.RedOpType
_OPS = {
    _KINDS.SUM.value: "sum",
    _KINDS.AVG.value: "avg",
    _KINDS.PRODUCT.value: "prod",
    _KINDS.MIN.value: "min",
    _KINDS.MAX.value: "max",
    _KINDS.BAND.value: "and",
    _KINDS.BOR.value: "or",
    _KINDS.BXOR.value: "xor",
}


def reduction(opts: Any) -> tuple[str, Any]:
    """The name of the op in some options, or of a bare op, and a factor to apply first, or None."""
    if opts is None:
        return "sum", None
    op = getattr(opts, "reduceOp", opts)
    kind = getattr(op, "op", op)
    if (name := _OPS.get(int(kind))) is not None:
        return name, None
    if kind != _KINDS.PREMUL_SUM or kind is op:
        raise ValueError(f"{kind} is not a reduction that the aiocoll backend can do")
    return "sum", op.__getstate__()[1]


def plain(tensor: Tensor) -> Tensor:
    """The same memory, out of autograd's sight as it is over Gloo."""
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # The result of a functional collective.
    return tensor.data  # Unlike detach(), it has a version counter of its own.


class Operands:
    """One call's outputs, in the shapes that aiocoll expects: torch asks only for their sizes."""

    def __init__(self) -> None:
        self.staged: list[tuple[Tensor, Tensor]] = []

    def output(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """One of the wrong size comes back as it is, so that aiocoll refuses it on every rank."""
        tensor = plain(tensor)
        if tensor.shape == shape or tensor.numel() != math.prod(shape):
            return tensor
        if tensor.is_contiguous():
            return tensor.view(shape)
        self.staged.append((tensor, tensor.new_empty(shape)))
        return self.staged[-1][1]

    def flat(self, tensor: Tensor) -> Tensor:
        return self.output(tensor, (tensor.numel(),))

    def store(self, _results: object) -> None:
        with torch.inference_mode():  # A tensor that was made in it can be written in no other.
            for tensor, scratch in self.staged:
                tensor.copy_(scratch.view(tensor.shape))
                if tensor.is_cuda:  # The thread that reads it may be on another stream.
                    torch.cuda.current_stream(tensor.device).synchronize()
