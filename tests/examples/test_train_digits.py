import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from forking import forked_programs

from aiocoll.testing import Ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """What the example printed and the weights it reached, by world size."""
    results = {}
    for ranks in 1, 2, 3:
        weights = tmp_path_factory.mktemp("digits") / "weights.npz"
        # One rank needs no launcher.
        launcher = ["-m", "aiocoll", "run", "-n", str(ranks)] if ranks > 1 else []
        # Two ranks start just as those of `make demo` do.
        with nullcontext() if ranks == 2 else forked_programs("sklearn.datasets", children=True):
            done = subprocess.run(
                [sys.executable, *launcher, EXAMPLE, "--save", weights],
                capture_output=True,
                text=True,
                timeout=100,
            )
        assert done.returncode == 0, done.stderr
        with np.load(weights) as saved:
            results[ranks] = done.stdout, np.concatenate([a.ravel() for a in saved.values()])
    return results


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_it_learns_the_digits(trained, ranks):
    output, _ = trained[ranks]
    assert f"world_size={ranks} " in output
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) >= 95


@pytest.mark.parametrize("ranks", [2, 3])
def test_any_number_of_ranks_reaches_the_same_weights(trained, ranks):
    np.testing.assert_allclose(trained[ranks][1], trained[1][1], rtol=0, atol=1e-9)


def test_it_needs_neither_linux_nor_another_engine():
    script = f"""
        import asyncio, ctypes, runpy, sys, sklearn.datasets, zmq
        assert "aiocoll" not in sys.modules
        sys.platform = "darwin"
        sys.modules.update(torch=None, cffi=None, mpi4py=None)
        sys.argv[1:] = ["--epochs", "4"]
        runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
    """
    output = Ranks.run(script, 2, timeout=100)[0]
    assert "world_size=2 backend=zmq" in output
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) >= 85
