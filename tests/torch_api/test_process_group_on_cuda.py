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
def library(tmp_path_factory):
    if pytest.importorskip("torch").backends.cuda.is_built():
        pytest.skip("this torch has a CUDA device of its own")
    return simulated_cuda.build(tmp_path_factory.mktemp("device"))


@pytest.fixture(scope="module")
def job(library, tmp_path_factory):
    """Its exit status and output, and each rank's outcomes."""
    folder = tmp_path_factory.mktemp("cuda")
    status, output = run("cuda_ranks.py", library, folder)
    return status, output, [json.loads(path.read_text()) for path in sorted(folder.glob("?.json"))]


def run(script, library, folder):
    command = [sys.executable, HERE / script, library, folder]
    paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    options = {"env": {**os.environ, "PYTHONPATH": paths}, "start_new_session": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            output = process.communicate(timeout=300)[1]
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return process.returncode, output


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(job, name):
    _, output, outcomes = job
    assert [each.get(name, "not reached") for each in outcomes] == ["", ""], output


def test_the_ranks_end_cleanly(job):
    status, output, _ = job
    assert status == 0, output
    assert "simulator:" not in output


def test_fsdp2_with_tensor_parallelism_trains_as_one_process_does(library, tmp_path):
    status, output = run("cuda_mesh_ranks.py", library, tmp_path)
    assert status == 0, output
