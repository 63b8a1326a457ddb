"""Collective communication for async Python."""

import sys as _sys

from aiocoll._api.devices import DeviceGroups, join_devices
from aiocoll._api.group import Group
from aiocoll._api.joining import join, join_running
from aiocoll._api.pending_join import Join
from aiocoll._api.registry import destroy_group, get_group, is_initialized
from aiocoll._api.services.channel import Channel
from aiocoll._api.services.scope import Scope
from aiocoll._api.services.service import Service
from aiocoll._api.spawn import Spawn, SpawnError, spawn
from aiocoll._arrays.dtypes import ReduceOp
from aiocoll._backends.discovery import BackendInfo, backends
from aiocoll._core.dynamo import exclude_from_compile as _exclude_from_compile
from aiocoll._core.errors import (
    BackendError,
    BackendUnavailableError,
    CollectiveError,
    CollectiveTimeout,
    GroupClosedError,
    MismatchError,
    PeerLostError,
    RemoteError,
    RendezvousError,
    WithdrawnError,
)
from aiocoll._core.future import Future
from aiocoll._ops.object_types import register_type
from aiocoll._runtime.stats import Stats

# By now free-threaded Python has turned the GIL on for the compiled module, unless it may not.
if not getattr(_sys, "_is_gil_enabled", lambda: True)():
    raise ImportError("aiocoll needs the GIL. Run Python without PYTHON_GIL=0 and -X gil=0")

__version__ = "0.2.0"

__all__ = [
    "BackendError",
    "BackendInfo",
    "BackendUnavailableError",
    "Channel",
    "CollectiveError",
    "CollectiveTimeout",
    "DeviceGroups",
    "Future",
    "Group",
    "GroupClosedError",
    "Join",
    "MismatchError",
    "PeerLostError",
    "ReduceOp",
    "RemoteError",
    "RendezvousError",
    "Scope",
    "Service",
    "Spawn",
    "SpawnError",
    "Stats",
    "WithdrawnError",
    "backends",
    "destroy_group",
    "get_group",
    "is_initialized",
    "join",
    "join_devices",
    "join_running",
    "register_type",
    "spawn",
]

# Tracebacks and pickles show the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__

_exclude_from_compile(__name__)
