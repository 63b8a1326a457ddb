import gc
import logging
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from aiocoll.testing import local_groups

# The two logs: in shared memory, and over ZeroMQ as between hosts.
BACKENDS = ["shm", "socket"]


@pytest.fixture(params=BACKENDS)
def backend(request, tmp_path_factory, monkeypatch):
    if request.param == "socket":
        monkeypatch.setenv("TEST_RANKS_APART", "1")
        site = tmp_path_factory.mktemp("site")
        (site / "socket_backend-1.dist-info").mkdir()
        (site / "socket_backend-1.dist-info/entry_points.txt").write_text(
            "[aiocoll.backends]\nsocket = socket_apart:SocketBackend\n"
        )
        for folder in (site, Path(__file__).parent, Path(__file__).parents[3] / "examples"):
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
