"""Turns the arguments of a torch.distributed call into those of an aiocoll operation.

aiocoll compares the ranks' shapes and dtypes, and Gloo does not. So a reduction is given each
tensor's elements in one dimension, and any other operation its bytes.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aiocoll.lowlevel import NativeOp, Op

_KINDS: Any = dist.ReduceOp.RedOpType
_OPS: dict[int, Op] = {
    _KINDS.SUM.value: "sum",
    _KINDS.AVG.value: "avg",
    _KINDS.PRODUCT.value: "prod",
    _KINDS.MIN.value: NativeOp.MIN,
    _KINDS.MAX.value: NativeOp.MAX,
    _KINDS.BAND.value: "and",
    _KINDS.BOR.value: "or",
    _KINDS.BXOR.value: "xor",
}
_PAIRWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def reduction(opts: Any) -> tuple[Op, Any]:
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


def flat(tensor: Tensor) -> Tensor:
    """Its elements in one dimension, for reading."""
    tensor = plain(tensor)
    return _flat_view(tensor) if _has_flat_view(tensor) else _flat_copy(tensor)


def as_bytes(tensors: list[Tensor]) -> list[Tensor]:
    """Flat tensors as bytes. Those of several dtypes stay as they are, for aiocoll to compare."""
    if any(each.dtype != tensors[0].dtype for each in tensors):
        return tensors
    return [each.view(torch.uint8) for each in tensors]


def as_numbers(tensor: Tensor, op: str) -> Tensor:
    """A flat tensor in the dtype that Gloo would reduce, where the result is the same."""
    dtype = tensor.dtype
    if dtype.is_complex and op in ("sum", "avg"):
        return torch.view_as_real(tensor).view(-1)
    return tensor.view(torch.uint8) if dtype is torch.bool and op != "sum" else tensor


def combine(tensors: Sequence[Tensor], op: str) -> Tensor:
    """Reduce several tensors of this rank into a new one."""
    require_same_form(tensors)
    return functools.reduce(_PAIRWISE[op], map(flat, tensors))


def require_same_form(tensors: Sequence[Tensor]) -> None:
    if len(forms := {f"{each.dtype}{list(each.shape)}" for each in tensors}) != 1:
        raise ValueError(f"a rank's tensors must have one dtype and shape, not {sorted(forms)}")


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """The strided tensors among a call's arguments, and in its lists."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += tensors_in(value)
        elif isinstance(value, Tensor) and value.layout is torch.strided:
            found.append(plain(value))
    return found


def go_as_they_are(arguments: Sequence[Any]) -> bool:
    """Whether a call's tensors are neither joined, scaled nor copied before its operations."""
    for argument in arguments:
        tensors = tensors_in([argument])
        if len(tensors) > 1 or not all(map(_has_flat_view, tensors)):
            return False
        op = getattr(argument, "reduceOp", argument)
        if isinstance(op, dist.ReduceOp) and getattr(op, "op", op) == _KINDS.PREMUL_SUM:
            return False
    return True


def share_memory(some: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether the span of a tensor among the first overlaps that of one among the second."""
    spans, other_spans = ([_span(t) for t in tensors_in(ts) if t.numel()] for ts in (some, others))
    return any(a < d and c < b for a, b in spans for c, d in other_spans)


class Operands:
    """One call's flat outputs, and the steps that are left to do when its operations have ended.

    A later step produces what an earlier one reads, so they run from last to first.
    """

    steps: tuple[Callable[[], object], ...] = ()
    used: tuple[Tensor, ...] = ()
    """What the steps read and write."""
    _finished_steps = 0

    def output(self, tensor: Tensor, *, read: bool = False) -> Tensor:
        """The tensor's own memory if that will do. With ``read`` it holds the tensor's values."""
        tensor = plain(tensor)
        if _has_flat_view(tensor):
            return _flat_view(tensor)
        scratch = _flat_copy(tensor) if read else tensor.new_empty(tensor.numel())
        return self.spread(scratch, [tensor])

    def outputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """As over Gloo, they may share memory, and then the last one counts."""
        tensors = [plain(each) for each in tensors]
        if all(map(_has_flat_view, tensors)) and not _overlap(tensors):
            return list(map(_flat_view, tensors))
        scratches = [each.new_empty(each.numel()) for each in tensors]
        for scratch, tensor in reversed(list(zip(scratches, tensors, strict=True))):
            self.spread(scratch, [tensor])
        return scratches

    def spread(self, source: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """Have the bytes of the flat ``source`` copied into one tensor after another."""
        tensors = [plain(each) for each in tensors]
        self.steps += (functools.partial(_spread, source, tensors),)
        self.used += (source, *tensors)
        return source

    def average(self, total: Tensor, count: int) -> Op:
        """The op that leaves a mean in ``total``. That of integers rounds towards zero."""
        if total.dtype in _INTEGERS:
            # A second call does nothing. No Python runs between taking the count and dividing.
            divisions = map(functools.partial(total.div_, rounding_mode="trunc"), [count])
            self.steps += (functools.partial(next, divisions, None),)
            self.used += (total,)
            return "sum"
        return "sum" if total.dtype is torch.bool else "avg"

    def finish(self, _results: object = None) -> None:
        """Do the steps. After Ctrl-C, another call goes on with the one that was cut short."""
        with torch.inference_mode():  # A tensor that was made in it can be written in no other.
            while self._finished_steps < len(self.steps):
                self.steps[-1 - self._finished_steps]()
                self._finished_steps += 1


def _has_flat_view(tensor: Tensor) -> bool:
    """Whether its memory holds just its values, in their order."""
    if tensor.layout is not torch.strided:
        raise ValueError(f"only all_reduce takes sparse tensors, in COO form: got {tensor.layout}")
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _flat_view(tensor: Tensor) -> Tensor:
    # A contiguous tensor of under two elements may have any stride, and then has no view as bytes.
    return tensor if tensor.stride() == (1,) else tensor.as_strided((tensor.numel(),), (1,))


def _flat_copy(tensor: Tensor) -> Tensor:
    return _flat_view(tensor.new_empty(tensor.shape).copy_(tensor))


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _overlap(tensors: Sequence[Tensor]) -> bool:
    spans = sorted((each.data_ptr(), each.nbytes) for each in tensors if each.nbytes)
    return any(start + size > after for (start, size), (after, _) in itertools.pairwise(spans))


def _spread(source: Tensor, tensors: Sequence[Tensor]) -> None:
    parts = source.view(torch.uint8).split_with_sizes([each.nbytes for each in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        if _has_flat_view(tensor):
            _flat_view(tensor).view(torch.uint8).copy_(part)
        else:
            aligned = part.clone() if part.storage_offset() % tensor.itemsize else part
            tensor.copy_(aligned.view(tensor.dtype).view(tensor.shape))
