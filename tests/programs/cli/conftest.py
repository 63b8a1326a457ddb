import os
import subprocess
import sys
import textwrap

import pytest
from forking import restore_signals

_JOB_VARIABLES = ("AIOCOLL_", "OMP_NUM_THREADS", "PYTHONUNBUFFERED")


class Cli:
    """Runs ``aiocoll`` in a test's own folder."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def script(self, source):
        header = "import os, signal, subprocess, sys, time\nrank = int(os.environ['RANK'])\n"
        (self.folder / "job.py").write_text(header + textwrap.dedent(source))
        return "job.py"

    def start(self, *args, env=None, **options):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_JOB_VARIABLES)}
        defaults = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "preexec_fn": restore_signals,
        }
        process = subprocess.Popen(
            [sys.executable, "-m", "aiocoll", *map(str, args)],
            cwd=self.folder,
            env=inherited | (env or {}),
            **defaults | options,
        )
        self.started.append(process)
        return process

    def run(self, *args, **options):
        process = self.start(*args, **options)
        stdout, stderr = process.communicate(timeout=60)
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)


@pytest.fixture
def cli(tmp_path):
    runner = Cli(tmp_path)
    yield runner
    for process in runner.started:
        with process:
            process.kill()
