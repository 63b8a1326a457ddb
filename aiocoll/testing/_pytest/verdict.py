"""Turns the ranks' outcomes into one outcome for pytest."""

import sys
from collections.abc import Sequence
from contextlib import suppress

import pytest

from aiocoll._launch.processes.outcome import Outcome
from aiocoll._launch.processes.pickling import unpack
from aiocoll._launch.processes.start import describe_exit
from aiocoll.testing._pytest.messages import Ending, RankEnded, Report


def judge(item: pytest.Item, outcomes: Sequence[Outcome], timeout: float) -> None:
    """Return only if every rank passed."""
    __tracebackhide__ = True
    for each in outcomes:
        for text, stream in ((each.stdout, sys.stdout), (each.stderr, sys.stderr)):
            stream.writelines(f"[{each.rank}] {line}\n" for line in text.splitlines())
    reports = {each.rank: _report(each, timeout) for each in outcomes if each.kind != "returned"}
    if not reports:
        return
    ranks = sorted(reports, key=lambda rank: (reports[rank].ending.value, reports[rank].when))
    cause = reports[ranks[0]]
    if cause.ending is Ending.SKIPPED:
        raise pytest.skip.Exception(cause.summary, _use_item_location=True)
    if cause.ending is Ending.XFAILED:
        pytest.xfail(cause.summary)
    lines = [f"rank {ranks[0]} of {len(outcomes)} {cause.summary}"]
    for rank in ranks:
        report = reports[rank]
        lines += ["", f"---- rank {rank} {report.summary}", report.detail.strip("\n")]
    if passed := [str(each.rank) for each in outcomes if each.rank not in reports]:
        lines += ["", f"Ranks that passed: {', '.join(passed)}"]
    message = "\n".join(lines)
    if (error := _for_xfail(item, cause)) is not None:
        error.add_note(message)
        raise error
    pytest.fail(message, pytrace=False)


def _for_xfail(item: pytest.Item, cause: Report) -> BaseException | None:
    """``xfail(raises=...)`` goes by the type of the rank's own exception."""
    if cause.exception and any("raises" in mark.kwargs for mark in item.iter_markers("xfail")):
        with suppress(TypeError):
            if isinstance(error := unpack(cause.exception, "The exception"), Exception):
                return error
    return None


def _report(outcome: Outcome, timeout: float) -> Report:
    if isinstance(outcome.exception, RankEnded):
        return outcome.exception.report
    if outcome.kind == "died":
        assert outcome.exit_code is not None
        how = describe_exit(outcome.exit_code)
        return Report(Ending.CRASHED, how, outcome.stacks, when=outcome.order)
    if outcome.timed_out:
        return Report(Ending.HUNG, f"timed out after {timeout:.3g} s", outcome.stacks)
    if outcome.kind == "stopped":
        return Report(Ending.STOPPED, "was stopped after another rank ended", outcome.stacks)
    return Report(Ending.FAILED, "could not run", outcome.traceback)
