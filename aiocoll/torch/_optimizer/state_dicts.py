"""The entries of a ``state_dict`` that are not plain tensors, and how they travel."""

import io
import pickle
from typing import Any

import torch


def is_plain(name: str, value: object) -> bool:
    """Whether it can be broadcast in place. Extra state may differ in shape between ranks."""
    return _is_dense(value) and not name.endswith("_extra_state")


def writable(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without the dimensions that ``expand`` has made."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def dump(value: object) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def load(name: str, data: bytes) -> Any:
    """Decode as torch does an untrusted checkpoint, which runs no code."""

    def place(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else storage  # On this rank's GPU.

    try:
        return torch.load(io.BytesIO(data), place, weights_only=True)
    except pickle.UnpicklingError as error:
        raise TypeError(
            f"the root's {name!r} differs from this rank's, and holds a class that torch does not "
            "load by default. Allow it with torch.serialization.add_safe_globals"
        ) from error


@torch.no_grad()
def overwrite(own: Any, new: Any) -> Any:
    """Give ``own`` the value of ``new`` in place if that can be done, and return what has it."""
    if isinstance(own, dict) and isinstance(new, dict):
        merged = {key: overwrite(own.get(key), value) for key, value in new.items()}
        own.clear()
        own.update(merged)
        return own
    if not (isinstance(own, torch.Tensor) and isinstance(new, torch.Tensor)):
        return new
    if (own.shape, own.dtype, own.layout) != (new.shape, new.dtype, new.layout):
        return new
    if _is_dense(own) and 0 not in own.stride():
        return own.copy_(new)
    if own.is_sparse and torch.equal(own._indices(), new._indices()):
        own._values().copy_(new._values())
        return own
    return new


def _is_dense(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )
