"""Ends a ``join()`` block: ranks that ran out of batches early get the steps that they missed."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import torch

from aiocoll.torch._optimizer.averaging import Averager
from aiocoll.torch._optimizer.broadcasts import broadcast_optimizer_state, broadcast_parameters
from aiocoll.torch._optimizer.coordinator import Coordinator

_KEY = "aiocoll.torch/join"


@runtime_checkable
class Stateful(Protocol):
    """An object whose state can be copied between ranks."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


def finish_join(coordinator: Coordinator, stateful: Sequence[Stateful]) -> None:
    """Wait until every rank has run out, and copy the state of one that was last."""
    root, averagers = coordinator.wait_for_the_rest()
    if root is None:
        return
    group = coordinator.group
    for averager in averagers:
        weights = {str(index): p for index, p in enumerate(averager.layout.parameters)}
        broadcast_parameters(weights, root, group=group, key=_KEY).wait()
        broadcast_optimizer_state(averager.optimizer, root, group=group, key=_KEY).wait()
        _copy_gradients(averager, root)
    for each in stateful:
        if isinstance(each, torch.nn.Module):
            broadcast_parameters(each, root, group=group, key=_KEY).wait()
            continue
        state = {"state": each.state_dict()}
        broadcast_parameters(state, root, group=group, key=_KEY).wait()
        if group.rank != root:
            each.load_state_dict(state["state"])


def _copy_gradients(averager: Averager, root: int) -> None:
    """The next backward pass adds to them, unless the loop clears them first."""
    own = averager.passes, averager.averaged, averager.averages()
    passes, averaged, averages = averager.group.broadcast_object(own, root, key=_KEY).wait()
    averager.passes, averager.averaged = passes, averaged
    if averager.group.rank != root:
        averager.adopt(averages)
