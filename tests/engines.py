"""Fixtures for the tests of an engine, which must not be answered by the core instead."""

import threading
from contextlib import contextmanager
from unittest import mock

import pytest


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
