"""Collects the errors that UCC logs, which is the only place where it reports all of them.

When an endpoint cannot be made, or a send or a receive fails, UCC logs that and marks the task as
failed. Its algorithms then end by marking the task as done, so the request reports success.
"""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from . import _abi
from ._abi import ffi, libc

_LEVEL = "UCC_TL_UCP_LOG_LEVEL"
_LINE_BYTES = 300

_thread = threading.local()
# The libraries' destructors log too, when Python can no longer be called.
_at_exit = ExitStack()
atexit.register(_at_exit.close)


def settings() -> dict[str, str]:
    """What UCC must be loaded with, for its errors to reach the handler."""
    return {} if _is_wanted() else {_LEVEL: "error"}


def install(ucc: Any, ucx: Any) -> None:
    """Add the handlers to a libucc that has started."""
    # Before 1.7, UCC logs through UCX.
    prefix = "ucc" if hasattr(ucc, "ucc_log_push_handler") else "ucs"
    for library, name, handler in (ucc, prefix, _handle), (ucx, "ucs", _filter):
        getattr(library, f"{name}_log_push_handler")(handler)
        _at_exit.callback(getattr(library, f"{name}_log_pop_handler"))


@contextmanager
def expecting(*texts: bytes) -> Iterator[None]:
    """Keep UCX from printing this thread's warnings that have one of the texts."""
    _thread.expected = texts
    try:
        yield
    finally:
        _thread.expected = ()


def take_errors() -> list[str]:
    """The errors that this thread's calls to UCC have logged since it last asked."""
    errors: list[str] = getattr(_thread, "errors", [])
    _thread.errors = []
    return errors


def _is_wanted() -> bool:
    """Whether the user has asked to see errors."""
    return os.environ.get(_LEVEL, os.environ.get("UCC_LOG_LEVEL", "fatal")).lower() != "fatal"


def _record(
    file: Any, line: int, function: Any, level: int, component: Any, form: Any, arguments: Any
) -> int:
    # A thread that has never asked belongs to another user of the library.
    if level != _abi.LOG_LEVEL_ERROR or not hasattr(_thread, "errors"):
        return _abi.LOG_FUNC_RC_CONTINUE
    text = ffi.new("char[]", _LINE_BYTES)
    libc.vsnprintf(text, _LINE_BYTES, form, arguments)
    _thread.errors.append(ffi.string(text).decode(errors="replace"))
    # UCC would print one, on standard output, for each peer that has closed first.
    return _abi.LOG_FUNC_RC_CONTINUE if _is_wanted() else _abi.LOG_FUNC_RC_STOP


def _drop_expected(
    file: Any, line: int, function: Any, level: int, component: Any, form: Any, arguments: Any
) -> int:
    expected = getattr(_thread, "expected", ())
    if level == _abi.LOG_LEVEL_WARN and any(text in ffi.string(form) for text in expected):
        return _abi.LOG_FUNC_RC_STOP
    return _abi.LOG_FUNC_RC_CONTINUE


_HANDLER = "int(char *, unsigned, char *, int, void *, char *, void *)"
_handle, _filter = ffi.callback(_HANDLER, _record), ffi.callback(_HANDLER, _drop_expected)
