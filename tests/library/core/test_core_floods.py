"""Warnings that would come for each call are summed up."""

import gc
import logging
import re

import numpy as np
from internals.limits import set_limits
from waiting import eventually, results

from aiocoll.lowlevel import Promise
from aiocoll.testing import local_groups


def counted(messages):
    sums = (re.match(r"(\d+) more like this", each) for each in messages)
    return sum(int(found[1]) if found else 1 for found in sums)


def test_unread_failures_are_summed_up_by_the_close(log):
    with local_groups(2) as groups:
        for _ in range(500):
            groups[0].allreduce(np.ones(1)), groups[1].allreduce(np.ones(2))
        results(group.barrier() for group in groups)
        assert eventually(lambda: not any(group.stats().pending for group in groups))
        gc.collect()
        Promise().set_exception(KeyError("another kind"))
        assert len(log.messages) == 11 and "another kind" in log.messages[-1]
    assert len(log.messages) == 12 and counted(log.messages) == 1001
    assert "MismatchError" in log.messages[-1] and log.records[-1].levelno == logging.ERROR


def test_a_sum_comes_by_itself_and_single_lines_return_after_a_flood(log, monkeypatch):
    set_limits(monkeypatch, flood_period_seconds=0.2)

    def fail():
        Promise().set_exception(ValueError("%s unread"))

    for _ in range(200):
        fail()
    assert eventually(lambda: counted(log.messages) == 200)
    assert log.messages[-1].endswith("ValueError: %s unread") and len(log.messages) < 100
    set_limits(monkeypatch, flood_period_seconds=0)
    fail()
    assert log.messages[-1].startswith("nobody read")


def test_operations_that_stall_on_the_same_ranks_share_a_warning(monkeypatch, log):
    def stalled():
        more = [re.search(r"for rank 1(?:, and so have (\d+) more)?", m) for m in log.messages]
        return sum(1 + int(found[1] or 0) for found in more)

    monkeypatch.setenv("AIOCOLL_STALL_SECONDS", "0.2")
    with local_groups(2) as groups:
        futures = [groups[0].barrier(key=key) for key in range(100)]
        assert eventually(lambda: stalled() == 100) and len(log.messages) < 10
        results(futures + [groups[1].barrier(key=key) for key in range(100)])
