"""Blocking work on a thread of its own, as a future."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from aiocoll import WithdrawnError
from aiocoll.lowlevel import Promise

T = TypeVar("T")


class Background(Promise[T]):
    """The future of ``work()``, which runs under the caller's grad mode and CUDA stream."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()
        # torch keeps these for each thread, and the work must follow the caller's.
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
        grad_enabled = torch.is_grad_enabled()

        def run() -> None:
            try:
                torch.set_grad_enabled(grad_enabled)
                if stream is not None:
                    torch.cuda.set_stream(stream)
                value = work()
                if stream is not None:
                    stream.synchronize()
            except BaseException as error:
                self.set_exception(error, expected=isinstance(error, WithdrawnError))
            else:
                self.set_result(value)

        # Not a pool's: ranks in one process could fill it with threads that wait for one another.
        self._thread = threading.Thread(target=run, name="aiocoll.torch", daemon=True)
        self._thread.start()

    def runs_elsewhere(self) -> bool:
        return not self.done() and threading.current_thread() is not self._thread
