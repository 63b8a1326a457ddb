"""Batches: messages of CUDA arrays that are to be launched together."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


class Batch:
    """Counts its messages, and those among them that have matched, and been given a place."""

    def __init__(self) -> None:
        self.open = True
        self.size = self.matched = self.placed = 0


@contextmanager
def batch() -> Iterator[None]:
    """Have the messages of CUDA arrays that this thread starts wait briefly for each other.

    Those that match within that time are one launch, in which sends and receives overlap.
    """
    outer, _thread.batch = current_batch(), Batch()
    try:
        yield
    finally:
        _thread.batch.open, _thread.batch = False, outer


def current_batch() -> Batch | None:
    return getattr(_thread, "batch", None)
