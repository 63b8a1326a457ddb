"""Starts the messages of one of torch's batches together, so that they are one NCCL group."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import torch.distributed as dist

from aiocoll.lowlevel import batch

_BATCH_ISEND_IRECV = inspect.unwrap(dist.batch_isend_irecv).__code__


class _OpenBatch(threading.local):
    def __init__(self) -> None:
        self._stack = ExitStack()

    def start(self) -> None:
        self.end()  # torch does not end one in which an exception was raised.
        self._stack.enter_context(batch())

    def end(self) -> None:
        self._stack.close()


open_batch = _OpenBatch()


@contextmanager
def in_callers_batch() -> Iterator[bool]:
    """Around the start of a message. Gives whether that is part of a ``batch_isend_irecv``.

    Before 2.14, torch tells no backend in Python of such a batch, so this looks at the caller.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _BATCH_ISEND_IRECV:
        frame = frame.f_back
    if frame is None:
        yield False
        return
    started, count = len(frame.f_locals["reqs"]), len(frame.f_locals["p2p_op_list"])
    if not started:
        open_batch.start()
    try:
        yield True
    except BaseException:
        open_batch.end()
        raise
    if started + 1 == count:
        open_batch.end()
