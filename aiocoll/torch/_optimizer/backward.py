"""Tells when a call of ``backward()`` ends, and whether it raised."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

_engine: Any = torch.autograd.Variable._execution_engine
_autograd: Any = torch._C


class BackwardPass:
    """One call of ``backward()``, with those that reentrant checkpoints make inside it.

    Either ``finish`` runs as the last part of the outermost call, or ``fail`` runs if it raises.
    """

    def __init__(self, finish: Callable[[], None], fail: Callable[[], None]) -> None:
        self._finish, self._fail = finish, fail
        self._tasks: set[int] = set()
        self._expected = 0
        self._over = False

    def watch(self) -> None:
        """Follow the call that is running the caller, which is a hook."""
        task = _autograd._current_graph_task_id()
        if task not in self._tasks:
            self._tasks.add(task)
            _engine.queue_callback(self._expect(self._task_ended))

    def fail(self) -> None:
        if not self._over:
            self._over = True
            self._fail()

    def _expect(self, then: Callable[[], None]) -> Callable[[], None]:
        """A callback that fails the pass if dropped uncalled, autograd's only sign of an error."""

        def arrive() -> None:
            dropped.detach()
            self._expected -= 1
            if not self._over:
                then()

        self._expected += 1
        dropped: weakref.finalize[[], Callable[[], None]] = weakref.finalize(arrive, self.fail)
        dropped.atexit = False
        return arrive

    def _task_ended(self) -> None:
        if _autograd._current_autograd_node() is not None:
            # A node of an outer call made this one. That call can be reached once the node returns.
            after_this_node(self._expect(self.watch))
        elif self._expected:
            self.fail()
            raise RuntimeError(
                "this backward pass overlaps another that has not ended. Threads that train at "
                "the same time each need a group of their own for their DistributedOptimizer"
            )
        else:
            self._over = True
            self._finish()


def after_this_node(callback: Callable[[], None]) -> None:
    """Call it once, after the running autograd node and all of its hooks."""

    def hook(*_: object) -> None:
        handle.remove()
        callback()

    handle = _autograd._current_autograd_node().register_hook(hook)


def in_backward() -> bool:
    return bool(_autograd._current_graph_task_id() != -1)
