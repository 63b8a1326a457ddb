"""Helpers for the tests of an engine, which must not be answered by the core instead."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest

from aiocoll.backend import Context


@pytest.fixture(scope="module", autouse=True)
def no_bypass():
    """Where this is imported, small calls reach the engine too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIOCOLL_BYPASS", "0")
        yield


@contextmanager
def held_back(plugin, rank):
    """Within the block, a rank of this process starts nothing, so its peers wait in the engine."""
    released, start = threading.Event(), plugin.start

    def late_start(engine, call):
        if engine.context.rank == rank:
            released.wait(60)
        start(engine, call)

    with mock.patch.object(plugin, "start", late_start):
        try:
            yield
        finally:
            released.set()


def opening(plugin, size, on_round=lambda rounds: None, address="127.0.0.1", gpu=None):
    """Open a backend on threads, without the core. Gives the ranks' futures, and the rounds.

    All ranks wait for ``on_round`` at the end of each exchange.
    """
    parts, rounds = [b""] * size, []

    def end_round():
        rounds.append(parts.copy())
        on_round(rounds)

    barrier = threading.Barrier(size, end_round, timeout=100)

    def open_rank(rank):
        def exchange(data):
            parts[rank] = data
            barrier.wait()
            return rounds[-1]

        place = {"hosts": [b"h"] * size, "address": address, "gpu": gpu}
        return plugin(Context(rank=rank, world_size=size, exchange=exchange, **place))

    with ThreadPoolExecutor(size) as threads:
        return [threads.submit(open_rank, rank) for rank in range(size)], rounds
