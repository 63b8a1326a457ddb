"""The conformance suite's data and NumPy reference. Nothing here imports torch."""

import asyncio

import numpy as np
import pytest
from waiting import PATIENCE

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
# The fast path takes only an int or a float for a timeout.
PLANNED = {"timeout": np.float32(PATIENCE)}


def by_awaiting(futures):
    """All ranks have called, so that nearly every `await` is one that native code ends."""

    async def main():
        return [await future for future in futures]

    return asyncio.run(main())
