"""torch's ``c10d::`` operators, through which the profiler, modes and tensor subclasses see a call.

An operator's own kernel passes the call to the group's ``Backend`` in C++. Where torch cannot reach
one in Python, the operator gets a second kernel here, which leaves other backends' calls to it.
"""

import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from aiocoll.lowlevel import interrupt_safe_lock
from aiocoll.torch._kernels import intercept
from aiocoll.torch._process_group.backend import NAME, NATIVE, Backend
from aiocoll.torch._process_group.work import Work, behind

_c10d: Any = torch._C._distributed_c10d
_Key: Any = torch._C.DispatchKey

_MILLISECOND = timedelta(milliseconds=1)
_DEVICES = {_Key.CPU: "cpu", _Key.SparseCPU: "cpu", _Key.CUDA: "cuda", _Key.SparseCUDA: "cuda"}
# The operators' arguments that a Backend gets in its options.
_FIELDS = {
    "async_op": "asyncOp",
    "device_ids": "device_ids",
    "reduce_op": "reduceOp",
    "root_rank": "rootRank",
    "root_tensor": "rootTensor",
    "timeout": "timeout",
}


class Operator(NamedTuple):
    """An operator, and the arguments of the ``Backend`` method that it calls."""

    name: str
    title: str
    """What the profiler calls the operation, after the backend's name, as it does for Gloo."""
    arguments: int
    options: Any = None
    """The class of the last argument, unless the call is a message."""


OPERATORS = {
    "allreduce": Operator("allreduce_", "all_reduce", 2, _c10d.AllreduceOptions),
    "allreduce_coalesced": Operator(
        "allreduce_coalesced_", "all_reduce", 2, _c10d.AllreduceCoalescedOptions
    ),
    "broadcast": Operator("broadcast_", "broadcast", 2, _c10d.BroadcastOptions),
    "reduce": Operator("reduce_", "reduce", 2, _c10d.ReduceOptions),
    "allgather": Operator("allgather_", "all_gather", 3, _c10d.AllgatherOptions),
    "allgather_coalesced": Operator(
        "allgather_coalesced_", "all_gather", 3, _c10d.AllgatherOptions
    ),
    "all_gather_single": Operator("_allgather_base_", "all_gather", 3, _c10d.AllgatherOptions),
    "all_gather_single_coalesced": Operator(
        "allgather_into_tensor_coalesced_", "all_gather", 3, _c10d.AllgatherOptions
    ),
    "gather": Operator("gather_", "gather", 3, _c10d.GatherOptions),
    "gather_single": Operator("gather_into_tensor_", "gather", 3, _c10d.GatherOptions),
    "scatter": Operator("scatter_", "scatter", 3, _c10d.ScatterOptions),
    "reduce_scatter": Operator("reduce_scatter_", "reduce_scatter", 3, _c10d.ReduceScatterOptions),
    "reduce_scatter_single": Operator(
        "_reduce_scatter_base_", "reduce_scatter", 3, _c10d.ReduceScatterOptions
    ),
    "reduce_scatter_single_coalesced": Operator(
        "reduce_scatter_tensor_coalesced_", "reduce_scatter", 3, _c10d.ReduceScatterOptions
    ),
    "alltoall": Operator("alltoall_", "all_to_all", 3, _c10d.AllToAllOptions),
    "all_to_all_single": Operator("alltoall_base_", "all_to_all", 5, _c10d.AllToAllOptions),
    "barrier": Operator("barrier", "barrier", 1, _c10d.BarrierOptions),
    "send": Operator("send", "send", 3),
    "recv": Operator("recv_", "recv", 3),
    "recv_anysource": Operator("recv_any_source_", "recvAnySource", 2),
}
"""By the name of the ``Backend`` method."""

_with_kernel: set[str] = set()
_adding = interrupt_safe_lock()


class _Current(threading.local):
    """This thread's call from Python, and what of it cannot pass through an operator."""

    opts: Any = None
    handles: dict[dist.Work, Work] | None = None


_current = _Current()


def dispatch(method: str, call: Callable[[], Any], opts: Any) -> Any:
    """Make a call that goes to the method's operator."""
    if not torch.autograd.profiler._is_profiler_enabled:
        return through_cpp(method, call, opts)
    with torch.profiler.record_function(f"{NAME}:{OPERATORS[method].title}") as event:
        if isinstance(work := through_cpp(method, call, opts), Work):
            work.end(event)
    return work


def through_cpp(method: str, call: Callable[[], Any], opts: Any = None) -> Any:
    """Make a call that may reach the method's operator, and give the whole of its handle."""
    add_kernel(method)
    handles: dict[dist.Work, Work] = {}
    outer = _current.opts, _current.handles
    _current.opts, _current.handles = opts, handles
    try:
        handle = call()
    finally:
        _current.opts, _current.handles = outer
    if (work := handles.get(handle) or behind(handle)) is None:
        return handle
    if _c10d._allow_inflight_collective_as_graph_input():
        work.registered += (handle,)
    return work


def add_kernel(method: str) -> None:
    """Only once it is needed, since from then on other backends' calls pass through it."""
    if method in _with_kernel or (NATIVE and method != "gather_single"):
        return
    with _adding:
        if method not in _with_kernel:
            intercept(OPERATORS[method].name, functools.partial(_kernel, method))
            _with_kernel.add(method)


@functools.cache
def _schema(method: str) -> tuple[Any, dict[str, Any]]:
    """The operator, and the defaults of its arguments by name."""
    operator = getattr(torch.ops.c10d, OPERATORS[method].name).default
    return operator, {each.name: each.default_value for each in operator._schema.arguments}


def _kernel(method: str, proceed: Callable[..., Any], keys: Any, *arguments: Any) -> Any:
    operator, defaults = _schema(method)
    named = defaults | dict(zip(defaults, arguments, strict=False))
    group = named.pop("process_group")
    group = dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group
    device = _DEVICES.get(keys.highestPriorityTypeId())
    if not device or not isinstance(backend := group._get_backend(torch.device(device)), Backend):
        return proceed(keys, *arguments)
    given = [named[name] for name in named if name not in _FIELDS and name != "sparse_indices"]
    if (kind := OPERATORS[method].options) is not None:
        given = [_options(kind, named)] if method == "barrier" else [*given, _options(kind, named)]
    work: Work = getattr(backend, method)(*given)
    handle = work.for_cpp()
    if _current.handles is not None:
        _current.handles[handle] = work
    return (arguments[0], handle.boxed()) if len(operator._schema.returns) > 1 else handle.boxed()


def _options(kind: Any, named: dict[str, Any]) -> Any:
    opts = kind()
    for name in _FIELDS.keys() & named:
        value = named[name]
        if isinstance(value, torch.ScriptObject):
            value = _c10d.ReduceOp.RedOpType(value.op())  # type: ignore[attr-defined]
            if value == _c10d.ReduceOp.RedOpType.PREMUL_SUM and _current.opts is not None:
                value = _current.opts.reduceOp  # A boxed one does not give its factor.
        setattr(opts, _FIELDS[name], value * _MILLISECOND if name == "timeout" else value)
    return opts
