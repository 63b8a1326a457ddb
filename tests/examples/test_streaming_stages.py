import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from aiocoll.testing import Ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "streaming_stages.py"
BATCHES, SECONDS = 8, 0.01


@pytest.mark.usefixtures("forked_ranks")
def test_both_ways_give_what_one_process_computes():
    model = runpy.run_path(str(EXAMPLE))
    expected = np.random.default_rng(1).normal(size=(BATCHES, model["ROWS"], model["WIDTH"]))
    for layer in model["LAYERS"]:
        expected = np.tanh(expected @ layer)

    printed = Ranks.run(EXAMPLE, 3, f"--batches={BATCHES}", f"--seconds={SECONDS}")[0]
    ways, times, totals = zip(
        *re.findall(r"(\w+) overlap: (\S+) s, total (\S+)", printed), strict=True
    )
    assert ways == ("without", "with")
    assert list(map(float, totals)) == pytest.approx([expected.sum()] * 2, abs=1e-5)
    assert float(times[0]) >= 3 * BATCHES * SECONDS
