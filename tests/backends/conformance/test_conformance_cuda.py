"""The whole suite with CUDA arrays, over the simulator."""

import subprocess
import sys

import numpy as np
import pytest
import simulator
from internals.reference import FLOATS, dtype_of, is_near_average

from aiocoll import BackendUnavailableError
from aiocoll.testing import Conformance

_MACHINES = {
    "nccl": {"devices": 3, "libraries": ["cupy"]},
    "shm": {"devices": 1, "libraries": ["torch"], "seed": 1},  # Staged, as the GPU is shared.
}


def _start_simulated(patch, **options):
    variables = simulator.environment(**options)
    for folder in variables.pop("PYTHONPATH").split(":"):
        patch.syspath_prepend(folder)  # The suite hands its own path on.
    for name, value in variables.items():
        patch.setenv(name, value)


@pytest.fixture(scope="module", params=_MACHINES)
def suite(request, tmp_path_factory):
    log = tmp_path_factory.mktemp("simulator") / "violations"
    log.touch()
    with pytest.MonkeyPatch.context() as patch:
        _start_simulated(patch, log=str(log), **_MACHINES[request.param])
        with Conformance(request.param, device="cuda") as suite:
            yield suite, log


@pytest.mark.parametrize("feature", Conformance.FEATURES)
@pytest.mark.usefixtures("forked_ranks")
def test_conformance_on_cuda(suite, feature):
    suite, log = suite
    log.write_text("")
    suite.check(feature)
    assert log.read_text() == ""


@pytest.mark.usefixtures("forked_programs")
def test_command_names_the_backend_that_cannot_share_a_gpu(monkeypatch):
    for name, value in simulator.environment(devices=2).items():
        monkeypatch.setenv(name, value)
    command = ["-m", "aiocoll", "check", "nccl", "--device", "cuda", "--only", "dtypes"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=100)
    assert done.returncode == 1
    assert "ranks 0 and 2 are on the same GPU" in done.stdout


@pytest.mark.usefixtures("forked_ranks")
def test_no_gpu_is_explained(monkeypatch):
    _start_simulated(monkeypatch, devices=0, libraries=["cupy", "torch"])
    with (
        Conformance("shm", device="cuda") as suite,
        pytest.raises(BackendUnavailableError, match="needs a GPU, and CuPy or a CUDA torch"),
    ):
        suite.check("dtypes")


def test_device_is_a_type():
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        Conformance("shm", device="cuda:1")


@pytest.mark.parametrize("name", [*FLOATS, "complex64"])
def test_an_average_may_be_rounded_but_not_wrong(name):
    def near(value):
        return is_near_average(*np.array([[value], [1]]).astype(dtype_of(name)), 3)

    assert near(1 + float(np.spacing(np.zeros(1, dtype_of(name)).real.dtype.type(1))))
    assert not near(1 + 0.5 / 3)  # The least by which one operand can differ.
    assert not near(np.nan)
