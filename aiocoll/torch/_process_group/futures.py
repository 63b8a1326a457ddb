"""torch futures that follow aiocoll's."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import aiocoll
from aiocoll.lowlevel import interrupt_safe_lock, once
from aiocoll.torch._exit import after_exit_handlers

# Threads start only while all the others are busy.
_MOST_BLOCKED_CALLBACKS = 256

_TYPED = """
def after(gate: Future[Any], tensors: List[Tensor]):
    torch.wait(gate)
    return tensors

def start(gate: Future[Any], tensors: List[Tensor]):
    return torch.jit.fork(after, gate, tensors)
"""


def end_of(future: aiocoll.Future[Any]) -> Any:
    """A torch future that gives None when ``future`` is done, whatever its outcome."""
    ended: Any = torch.futures.Future()
    when_done(future, lambda: ended.set_result(None))
    return ended


def when_done(future: aiocoll.Future[Any], complete: Callable[[], None]) -> None:
    """Have ``complete`` end a torch future: now, or on a thread where its callbacks may block."""
    if future.done():
        complete()
    else:
        future.add_done_callback(lambda _: _complete_off_thread(complete))


def typed(gate: Any, tensors: list[torch.Tensor]) -> Any:
    """A torch future that ends as ``gate`` does, and holds what C++ takes for a list of tensors.

    One that Python completes holds a Python object, and only TorchScript can make another kind.
    """
    return _script().start(gate, tensors)


@once
def _script() -> Any:
    return torch._C.CompilationUnit(_TYPED)


def _complete_off_thread(complete: Callable[[], None]) -> None:
    """torch's callbacks may block, as PowerSGD's do, so they stay off aiocoll's threads."""
    try:
        _callback_threads(os.getpid()).submit(complete)
    except RuntimeError:  # The interpreter is exiting.
        _at_exit.complete(complete)


@once
def _callback_threads(pid: int) -> ThreadPoolExecutor:
    """A forked child needs its own."""
    return ThreadPoolExecutor(_MOST_BLOCKED_CALLBACKS, "aiocoll-torch")


class _AtExit:
    """Completes futures once the callback threads have gone, until Python starts to finalize.

    Python then ends daemon threads, and torch aborts the process if one is inside a callback.
    """

    def __init__(self) -> None:
        self._lock = interrupt_safe_lock(reentrant=True)
        self._changed = threading.Condition(self._lock)
        self._running = 0
        self._over = False

    def complete(self, complete: Callable[[], None]) -> None:
        with self._lock:
            if self._over:
                return
            self._running += 1
        try:
            complete()
        finally:
            with self._lock:
                self._running -= 1
                self._changed.notify_all()

    def close(self) -> None:
        with self._lock:
            self._over = True
            self._changed.wait_for(lambda: not self._running)


_at_exit = _AtExit()
after_exit_handlers(_at_exit.close)  # Any of those may wait for a future.
