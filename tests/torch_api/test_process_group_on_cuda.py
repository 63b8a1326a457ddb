"""The torch backend with CUDA tensors: the real torch, on the simulator's GPUs and NCCL."""

import ast
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import simulated_cuda

HERE = Path(__file__).parent
# Read, since importing it would change this process's torch.
SCENARIOS = [
    node.name
    for node in ast.parse((HERE / "cuda_job.py").read_text()).body
    if "scenario" in map(ast.unparse, getattr(node, "decorator_list", ()))
]

pytestmark = pytest.mark.timeout(500)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its exit status and output, and each rank's outcomes."""
    if pytest.importorskip("torch").backends.cuda.is_built():
        pytest.skip("this torch has a CUDA device of its own")
    folder = tmp_path_factory.mktemp("cuda")
    command = [sys.executable, HERE / "cuda_ranks.py", simulated_cuda.build(folder), folder]
    paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    options = {"env": {**os.environ, "PYTHONPATH": paths}, "start_new_session": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            output = process.communicate(timeout=300)[1]
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    outcomes = [json.loads(path.read_text()) for path in sorted(folder.glob("?.json"))]
    return process.returncode, output, outcomes


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(job, name):
    _, output, outcomes = job
    assert [each.get(name, "not reached") for each in outcomes] == ["", ""], output


def test_the_ranks_end_cleanly(job):
    status, output, _ = job
    assert status == 0, output
    assert "simulator:" not in output
