"""Connects a ProcessGroupGloo through the rendezvous."""

import os
import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from msgspec import msgpack

from aiocoll.backend import Context

from ._exiting import exit_held

_CONNECT_TIMEOUT = timedelta(seconds=60)
# The core decides when to give up. Gloo has no "never", and counts nanoseconds in 63 bits.
_NEVER = timedelta(days=36500)


class _Store(dist.Store):  # type: ignore[name-defined,misc]
    """A torch store over one exchange: Gloo writes its address, and its first read trades them."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._lock = threading.Lock()
        self._mine: dict[str, bytes] = {}
        self.peer_infos: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._mine[key] = value.encode() if isinstance(value, str) else bytes(value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.peer_infos[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        with self._lock:
            if not self.peer_infos:
                with exit_held(False):
                    for part in self._context.exchange(msgpack.encode(self._mine)):
                        self.peer_infos |= msgpack.decode(part)
        if missing := [key for key in keys if key not in self.peer_infos]:
            raise RuntimeError(f"no rank published {missing}: use one version of torch on all")


def connect(context: Context) -> tuple[Any, list[bytes]]:
    """Return the group, whose methods torch leaves untyped, and each rank's published address."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [_device(context.address)]
    options._timeout = _CONNECT_TIMEOUT
    store = _Store(context)
    try:
        group = dist.ProcessGroupGloo(store, context.rank, context.world_size, options)
    except RuntimeError as error:
        raise ConnectionError(*error.args) from error
    group.set_timeout(_NEVER)
    return group, list(store.peer_infos.values())


def _device(address: str) -> "dist.ProcessGroupGloo.Device":
    # Connecting lazily would read the store when the exchange is no longer there.
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip()
    if not interface:
        return dist.ProcessGroupGloo.create_device(hostname=address, lazy_init=False)
    try:
        return dist.ProcessGroupGloo.create_device(interface=interface, lazy_init=False)
    except RuntimeError as error:
        raise RuntimeError(
            f"GLOO_SOCKET_IFNAME names {interface!r}, which is not an interface with an address "
            f"on this host. Correct it, or unset it to use {address}"
        ) from error
