"""The changes to torch's own classes that a handle written in Python needs.

C++ passes only ``wait`` and ``get_future`` on to such a handle. Each change is made when a group
first needs it, and leaves other backends' handles as they are.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from aiocoll.lowlevel import once
from aiocoll.torch._process_group.backend import Backend
from aiocoll.torch._process_group.work import Work, behind, unregister

_c10d: Any = torch._C._distributed_c10d

_NOT_PASSED_ON = (
    "is_completed",
    "is_success",
    "exception",
    "result",
    "synchronize",
    "source_rank",
    "_source_rank",
)


@once
def patch_reducer() -> None:
    """In a ``join`` block, DDP's reducer calls ``result``, so it needs a handle that is all C++."""
    original = _c10d.Reducer._set_forward_pass_work_handle

    def set_handle(reducer: Any, handle: dist.Work, static_world_size: bool) -> None:
        if (work := handle if isinstance(handle, Work) else behind(handle)) is not None:
            handle = _c10d._create_work_from_future(work.get_future())
        original(reducer, handle, static_world_size)

    _c10d.Reducer._set_forward_pass_work_handle = set_handle


@once
def patch_builtin_hooks() -> None:
    """DDP's FP16_COMPRESS hook in C++ needs a typed future, and none of Python's has devices."""
    model_class: Any = DistributedDataParallel
    original = model_class._register_builtin_comm_hook

    @functools.wraps(original)
    def register(model: Any, comm_hook_type: Any) -> None:
        if (
            comm_hook_type == _c10d.BuiltinCommHookType.FP16_COMPRESS
            and model.device_type == "cuda"
            and isinstance(model.process_group._get_backend(torch.device("cuda")), Backend)
        ):
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            model.register_comm_hook(model.process_group, fp16_compress_hook)
        else:
            original(model, comm_hook_type)

    model_class._register_builtin_comm_hook = register


@once
def patch_handles() -> None:
    """A group that is torch's own, as with mixed backends, gives Python the handles of its C++."""
    for name in _NOT_PASSED_ON:
        setattr(dist.Work, name, _passing_on(name, getattr(dist.Work, name)))
    original = dist.Work.wait

    def wait(handle: dist.Work, *arguments: Any, **named: Any) -> bool:
        ended = original(handle, *arguments, **named)
        if _c10d._allow_inflight_collective_as_graph_input() and behind(handle):
            unregister(handle)
        return ended

    dist.Work.wait = wait  # type: ignore[assignment]


def _passing_on(name: str, original: Callable[[dist.Work], Any]) -> Callable[[dist.Work], Any]:
    def method(handle: dist.Work) -> Any:
        work = behind(handle)
        return original(handle) if work is None else getattr(work, name)()

    return method
