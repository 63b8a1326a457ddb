"""Keeps a library from being unloaded, at exit, under a thread that is still inside it."""

import ctypes
import logging
import os
import threading
import time
import weakref

_log = logging.getLogger("aiocoll")

PATIENCE_SECONDS = 5.0
_holds: set["weakref.ref[ExitHold]"] = set()


class ExitHold:
    """Says that a C library is at work in the background, until it is released or dropped.

    An exiting process aborts its groups and then waits a few seconds for its holds. If one is left,
    Python ends as usual, but the exit handlers of C libraries do not run.

    Args:
        library: Its name, for the warning in that case.
    """

    def __init__(self, library: str) -> None:
        self._library = library
        self._released = threading.Event()
        _holds.add(weakref.ref(self, _holds.discard))

    def release(self) -> None:
        """Say that the library's work has ended. Any thread may, any number of times."""
        _holds.discard(weakref.ref(self))
        self._released.set()


def wait_for_holds() -> None:
    end = time.monotonic() + PATIENCE_SECONDS
    while holds := _holds.copy():
        hold = holds.pop()()
        if hold and not hold._released.wait(max(end - time.monotonic(), 0)):
            _log.warning(
                "%s is still at work, so the process exits without unloading it", hold._library
            )
            return _skip_exit_handlers()


def _skip_exit_handlers() -> None:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        # They run last to first. Unlike atexit, on_exit passes the status on.
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


os.register_at_fork(after_in_child=_holds.clear)
