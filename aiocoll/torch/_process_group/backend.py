"""The torch.distributed backend "aiocoll". Importing this module registers it."""

import logging
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

import aiocoll
from aiocoll.lowlevel import join_through_store
from aiocoll.torch._process_group.calls import Calls
from aiocoll.torch._process_group.work import Work

NAME = "aiocoll"

_log = logging.getLogger("aiocoll")

# Typed as Any because its methods are overloaded for C++ in ways that no override can match.
_Base: Any = dist.ProcessGroup


class ProcessGroup(Calls, _Base):  # type: ignore[misc]
    """A torch process group on an aiocoll group. torch fixes the names of its methods."""

    # torch asks these of the object that `_get_backend` gives.
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, group: aiocoll.Group, store: Store, timeout: timedelta) -> None:
        _Base.__init__(self, group.rank, group.world_size)
        Calls.__init__(self, group, timeout)
        self._store = store
        self._name = self._description = ""

    def __repr__(self) -> str:
        return f"<torch.distributed process group on {self._group!r}>"

    # The names of torch before 2.13.
    _allgather_base = Calls.all_gather_single
    allgather_into_tensor_coalesced = Calls.all_gather_single_coalesced
    _reduce_scatter_base = Calls.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Calls.reduce_scatter_single_coalesced
    alltoall_base = Calls.all_to_all_single

    def shutdown(self) -> None:
        for future in self._outstanding.futures():  # Each has a deadline.
            try:
                future.wait()
            except aiocoll.CollectiveError as error:
                _log.error("nobody read this failure: %s: %s", type(error).__name__, error)
            self._outstanding.forget([future])
        self._group.close().wait()

    def abort(self) -> None:
        self._group.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def get_group_store(self) -> Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        futures, self._batch = self._batch or [], None
        return self._work(futures, [], self._timeout, message="a batch", covers=futures)


def _create(options: Any, _backend_options: object) -> ProcessGroup:
    group = join_through_store(
        options.store,
        f"aiocoll.torch/{options.group_id}",
        rank=options.group_rank,
        world_size=options.group_size,
        join_timeout=options.timeout.total_seconds(),
        # Not below aiocoll's default, or a short timeout would let load break the group.
        heartbeat_timeout=max(options.timeout.total_seconds(), 10),
    ).wait()
    made = ProcessGroup(group, options.store, options.timeout)
    made.global_ranks = options.global_ranks_in_group
    return made


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
