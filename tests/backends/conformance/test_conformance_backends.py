from unittest import SkipTest

import pytest
from components import require
from forking import forked_for_conformance
from mpirun import LAUNCHER

from aiocoll.testing import Conformance


@pytest.fixture(scope="module", params=["shm", "socket", "gloo", "ucc", "mpi"])
def backend(request):
    if request.param in ("gloo", "ucc", "mpi"):
        require(request.param)
    return request.param


@pytest.fixture(scope="module")
def suite(backend):
    with Conformance(backend, launcher=LAUNCHER if backend == "mpi" else None) as suite:
        yield suite


@pytest.mark.parametrize("feature", Conformance.FEATURES)
def test_conformance(suite, backend, feature):
    try:
        with forked_for_conformance(backend):
            suite.check(feature)
    except SkipTest:
        assert (backend, feature) == ("mpi", "killed-peer")
