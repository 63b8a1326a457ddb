import gc
import logging
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from third_party import declare
from waiting import results

from aiocoll.testing import local_groups

# The two logs: in shared memory, and over ZeroMQ as between hosts.
BACKENDS = ["shm", "socket"]


@pytest.fixture(params=BACKENDS)
def backend(request, tmp_path_factory, monkeypatch):
    if request.param == "socket":
        monkeypatch.setenv("TEST_RANKS_APART", "1")
        path = declare(tmp_path_factory.mktemp("site"), socket="socket_apart:SocketBackend")
        for folder in *path, Path(__file__).parent:
            monkeypatch.syspath_prepend(folder)
            monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return request.param


@pytest.fixture
def make_groups(backend):
    """``make_groups(n, **options)`` gives every rank of a group, closed after the test."""
    with ExitStack() as stack:

        def make(n, **options):
            groups = stack.enter_context(local_groups(n, backend=backend, **options))
            stack.callback(groups.abort)
            return groups

        yield make


@pytest.fixture
def pair(make_groups):
    return make_groups(2)


@pytest.fixture
def triple(make_groups):
    return make_groups(3)


@pytest.fixture
def log(caplog):
    """What is logged during the test, without the unread failures of earlier ones."""
    gc.collect()
    caplog.clear()
    caplog.set_level(logging.WARNING)
    return caplog


@pytest.fixture
def formed():
    """``formed(joins)`` gives their groups, closed after the test."""
    with ExitStack() as stack:

        def formed(joins):
            groups = results(joins)
            stack.callback(lambda: results(group.close(0) for group in groups))
            return groups

        yield formed
