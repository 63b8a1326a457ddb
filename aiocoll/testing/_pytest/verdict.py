"""Why each rank did not pass, and the one outcome that pytest gets for them all."""

import time
import unittest
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import pytest

from aiocoll._launch.processes.outcome import RankOutcome, is_consequence
from aiocoll._launch.processes.pickling import pack, unpack
from aiocoll._launch.processes.start import describe_exit

_EVENT_LOOPS = {"anyio", "asyncio", "trio", "uvloop"}


class Ending(IntEnum):
    """The ways of not passing, in the order in which they explain one another."""

    CRASHED, FAILED, XFAILED, SKIPPED, HUNG, LOST_PEER, STOPPED = range(7)


@dataclass(eq=False)
class RankReport(Exception):
    """Why a rank did not pass. A rank that can say so itself raises this."""

    ending: Ending
    summary: str
    detail: str = ""
    when: float = 0.0
    exception: bytes | None = None

    @staticmethod
    def of_error(error: BaseException) -> "RankReport":
        when, causes = time.monotonic(), _leaves(error)
        if all(isinstance(cause, pytest.xfail.Exception) for cause in causes):
            return RankReport(Ending.XFAILED, str(causes[0]), "", when)
        if all(isinstance(cause, pytest.skip.Exception | unittest.SkipTest) for cause in causes):
            return RankReport(Ending.SKIPPED, str(causes[0]), "", when)
        lost, pickled = is_consequence(error), None
        info = pytest.ExceptionInfo.from_exception(error)
        theirs = info.traceback.filter(info).filter(lambda at: not _is_machinery(Path(at.path)))
        summary = "failed: " + info.exconly(tryshort=True).partition("\n")[0]
        info.traceback = theirs or info.traceback[-1:]
        detail = info.getrepr(style="short" if lost else "long", tbfilter=False, funcargs=not lost)
        with suppress(TypeError):
            pickled = pack(error, "The exception")
        ending = Ending.LOST_PEER if lost else Ending.FAILED
        return RankReport(ending, summary, str(detail), when, pickled)

    @staticmethod
    def of_outcome(outcome: RankOutcome, timeout: float) -> "RankReport":
        if isinstance(outcome.value, RankReport):
            return outcome.value
        if outcome.kind == "died":
            return RankReport(Ending.CRASHED, describe_exit(outcome.exit_code), outcome.where)
        if outcome.timed_out:
            return RankReport(Ending.HUNG, f"timed out after {timeout:.3g} s", outcome.where)
        if outcome.kind == "stopped":
            return RankReport(Ending.STOPPED, "was stopped after another rank ended", outcome.where)
        return RankReport(Ending.FAILED, "could not run", outcome.where)


def judge(item: pytest.Item, outcomes: Sequence[RankOutcome], timeout: float) -> None:
    """Return only if every rank passed."""
    __tracebackhide__ = True
    reports = [
        (it.rank, RankReport.of_outcome(it, timeout)) for it in outcomes if it.kind != "returned"
    ]
    if not reports:
        return
    reports.sort(key=lambda each: (each[1].ending, each[1].when))
    first, cause = reports[0]
    if cause.ending is Ending.SKIPPED:
        raise pytest.skip.Exception(cause.summary, _use_item_location=True)
    if cause.ending is Ending.XFAILED:
        pytest.xfail(cause.summary)
    lines = [f"rank {first} of {len(outcomes)} {cause.summary}"]
    for rank, report in reports:
        lines += ["", f"---- rank {rank} {report.summary}", report.detail.strip("\n")]
    if passed := [str(each.rank) for each in outcomes if each.kind == "returned"]:
        lines += ["", f"Ranks that passed: {', '.join(passed)}"]
    error = None
    # xfail(raises=...) goes by the type of the rank's own exception.
    if cause.exception and any("raises" in mark.kwargs for mark in item.iter_markers("xfail")):
        with suppress(TypeError):
            error = unpack(cause.exception, "The exception")
    if isinstance(error, Exception):
        error.add_note("\n".join(lines))
        raise error
    pytest.fail("\n".join(lines), pytrace=False)


def _is_machinery(file: Path) -> bool:
    return file.parent == Path(__file__).parent or not _EVENT_LOOPS.isdisjoint(file.parts[-3:-1])


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in _leaves(each)]
    return [error]
