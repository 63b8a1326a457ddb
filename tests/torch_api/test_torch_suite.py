"""Every test of torch's own `DistributedTest` suite that passes over Gloo passes over aiocoll.

torch_suite.py runs it, and lists the one exception.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from components import require

require("gloo")


@pytest.mark.timeout(1200)  # Each of its tests has a timeout of its own.
def test_what_passes_over_gloo_passes_over_aiocoll():
    command = [sys.executable, Path(__file__).with_name("torch_suite.py")]
    job = subprocess.run(command, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    results = [json.loads(line) for line in job.stdout.splitlines()]
    others = [each for each in results if each["aiocoll"] != "passed"]
    failures = [f"{each['test']}: {each['aiocoll']}" for each in others if each["gloo"] == "passed"]
    assert not failures, "\n".join(failures)
    assert len(results) - len(others) >= 105, [each["test"] for each in others]
