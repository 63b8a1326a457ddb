import os
import re
import subprocess
import sys
from pathlib import Path

from forking import forked_programs

EXAMPLE = Path(__file__).parents[2] / "examples" / "pipeline.py"


def test_two_stages_learn_the_digits():
    with forked_programs("sklearn.datasets", torch=True, children=True):
        done = subprocess.run(
            [sys.executable, "-m", "aiocoll", "run", "-n", "2", EXAMPLE],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=100,
        )
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"test accuracy: ([\d.]+)%", done.stdout)[1]) >= 95
