"""Makes "aiocoll" a name that torch.distributed knows, and gives torch what serves each group."""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from aiocoll.torch._process_group.backend import NAME, NATIVE, Backend
from aiocoll.torch._process_group.operators import add_kernel
from aiocoll.torch._process_group.patches import patch_builtin_hooks, patch_handles, patch_reducer
from aiocoll.torch._process_group.process_group import ProcessGroup

# It rests on parts of torch that change from one release to the next. pyproject.toml has these too.
_OLDEST, _NEWEST = (2, 9), (2, 14)


def register() -> None:
    """The entry point that torch calls, from 2.14, when it meets the name."""
    # Unlike is_available(), counting devices leaves CUDA usable after a fork.
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)


def _create(place: Any, _options: object) -> ProcessGroup | Backend:
    _check_version(torch.__version__)
    if getattr(place, "enable_reconfigure", False):
        raise ValueError(f"the {NAME} backend does not support enable_reconfigure=True")
    # torch does not tell a backend which devices it is to serve, but its caller knows.
    config = sys._getframe(1).f_locals.get("backend_config") or dist.BackendConfig(NAME)  # type: ignore[arg-type]
    backends = config.get_device_backend_map()
    if others := set(backends.values()) - {NAME}:
        _check_mix(config, others)
    patch_reducer()
    if backends.get("cuda") == NAME:
        patch_builtin_hooks()
    # torch's check for NaN is a hook that C++ adds, which our own group would not notice.
    if NATIVE and (others or os.environ.get("TORCH_DIST_NAN_CHECK") == "1"):
        patch_handles()
        add_kernel("gather_single")
        return Backend(place)
    return ProcessGroup(Backend(place), [torch.device(device) for device in backends])


def _check_version(version: str) -> None:
    if not _OLDEST <= tuple(map(int, version.split(".")[:2])) <= _NEWEST:
        supported = "{}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
        raise RuntimeError(
            f"the {NAME} backend of torch.distributed needs torch {supported}, but this is torch "
            f"{version}. Install one of those, or an aiocoll that supports it"
        )


def _check_mix(config: object, others: set[str]) -> None:
    if not NATIVE:
        raise ValueError(
            f'"{config}" mixes {NAME} with another backend, which needs torch 2.14 or later, but '
            f'this is torch {torch.__version__}. Use "{NAME}" for every device, or make a group '
            "for each backend with new_group(backend=...)"
        )
    for other in others:
        if dist.Backend.backend_type_map.get(other) == dist.ProcessGroup.BackendType.CUSTOM:
            raise ValueError(
                f'"{config}" mixes {NAME} with {other}, but a group of torch\'s holds only one '
                "backend that is not built in. Make a group for each with new_group(backend=...)"
            )
