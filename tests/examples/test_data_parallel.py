import re
from pathlib import Path

from forking import forked_programs

from aiocoll.testing import Ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel.py"


def test_every_rank_learns_the_same_classifier():
    with forked_programs("sklearn.datasets", torch=True):
        outputs = Ranks.run(EXAMPLE, 2, timeout=100)
    first, second = (re.search(r"loss ([\d.]+), accuracy ([\d.]+)%", o).groups() for o in outputs)
    assert first == second
    assert float(first[1]) >= 95
