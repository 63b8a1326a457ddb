"""Keeps an exit from overtaking a thread that is inside Gloo.

A thread that comes back from torch's C++ while Python shuts down aborts the process.
"""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_PATIENCE_SECONDS = 10

open_engines: set[Any] = set()
"""Closed at exit, when nothing is opening any more."""

_changed = threading.Condition()
_inside: set[int] = set()
_exiting = False


def _hold(held: bool) -> None:
    with _changed:
        if held:
            _changed.wait_for(lambda: not _exiting)  # Once Python is exiting, that is for ever.
            _inside.add(threading.get_ident())
        else:
            _inside.discard(threading.get_ident())
            _changed.notify_all()


@contextmanager
def exit_held(held: bool) -> Iterator[None]:
    """False is for a wait in Python, inside a block that holds it."""
    _hold(held)
    try:
        yield
    finally:
        _hold(not held)


@atexit.register
def _exit() -> None:
    global _exiting
    with _changed:
        # Others may still enter meanwhile: a rank inside may be waiting for one in this process.
        _changed.wait_for(lambda: not _inside, _PATIENCE_SECONDS)
        _exiting = True
    for engine in list(open_engines):
        engine.close()


def _forget() -> None:
    global _changed
    _changed = threading.Condition()
    _inside.clear()


os.register_at_fork(after_in_child=_forget)
