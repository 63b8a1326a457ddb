"""Sums up a warning or an error that repeats, so that a log does not get a line for each call."""

import atexit
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from aiocoll._core import reactor
from aiocoll._core.locks import new_lock

_log = logging.getLogger("aiocoll")

_LINES = 10
_PERIOD_SECONDS = 30.0


@dataclass
class _Period:
    """The lines of one kind, from the first of a period on."""

    began: float
    lines_left: int
    held: int = 0
    level: int = 0
    last: str = ""


# A failure that nobody read is logged by the garbage collector, maybe in the middle of this.
_lock = new_lock()
_periods: dict[object, _Period] = {}


def _admit(record: logging.LogRecord) -> bool:
    if record.levelno < logging.WARNING or record.pathname == __file__:
        return True
    arguments = [*(record.args or ()), record.exc_info and record.exc_info[1]]
    # A new type of error is news, even in a flood of another.
    errors = tuple(type(each) for each in arguments if isinstance(each, BaseException))
    kind, now = (record.pathname, record.lineno, errors), monotonic()
    with _lock:
        period = _periods.get(kind)
        if period is None or (not period.held and now > period.began + _PERIOD_SECONDS):
            period = _periods[kind] = _Period(now, _LINES)
        if period.lines_left:
            period.lines_left -= 1
            return True
        period.held += 1
        period.level = record.levelno
        with suppress(Exception):  # A user's repr may fail, and logging never raises.
            period.last = record.getMessage()
        if period.held == 1:
            loop, left = reactor.loop(), period.began + _PERIOD_SECONDS - now
            loop.call_soon_threadsafe(loop.call_later, left, _end, kind, period)
    return False


def _end(kind: object, period: _Period) -> None:
    with _lock:
        if _periods.get(kind) is not period:
            return
        _periods[kind] = _Period(monotonic(), 0)  # While the flood lasts, only sums are logged.
    _report(period)


def _report(period: _Period) -> None:
    if period.held:
        seconds = monotonic() - period.began
        text = "%d more like this in %.0f s, of which the last: %s"
        _log.log(period.level, text, period.held, seconds, period.last)


def report_floods() -> None:
    """Log every sum now, and start afresh."""
    global _periods
    with _lock:
        periods, _periods = _periods, {}
    for period in periods.values():
        _report(period)


def _forget() -> None:
    global _lock, _periods
    _lock, _periods = new_lock(), {}


_log.addFilter(_admit)
atexit.register(report_floods)
os.register_at_fork(after_in_child=_forget)
