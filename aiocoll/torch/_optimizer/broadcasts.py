"""Gives every rank the root's model and optimizer."""

import io
import pickle
from collections.abc import MutableMapping
from typing import Any

import torch

import aiocoll
from aiocoll.lowlevel import unlogged
from aiocoll.torch._optimizer.background import Background
from aiocoll.torch._optimizer.manifests import NamedTensors, by_name, describe, require_alike


def broadcast_parameters(
    state_dict: NamedTensors | torch.nn.Module,
    root: int = 0,
    *,
    group: aiocoll.Group | None = None,
    key: str | int = 0,
) -> aiocoll.Future[None]:
    """Copy the root's model into every rank's, and return a future.

    Tensors are copied in place, and tied weights travel once. Other entries, such as extra state,
    are replaced in the dict, which a module then loads.

    Args:
        state_dict: A module, its ``state_dict()`` or its ``named_parameters()``.
        root: The rank that has the values.
        group: By default, ``aiocoll.get_group()``.
        key: Calls with the same key pair in the order in which they are made.

    Raises:
        CollectiveError: From the future, if the ranks' models differ or a rank is lost.

    Example::

        await broadcast_parameters(model)
    """
    group = aiocoll.get_group() if group is None else group
    name = f"aiocoll.torch/parameters/{key!r}"
    given = state_dict.state_dict() if isinstance(state_dict, torch.nn.Module) else state_dict
    entries = by_name(given, "state_dict")
    tensors = {label: value for label, value in entries.items() if _travels_in_place(label, value)}
    others = {label: _dump(value) for label, value in entries.items() if label not in tensors}
    manifest = {repr(label): "not a plain tensor" for label in others}
    manifest |= {repr(label): describe(tensor) for label, tensor in tensors.items()}
    manifests = unlogged(group.allgather_object(manifest, key=f"{name}/manifest"))
    # Every rank makes every call whatever it holds, so that ranks which differ stay in step.
    roots = unlogged(group.broadcast_object(others, root, key=f"{name}/others"))
    copies = []
    with torch.no_grad():
        real = {label: _unexpanded(t) for label, t in tensors.items() if not t.is_meta}
        for on_host in (True, False):
            part = {label: t for label, t in real.items() if t.is_cpu == on_host}
            copies.append(unlogged(group.broadcast(part, root, key=f"{name}/{on_host}")))

    def finish() -> None:
        require_alike(manifests.wait(), "broadcast_parameters", group)
        for copy in copies:
            copy.wait()
        differing = {label: data for label, data in roots.wait().items() if data != others[label]}
        for label, data in differing.items():
            entries[label] = _overwrite(entries[label], _load(label, data))
        if isinstance(given, MutableMapping):
            given.update({label: entries[label] for label in differing})
        # A module may also have put copies of its tensors in the dict.
        if isinstance(state_dict, torch.nn.Module) and group.rank != root:
            state_dict.load_state_dict(given)  # type: ignore[arg-type]

    return Background(finish)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root: int = 0,
    *,
    group: aiocoll.Group | None = None,
    key: str | int = 0,
) -> aiocoll.Future[None]:
    """Replace every rank's optimizer state and hyperparameters with the root's; return a future.

    Args:
        optimizer: Any torch optimizer. It may have no state yet, even on the root.
        root: The rank that has the state.
        group: By default, ``aiocoll.get_group()``.
        key: Calls with the same key pair in the order in which they are made.

    Raises:
        CollectiveError: From the future, if the ranks' optimizers differ or a rank is lost.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch Optimizer, not {type(optimizer).__name__}")
    group = aiocoll.get_group() if group is None else group
    name = f"aiocoll.torch/state/{key!r}"
    manifest = {"the optimizer's class": type(getattr(optimizer, "optimizer", optimizer)).__name__}
    for number, each in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(each["params"]):
            manifest[f"parameter {index} of param_groups[{number}]"] = describe(parameter)
    manifests = unlogged(group.allgather_object(manifest, key=f"{name}/manifest"))
    own = optimizer.state_dict() if group.rank == root else None
    state = unlogged(group.broadcast_object(own, root, key=name))

    def finish() -> None:
        try:
            received = state.wait()  # First, since the root's tensors are in use until it ends.
        finally:
            require_alike(manifests.wait(), "broadcast_optimizer_state", group)
        if group.rank != root:
            optimizer.load_state_dict(received)

    return Background(finish)


def _travels_in_place(name: str, value: object) -> bool:
    """Whether it can be broadcast in place. Extra state may differ in shape between ranks."""
    return _is_ordinary_tensor(value) and not name.endswith("_extra_state")


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without the dimensions that ``expand`` has made."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _dump(value: object) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _load(name: str, data: bytes) -> Any:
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
def _overwrite(own: Any, new: Any) -> Any:
    """Give ``own`` the value of ``new`` in place if that can be done, and return what has it."""
    if isinstance(own, dict) and isinstance(new, dict):
        merged = {key: _overwrite(own.get(key), value) for key, value in new.items()}
        own.clear()
        own.update(merged)
        return own
    if not (isinstance(own, torch.Tensor) and isinstance(new, torch.Tensor)):
        return new
    if (own.shape, own.dtype, own.layout) != (new.shape, new.dtype, new.layout):
        return new
    if _is_ordinary_tensor(own) and 0 not in own.stride():
        return own.copy_(new)
    if own.is_sparse and torch.equal(own._indices(), new._indices()):
        own._values().copy_(new._values())
        return own
    return new


def _is_ordinary_tensor(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )
