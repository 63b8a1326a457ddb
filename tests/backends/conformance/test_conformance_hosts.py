"""The conformance suite on 2 hosts of 2 ranks, with a cut between them as one more fault.

zmq gets every feature. Gloo and UCC have had them all on one host, and get those that depend most
on the hosts, or with ``AIOCOLL_TEST_ALL=1`` every one.
"""

import itertools
import os
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar
from unittest import SkipTest

import pytest
from components import require
from forking import forked_for_conformance
from hosts import Hosts

from aiocoll import PeerLostError
from aiocoll._launch.processes.pool import Pool
from aiocoll.testing import Conformance
from aiocoll.testing._conformance.features import FEATURES, Feature
from aiocoll.testing._conformance.reference import expect
from aiocoll.testing._conformance.timing import LARGE

PLACEMENT = (0, 0, 1, 1)
ORDER = ["two-hosts", *(name for name in FEATURES if name not in ("killed-peer", "exit"))]
ORDER += ["cut", "killed-peer", "exit"]
SHORT = {"two-hosts", "operations", "messages", "cut"}
CASES = [
    (backend, feature)
    for backend in ("zmq", "gloo", "ucc")
    for feature in ORDER
    if backend == "zmq" or feature in SHORT or os.environ.get("AIOCOLL_TEST_ALL") == "1"
]


def two_hosts(me):
    expect("the ranks on this host", me.group.local_world_size, 2)


def cut(me):
    me.expecting("a group joins")
    me.meet()
    group = me.join(heartbeat_timeout=3).wait()
    me.usable(group)
    me.meet()
    me.expecting("sums are right until one raises PeerLostError, which names the other host")
    try:
        for count in itertools.count():
            future = group.allreduce(me.full(1, LARGE))
            if count == me.rank == 0:
                (me._folder / "cut").touch()
            me.holds(future.wait(), me.n, LARGE)
    except PeerLostError as error:
        lost = error.ranks
    side = [rank for rank in range(me.n) if PLACEMENT[rank] == PLACEMENT[me.rank]]
    assert lost and set(lost).isdisjoint(side), f"ranks {lost} are named"
    me.expecting("each host shrinks to its own ranks")
    with group.shrink(min_size=2) as survivors:
        expect("parent_ranks", survivors.parent_ranks, side)
        me.usable(survivors)
        me.meet()
    group.close().wait()


class PoolOnHosts(Pool):
    def __init__(self, hosts, log):
        super().__init__(log=log)
        self._hosts = hosts

    def _start_process(self, rank, launcher=()):
        return super()._start_process(rank, self._hosts.command(PLACEMENT[rank]))


class ConformanceOnHosts(Conformance):
    _SCHEME = "file"
    _FEATURES: ClassVar = {
        name: replace(plan, sizes=(len(PLACEMENT),))
        for name, plan in {**FEATURES, "two-hosts": Feature(two_hosts), "cut": Feature(cut)}.items()
    }

    def __init__(self, backend, hosts):
        super().__init__(backend, timeout=60)
        self._hosts = hosts

    def _make_pool(self):
        return PoolOnHosts(self._hosts, self._log)

    def _check(self, plan):
        if plan.run is not cut:
            return super()._check(plan)
        over = threading.Event()
        cutter = threading.Thread(target=self._cut_on_request, args=[over])
        cutter.start()
        try:
            super()._check(plan)
        finally:
            over.set()
            cutter.join()
            self._hosts.heal()

    def _cut_on_request(self, over):
        request = os.path.join(self._pool.folder, "cut")
        while not over.wait(0.01):
            if os.path.exists(request):
                self._hosts.cut(1)
                os.unlink(request)


@pytest.fixture(scope="module")
def suite_of():
    """Keeps one backend's hosts and processes at a time."""
    with ExitStack() as held:

        @lru_cache(maxsize=1)
        def suite_of(backend):
            held.close()
            return held.enter_context(ConformanceOnHosts(backend, held.enter_context(Hosts(2))))

        yield suite_of


@pytest.mark.parametrize(("backend", "feature"), CASES)
def test_conformance(suite_of, backend, feature):
    require(backend)
    try:
        with forked_for_conformance(backend):
            suite_of(backend).check(feature)
    except SkipTest as skip:
        pytest.fail(f"{feature} was skipped: {skip}")
