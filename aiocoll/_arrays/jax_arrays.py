"""JAX arrays, which never change, and which may still be waiting for their computation."""

import sys
from typing import Any

import numpy as np
import numpy.typing as npt


def is_jax(given: object) -> bool:
    return "jax" in sys.modules and isinstance(given, getattr(sys.modules["jax"], "Array", ()))


def require_readable(array: Any, name: str) -> None:
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise TypeError(f"{name} is being traced by JAX. Make this call outside jit, grad or vmap")
    if not isinstance(array.dtype, np.dtype):
        raise TypeError(f"{name} holds JAX's random keys. Pass its jax.random.key_data()")
    if array.is_deleted():
        raise ValueError(f"{name} has been deleted, or donated to a function. Pass a live array")
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise ValueError(f"{name} has shards in other processes. Pass its addressable_shards' data")


def placed_like(array: Any, data: npt.NDArray[Any]) -> Any:
    """A new JAX array of ``data``, on the devices of ``array``."""
    jax = sys.modules["jax"]
    # The caller's thread may be the only one with 64 bits enabled, and JAX would narrow silently.
    with jax.enable_x64(True):
        return jax.device_put(data, array.sharding if array.committed else None)
