"""Which gradients travel together, and how."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from aiocoll import CollectiveError, Group
from aiocoll.torch._optimizer.manifests import describe

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _fingerprint(parameters: Sequence[Tensor]) -> list[object]:
    """Changes whenever a `Layout` of the parameters would."""
    return [(id(p), p.requires_grad, p.dtype, p.shape, p.device) for p in parameters]


def fill_buckets(parameters: Sequence[Tensor], limit: int) -> list[list[Tensor]]:
    """Last first, as the backward pass reaches them. Each has one device and one dtype."""
    buckets: list[list[Tensor]] = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        kind = parameter.device, parameter.dtype
        bucket, size = filling.pop(kind, ([], 0))
        if not bucket:
            buckets.append(bucket)
        bucket.append(parameter)
        size += parameter.numel() * parameter.element_size()
        if size < limit:
            filling[kind] = bucket, size
    return buckets


@dataclass(eq=False)
class Layout:
    """An optimizer's parameters at one moment. Ranks with one ``digest`` have the same buckets."""

    parameters: list[Tensor]
    names: Mapping[Tensor, str]
    bucket_bytes: int
    compression: torch.dtype | None

    def __post_init__(self) -> None:
        parameters, limit = self.parameters, self.bucket_bytes
        self._fingerprint = _fingerprint(parameters)
        self.manifest = {"bucket_bytes": str(limit), "compression": str(self.compression)}
        for index, parameter in enumerate(parameters):
            frozen = "" if parameter.requires_grad else ", frozen"
            self.manifest[self.label(index)] = f"{describe(parameter)} (number {index}{frozen})"
        self.digest = hashlib.blake2b(repr(self.manifest).encode(), digest_size=12).hexdigest()
        self.buckets = fill_buckets([p for p in parameters if p.requires_grad], limit)
        self.by_id = {id(parameter): parameter for parameter in parameters}
        self.bucket_of = {id(p): index for index, each in enumerate(self.buckets) for p in each}

    def is_of(self, parameters: list[Tensor]) -> bool:
        return _fingerprint(parameters) == self._fingerprint

    def label(self, index: int) -> str:
        return f"parameter {self.names.get(self.parameters[index], index)!r}"


class Transfer:
    """The averaging of one bucket, under way. A missing gradient counts as zeros.

    Until it ends the parameters have no ``grad``, so nothing else can read or write what is sent.
    """

    def __init__(
        self, group: Group, key: str, parameters: list[Tensor], compression: torch.dtype | None
    ) -> None:
        self._group, self._key, self.parameters = group, key, parameters
        self._gradients = [_take_gradient(parameter) for parameter in parameters]
        self._whole = [each.detach() if each.requires_grad else each for each in self._gradients]
        self._sent = self._whole
        if compression and parameters[0].dtype in (torch.float32, torch.float64):
            self._sent = [gradient.to(compression) for gradient in self._whole]
        self._future = group.allreduce(self._sent, "avg", key=key)

    def finish(self) -> None:
        """Wait for the averages, and add them to the parameters' gradients."""
        self._future.wait()
        if self._sent is not self._whole:
            self._decompress()
        self._put_back()

    def take_back(self) -> bool:
        """Call it off and put the gradients back. Return whether they were averaged even so."""
        self._future.withdraw()
        with suppress(CollectiveError):
            self._future.wait()  # One that has matched goes on writing.
        self._put_back()
        return self._future.exception() is None

    def _decompress(self) -> None:
        if torch.stack([each.sum(dtype=torch.float32) for each in self._sent]).isfinite().all():
            for gradient, average in zip(self._whole, self._sent, strict=True):
                gradient.copy_(average)
        else:
            # Every rank has the same bits, so all of them see the overflow and come here.
            self._future = self._group.allreduce(self._whole, "avg", key=f"{self._key}/whole")
            self._future.wait()

    def _put_back(self) -> None:
        gradients, self._gradients = self._gradients, []
        for parameter, gradient in zip(self.parameters, gradients, strict=False):
            held = parameter.grad
            parameter.grad = gradient if held is None else held.add_(gradient)


def checksum(gradient: Tensor) -> int:
    """A hash of the bits, which shows writes that torch does not count, such as unscaling."""
    if not gradient.numel():
        return 0
    dense = gradient.detach().resolve_conj().contiguous()
    raw = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
    # The widest integers are the fastest to add.
    words = raw.view(_WORDS[math.gcd(8, len(raw), raw.storage_offset())])
    # The sum shows a change in any one word, and the sample shows changes that cancel in a sum.
    total, sample = words.sum(0, keepdim=True, dtype=words.dtype), words[:: len(words) // 16 + 1]
    return hash(tuple(torch.cat([total, sample]).tolist()))


def unshared(gradient: Tensor | None) -> Tensor | None:
    """A hook that copies a gradient if it is a view of memory that something else holds.

    Autograd would make that view the ``grad``, as for ``x + p.unsqueeze(0)`` with a batch of one,
    and averaging it in place would change what the rest of the backward pass reads.
    """
    if gradient is None or (base := gradient._base) is None:
        return None
    # The view holds one reference, and `base` another.
    return gradient.clone() if base._use_count() > 2 else None  # type: ignore[attr-defined]


def _take_gradient(parameter: Tensor) -> Tensor:
    gradient, parameter.grad = parameter.grad, None
    if gradient is None:
        return torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
    if not gradient.requires_grad:
        return gradient
    with torch.enable_grad():
        return gradient.clone()  # With create_graph=True, autograd may have saved it.
