"""Saves traces when SIGTERM comes. native/python/termination.hpp holds the signal meanwhile."""

import atexit
import os
import signal
import threading

from aiocoll import _native
from aiocoll._diagnostics.trace import Trace

_traces: dict[Trace, None] = {}
_watcher: threading.Thread | None = None
_handler: object = ()  # Python's, when the native one was last put in front of it.


def save_on_sigterm(trace: Trace) -> None:
    """On the reactor. The trace must have a folder."""
    global _watcher
    _traces[trace] = None
    _hold()
    if _watcher is None:
        _watcher = threading.Thread(target=_watch, name="aiocoll-sigterm", daemon=True)
        _watcher.start()


def forget(trace: Trace) -> None:
    _traces.pop(trace, None)


def _hold() -> None:
    global _handler
    handler = signal.getsignal(signal.SIGTERM)
    _native.hold_sigterm(handler is not _handler)
    _handler = handler


def _watch() -> None:
    while True:
        if _native.await_sigterm():
            try:
                for trace in list(_traces):
                    trace.save(hurry=True)
            finally:
                _native.release_sigterm()
        elif _traces:
            _hold()  # The program may have set a handler of its own, in place of the native one.


def _forget_all() -> None:
    global _watcher
    _traces.clear()
    _watcher = None


atexit.register(_native.stop_holding_sigterm)
os.register_at_fork(after_in_child=_forget_all)
