import pytest
from simulator import jobs


@pytest.fixture(autouse=True)
def _forked(forked_ranks):
    pass


@pytest.fixture(scope="session")
def simulate():
    """``simulate(function, n, *args, **options)``: as `Ranks.run`, on simulated GPUs."""
    return jobs.simulate
