"""Intercepts torch's ``c10d::`` operators, which have room for only one such kernel each."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from aiocoll.lowlevel import interrupt_safe_lock

_C: Any = torch._C
# torch consults this key in every call, after autograd, modes and tensor subclasses.
_KEY = _C.DispatchKey.BackendSelect
_BELOW = _C._dispatch_keyset_full_after(_KEY)

_library = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
_kernels: dict[str, Callable[..., Any]] = {}
_lock = interrupt_safe_lock()


def intercept(name: str, kernel: Callable[..., Any]) -> None:
    """Have the operator call ``kernel(proceed, keys, *arguments)``.

    ``proceed(keys, *arguments)`` does what the operator did before.
    """
    with _lock:
        if name not in _kernels:
            _kernels[name] = getattr(torch.ops.c10d, name).default.redispatch
            _library.impl(name, functools.partial(_call, name), _KEY.name, with_keyset=True)  # type: ignore[no-untyped-call]
        _kernels[name] = functools.partial(kernel, _kernels[name])


def _call(name: str, keys: Any, *arguments: Any) -> Any:
    return _kernels[name](keys & _BELOW, *arguments)
