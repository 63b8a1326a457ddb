"""Connects a ProcessGroupGloo through the rendezvous.

Gloo gets a store of torch's own, filled beforehand. One written in Python would run beneath
torch's C++, and an exit that ends a thread there releases the GIL of the thread that is exiting.
"""

import ctypes
import os
import weakref
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from msgspec import msgpack

from aiocoll.backend import Context

from . import _listener
from ._addresses import UNUSABLE, Address, parse
from ._exiting import exit_held
from ._sockets import find_connections

_CONNECT_TIMEOUT = timedelta(seconds=60)
_PROBE_TIMEOUT = timedelta(seconds=1)
# The core decides when to give up. Gloo has no "never", and counts nanoseconds in 63 bits.
NEVER = timedelta(days=36500)

# The uv transport never closes a device's event loop. So its devices are kept for later groups.
_spare: dict[tuple[str, str], list[Any]] = {}
os.register_at_fork(after_in_child=_spare.clear)


def connect(context: Context) -> tuple[Any, dict[int, int]]:
    """Return the group, whose methods torch leaves untyped, and its connections.

    Data that is sent before every rank has returned is dropped, and TCP is slow to repeat it.
    """
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip()
    spare = _spare.setdefault((interface, context.address), [])
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    try:
        options._devices = [spare.pop()]
    except IndexError:
        options._devices = [_device(interface, context.address)]
    kept = []
    try:
        mine = _listener.with_secret(options._devices[0], _address_of(options))
        if mine.layout == "uv":
            kept = options._devices
            # Its destructor joins a thread, which a forked child does not have.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept[0]))
        with _listener.for_ranks_only(mine):
            with exit_held(False):
                parts = context.exchange(msgpack.encode(mine))
            addresses = [msgpack.decode(part, type=Address) for part in parts]
            group = _connect_to(addresses, mine, options, context)
    except BaseException:
        options._devices = []  # Or its thread would live as long as the error's traceback.
        spare.extend(kept)
        raise
    weakref.finalize(group, spare.extend, kept).atexit = False
    connections = find_connections(address.sockaddr for address in addresses)
    _listener.admit_all(connections)
    return group, connections


def _connect_to(addresses: list[Address], mine: Address, options: Any, context: Context) -> Any:
    store, keys = dist.HashStore(), []  # type: ignore[attr-defined]
    for rank, address in enumerate(addresses):
        if address.layout != mine.layout:
            raise RuntimeError(
                f"Gloo's transport is {mine.layout} here, but {address.layout} on rank {rank}"
            )
        for key, value in address.entries(rank, context.rank, context.world_size).items():
            store.set(key, value)  # type: ignore[arg-type]
            keys.append(key)
    options._timeout = _CONNECT_TIMEOUT
    try:
        with _listener.released_if_interrupted(mine, context):
            group = dist.ProcessGroupGloo(store, context.rank, context.world_size, options)
    except RuntimeError as error:
        raise ConnectionError(*error.args) from error
    if context.interrupted.is_set():
        del group
        raise ConnectionAbortedError("the group was given up")
    for key in keys:
        store.delete_key(key)
    group.set_timeout(NEVER)
    return group


def _address_of(options: Any) -> Address:
    """A device tells its address only to a store. So begin a group that cannot connect."""
    store = dist.HashStore()  # type: ignore[attr-defined]
    store.set("0/1", UNUSABLE)  # type: ignore[arg-type]
    options._timeout = _PROBE_TIMEOUT
    with suppress(RuntimeError):
        dist.ProcessGroupGloo(store, 0, 2, options)
    try:
        return parse(store.get("0/0") if store.check(["0/0"]) else b"")
    except ValueError as error:
        raise RuntimeError(
            f"cannot read Gloo's address in torch {torch.__version__}: {error}. Unset "
            "GLOO_DEVICE_TRANSPORT if it is set, or choose another backend"
        ) from None


def _device(interface: str, address: str) -> "dist.ProcessGroupGloo.Device":
    # Connecting lazily would need the store and the listener for as long as the group lives.
    if not interface:
        return dist.ProcessGroupGloo.create_device(hostname=address, lazy_init=False)
    try:
        return dist.ProcessGroupGloo.create_device(interface=interface, lazy_init=False)
    except RuntimeError as error:
        raise RuntimeError(
            f"GLOO_SOCKET_IFNAME names {interface!r}, which is not an interface with an address "
            f"on this host. Correct it, or unset it to use {address}"
        ) from error
