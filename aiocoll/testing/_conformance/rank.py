"""What each of the suite's processes does, and keeps from one feature to the next."""

import asyncio
import inspect
import os
import signal
from collections.abc import Callable
from functools import cache

from aiocoll._backends import discovery, selection
from aiocoll.testing._conformance.arrays import Arrays
from aiocoll.testing._conformance.gpu_arrays import find_gpu_arrays
from aiocoll.testing._conformance.suite_rank import SuiteRank

_rank_among: Callable[[tuple[int, ...]], SuiteRank]


def prepare(backend: str, device: str, place: str, token: str, process: int) -> bool:
    """Return whether the backend survives a killed rank."""
    global _rank_among
    # With the bypass, small calls would never reach the backend.
    os.environ.update(AIOCOLL_BYPASS="0", AIOCOLL_TOKEN=token)
    # A rank that the suite froze must not outlive it: the system hangs up on such a process.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    # Asked here, since the answer may depend on the launcher.
    backend = discovery.installed_name(backend)
    selection.make_offer(backend, True, None if device == "cuda" else discovery.AUTO)
    arrays = find_gpu_arrays(process) if device == "cuda" else Arrays()
    _rank_among = cache(lambda pids: SuiteRank(backend, arrays, place, pids))
    return discovery.load(backend).survives_killed_ranks


def run(
    feature: Callable[[SuiteRank], object] | None, pids: tuple[int, ...], _process: int
) -> None:
    """Open the group of the processes ``pids`` unless it is open, and check the feature on it."""
    me = _rank_among(pids)
    me.expecting("the feature starts")
    if feature and inspect.iscoroutine(steps := feature(me)):
        asyncio.run(steps)
