import textwrap
from contextlib import ExitStack

import pytest
from third_party import SOCKET, install

from aiocoll.testing import Ranks, local_groups

pytest.register_assert_rewrite("operations_helpers")


@pytest.fixture
def socket_plugin(tmp_path_factory, monkeypatch):
    """Installs the example backend, which has only messages, as "socket"."""
    install(monkeypatch, tmp_path_factory.mktemp("site"), socket=SOCKET)


@pytest.fixture
def backend(request, monkeypatch):
    """shm, but for a test that is marked `on_an_engine_too`."""
    name = getattr(request, "param", "shm")
    if name == "socket":
        request.getfixturevalue("socket_plugin")
        monkeypatch.setenv("AIOCOLL_BYPASS", "0")
    return name


@pytest.fixture
def ranks(backend):
    """``ranks(n)`` gives the groups of n ranks in this process."""
    with ExitStack() as stack:
        yield lambda n, **options: stack.enter_context(local_groups(n, backend=backend, **options))


@pytest.fixture
def job(backend):
    """``job(n, source)`` runs n fresh processes, each with a ``group``, and gives their output."""

    def run(n, source, *, env=None):
        script = (
            "import sys, aiocoll, numpy as np\n"
            f"group = aiocoll.join(backend={backend!r}).wait()\n"
            f"{textwrap.dedent(source)}\n"
            "group.close().wait()\n"
            "print('rank finished')\n"
        )
        output = "".join(Ranks.run(script, n, env=env, timeout=100))
        assert output.count("rank finished") == n
        return output

    return run
