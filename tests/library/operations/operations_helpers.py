"""Waiting, and the conformance suite's data and NumPy reference. Nothing here imports torch."""

import numpy as np
import pytest

from aiocoll.testing._conformance.arrays import Arrays
from aiocoll.testing._conformance.reference import (
    FLOATS,
    INTEGERS,
    MOVABLE,
    OPS,
    assert_same,
    dtype_of,
    noise,
    operands,
    reduced,
)

__all__ = [
    "FLOATS",
    "INTEGERS",
    "MOVABLE",
    "OPS",
    "assert_same",
    "dtype_of",
    "noise",
    "operands",
    "reduced",
]

LAYOUTS = Arrays.layouts
# Only so that a hang fails the test.
PATIENCE = 60

on_an_engine_too = pytest.mark.parametrize("backend", ["shm", "socket"], indirect=True)


def results(futures):
    """Start every rank's operation, and only then wait."""
    return [future.wait(PATIENCE) for future in list(futures)]


def failure(future, kind):
    with pytest.raises(kind) as caught:
        future.wait(PATIENCE)
    return caught.value


def assert_usable(groups):
    totals = results(group.allreduce(np.ones(1)) for group in groups)
    assert [total[0] for total in totals] == [len(groups)] * len(groups)
