"""The conformance suite's data and NumPy reference. Nothing here imports torch."""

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

on_an_engine_too = pytest.mark.parametrize("backend", ["shm", "socket"], indirect=True)
