"""What each rank's model looks like, so that a difference can be named."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

import aiocoll

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, torch.Tensor]]
Manifest = Mapping[str, str]
"""Maps the name of a thing to its description."""


def by_name(given: NamedTensors, argument: str) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for item in given.items() if isinstance(given, Mapping) else given:
        if not (isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)):
            raise TypeError(
                f"{argument} must hold (name, tensor) pairs, as model.named_parameters() does, "
                f"not {type(item).__name__}"
            )
        if named.setdefault(item[0], item[1]) is not item[1]:
            raise ValueError(
                f"{argument} has the duplicate name {item[0]!r}. "
                "Give each model a prefix, as in model.named_parameters(prefix=...)"
            )
    return named


def describe(tensor: torch.Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{dtype}{list(tensor.shape)} on {tensor.device.type}"


def require_alike(manifests: Sequence[Manifest], caller: str, group: aiocoll.Group) -> None:
    """Raise the same error on every rank if the ranks' manifests differ."""
    for name in dict.fromkeys(name for manifest in manifests for name in manifest):
        seen = [manifest.get(name, "missing") for manifest in manifests]
        for rank, description in enumerate(seen):
            if description != seen[0]:
                raise aiocoll.MismatchError(
                    f"{caller} in group {group.name!r}: the ranks differ in {name}, which is "
                    f"{seen[0]} on rank 0, but {description} on rank {rank}. "
                    "Build the same model and optimizer on every rank",
                    dict(enumerate(seen)),
                )
