"""The process group that torch gets when aiocoll serves all of its devices.

It takes a call on plain tensors straight to the `Backend`, since the way through torch's dispatcher
is longer than a small collective. Before torch 2.14 it is also the only way to the `Backend`.
"""

import inspect
import sys
from collections.abc import Sequence
from datetime import timedelta
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.autograd import profiler

from aiocoll.torch._process_group.backend import NAME, NATIVE, Backend, Options
from aiocoll.torch._process_group.operators import OPERATORS, add_kernel, dispatch, through_cpp
from aiocoll.torch._process_group.work import Work

_c10d: Any = torch._C._distributed_c10d
# Typed as Any because its methods are overloaded for C++ in ways that no override can match.
_Base: Any = dist.ProcessGroup

_modes: Any = torch._C._len_torch_dispatch_stack
_compiled_code_may_wait = _c10d._allow_inflight_collective_as_graph_input
_AllreduceOptions = _c10d.AllreduceOptions
# Before 2.13, a kernel in Python could not be sure to read a reduction or to return a handle.
_HAS_OPERATORS = hasattr(_Base, "all_gather_single")
_ALL_REDUCE = inspect.unwrap(dist.all_reduce).__code__
_PLAIN = (Tensor, torch.nn.Parameter)

# Those of torch before 2.13, which it still has.
_OLDER_NAMES = {
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "gather_into_tensor": "gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}


def _are_plain(values: Sequence[Any]) -> bool:
    """Whether the dispatcher would pass every tensor among them to the backend as it is."""
    for value in values:
        if type(value) in _PLAIN:
            if value.is_meta:
                return False
        elif isinstance(value, Tensor) or (type(value) in (list, tuple) and not _are_plain(value)):
            return False
    return True


def _call(name: str, method: str) -> Any:
    """The process group's method ``name``, which ends in the backend's ``method``."""
    _, _, count, options = OPERATORS[method]
    newest = method if hasattr(_Base, method) else name
    inherited, direct = getattr(_Base, newest), getattr(Backend, method)

    def to_operator(self: "ProcessGroup", *arguments: Any) -> Any:
        return inherited(self, *arguments)

    # pybind11 skips a Python override only when it is called from a function of the same name.
    to_operator.__code__ = to_operator.__code__.replace(co_name=newest)

    def call(self: "ProcessGroup", *arguments: Any, **named: Any) -> Any:
        if not _HAS_OPERATORS:
            return direct(self._backend, *arguments, **named)
        if "opts" in named and len(named) == 1:
            arguments += (named.pop("opts"),)
        if named or len(arguments) != count or (options and type(arguments[-1]) is not options):
            # C++ puts any other form into this one.
            return through_cpp(method, lambda: inherited(self, *arguments, **named))
        if self._is_watched() or not _are_plain(arguments):
            return dispatch(method, lambda: to_operator(self, *arguments), arguments[-1])
        return direct(self._backend, *arguments)

    def bind_older_name(self: "ProcessGroup") -> Any:
        # Having skipped the override, C++ would try one by the older name.
        caller = sys._getframe().f_back
        if caller is not None and caller.f_code.co_name == newest and caller.f_globals is globals():
            raise AttributeError(name)
        return MethodType(call, self)

    return call if name == newest else property(bind_older_name)


class ProcessGroup(_Base):  # type: ignore[misc]
    """A torch process group on one `Backend`. torch fixes the names of its methods."""

    def __init__(self, backend: Backend, devices: Sequence[torch.device]) -> None:
        super().__init__(backend.rank(), backend.size())
        self._backend = backend
        self._devices = list(devices)
        backend.serves_cuda = any(device.type == "cuda" for device in devices)
        self._name = self._description = ""
        self._hooked = False
        if NATIVE:
            self._set_default_backend(_Base.BackendType.CUSTOM)
            for device in devices:
                self._register_backend(device, _Base.BackendType.CUSTOM, backend)
        elif _HAS_OPERATORS:  # Compiled code makes this call from C++, past any Python method.
            add_kernel("all_gather_single")

    def __repr__(self) -> str:
        return f"<torch.distributed process group on {self._backend!r}>"

    _allreduce = _call("allreduce", "allreduce")

    def allreduce(self, *arguments: Any, **named: Any) -> Any:
        # The commonest call, and the one whose time is most often all overhead.
        if len(arguments) == 2 and not named:
            tensors, opts = arguments
            if (
                type(opts) is _AllreduceOptions
                and type(tensors) is list
                and len(tensors) == 1
                and type(tensors[0]) is Tensor
                and not self._is_watched()
            ):
                # Only torch's own function is known to do without a handle.
                caller = sys._getframe().f_back  # None on a thread of torch's C++.
                waits = caller is not None and caller.f_code is _ALL_REDUCE and not opts.asyncOp
                if (work := self._backend.try_sum(tensors, opts, waits)) is not False:
                    return work
        return self._allreduce(*arguments, **named)

    def _is_watched(self) -> bool:
        """Whether anything in torch expects to see calls at their operators."""
        watched: bool = (
            profiler._is_profiler_enabled or self._hooked or _modes() or _compiled_code_may_wait()
        )
        return watched

    def register_pre_hook(self, hook_id: int, hook: Any) -> None:
        super().register_pre_hook(hook_id, hook)
        self._hooked = True

    def register_post_hook(self, hook_id: int, hook: Any) -> None:
        super().register_post_hook(hook_id, hook)
        self._hooked = True

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> "ProcessGroup | None":
        name = group_name or f"{self._name}:split:{list(ranks)}"
        options = Options(name, (), timeout or (opts or self._backend.options)._timeout)
        backend = self._backend.split(_c10d.PrefixStore(name, self._backend.store), ranks, options)
        if backend is None:
            return None
        made = ProcessGroup(backend, device_types or self._devices)
        made._name, made._description = name, group_desc or f"{self._description}:split"
        return made

    def merge_remote_group(
        self,
        store: Store,
        size: int,
        timeout: timedelta = dist.constants.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroup":
        name = group_name or f"{self._name}:merge"
        rank = store.add(f"{name}/rank", 1) - 1
        backend = self._backend.merge(store, Options(name, (), timeout), rank, size)
        made = ProcessGroup(backend, self._devices)
        made._name, made._description = name, group_desc or f"{self._description}:merge"
        return made

    def get_group_store(self) -> Store:
        store: Store = self._backend.store
        return store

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

    # From 2.14, torch's own methods would pass the rest on to the backend too.

    @property
    def _device_types(self) -> list[torch.device]:
        return list(self._devices)

    def get_backend(self, device: torch.device) -> Backend:
        return self._backend

    _get_backend = get_backend

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self._backend.monitored_barrier(timeout, wait_all_ranks)

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self._backend._set_sequence_number_for_group()

    def _start_coalescing(self, device: torch.device) -> None:
        self._backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self._backend.end_coalescing()

    def shutdown(self) -> None:
        self._backend.shutdown()

    def abort(self) -> None:
        self._backend.abort()


for _name, _method in ({method: method for method in OPERATORS} | _OLDER_NAMES).items():
    if hasattr(_Base, _name) and _name not in vars(ProcessGroup):
        setattr(ProcessGroup, _name, _call(_name, _method))
