"""The suite's own forking, which would only get slow if it stopped knowing a command line."""

import subprocess
import sys
from pathlib import Path

import pytest

import aiocoll
from aiocoll.testing import Ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks only on Linux")


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """As the servers have. Otherwise it would depend on the cores."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def is_forked():
    return "fork_server.py" in Path("/proc/self/cmdline").read_text()


def test_ranks(forked_ranks):
    assert Ranks.run(is_forked, 1) == [True]
    assert aiocoll.spawn(is_forked, 1, join=False, timeout=60).wait() == [True]
    assert "fork_server.py" not in Ranks.run("print(open('/proc/self/cmdline').read())", 1)[0]


def test_a_command_and_its_ranks(forked_programs, tmp_path):
    (tmp_path / "job.py").write_text("print(open('/proc/self/cmdline').read())")
    command = [sys.executable, "-m", "aiocoll", "run", "-n", "2", "job.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60)
    assert printed.count("fork_server.py") == 2
