"""Gives every rank the root's model and optimizer."""

from collections.abc import MutableMapping

import torch

import aiocoll
from aiocoll.torch._failures import ignore_failure
from aiocoll.torch._optimizer.background import Background
from aiocoll.torch._optimizer.manifests import NamedTensors, by_name, describe, require_alike
from aiocoll.torch._optimizer.state_dicts import dump, is_plain, load, overwrite, writable


def broadcast_parameters(
    state_dict: NamedTensors | torch.nn.Module,
    root: int = 0,
    *,
    group: aiocoll.Group | None = None,
    key: str | int = 0,
) -> aiocoll.Future[None]:
    """Copy the root's model into every rank's, and return a future.

    It takes a module, its ``state_dict()`` or its ``named_parameters()``. Tensors are copied in
    place, and tied weights travel once. Other entries, such as extra state, are replaced in the
    dict, which a module then loads. Calls with the same ``key`` pair in the order they are made in.
    """
    group = aiocoll.get_group() if group is None else group
    name = f"aiocoll.torch/parameters/{key!r}"
    given = state_dict.state_dict() if isinstance(state_dict, torch.nn.Module) else state_dict
    entries = by_name(given, "state_dict")
    tensors = {label: value for label, value in entries.items() if is_plain(label, value)}
    others = {label: dump(value) for label, value in entries.items() if label not in tensors}
    manifest = {repr(label): "not a plain tensor" for label in others}
    manifest |= {repr(label): describe(tensor) for label, tensor in tensors.items()}
    manifests = group.allgather_object(manifest, key=f"{name}/manifest")
    # Every rank makes every call whatever it holds, so that ranks which differ stay in step.
    roots = group.broadcast_object(others, root, key=f"{name}/others")
    copies = []
    with torch.no_grad():
        for on_host in (True, False):
            part = {
                label: writable(tensor)
                for label, tensor in tensors.items()
                if tensor.is_cpu == on_host and not tensor.is_meta
            }
            copies.append(group.broadcast(part, root, key=f"{name}/{on_host}"))
    for future in (manifests, roots, *copies):
        ignore_failure(future)

    def finish() -> None:
        require_alike(manifests.wait(), "broadcast_parameters", group)
        for copy in copies:
            copy.wait()
        differing = {label: data for label, data in roots.wait().items() if data != others[label]}
        for label, data in differing.items():
            entries[label] = overwrite(entries[label], load(label, data))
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

    Any rank may have no state yet, the root included. Calls with the same ``key`` pair in the order
    in which they are made.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch Optimizer, not {type(optimizer).__name__}")
    group = aiocoll.get_group() if group is None else group
    name = f"aiocoll.torch/state/{key!r}"
    manifest = {"the optimizer's class": type(getattr(optimizer, "optimizer", optimizer)).__name__}
    for number, each in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(each["params"]):
            manifest[f"parameter {index} of param_groups[{number}]"] = describe(parameter)
    manifests = group.allgather_object(manifest, key=f"{name}/manifest")
    ignore_failure(manifests)
    is_root = group.rank == root
    state = group.broadcast_object(optimizer.state_dict() if is_root else None, root, key=name)
    ignore_failure(state)

    def finish() -> None:
        try:
            received = state.wait()  # First, since the root's tensors are in use until it ends.
        finally:
            require_alike(manifests.wait(), "broadcast_optimizer_state", group)
        if not is_root:
            optimizer.load_state_dict(received)

    return Background(finish)
