"""The conformance suite's data, cases and NumPy reference: test code that ships in the package."""

from waiting import PATIENCE

from aiocoll.testing._conformance import cases
from aiocoll.testing._conformance.arrays import Arrays
from aiocoll.testing._conformance.reference import (
    FLOATS,
    INTEGERS,
    MOVABLE,
    OPS,
    UFUNCS,
    assert_same,
    dtype_of,
    is_near_average,
    noise,
    operands,
    reduced,
)

__all__ = [
    "FLOATS",
    "INTEGERS",
    "LAYOUTS",
    "MOVABLE",
    "OPS",
    "UFUNCS",
    "assert_same",
    "cases",
    "compare",
    "dtype_of",
    "is_near_average",
    "noise",
    "operands",
    "reduced",
]
LAYOUTS = Arrays.layouts


def compare(groups, case, seed, **fixed):
    """Run one of the suite's cases on NumPy arrays."""
    try:
        cases.compare(groups, Arrays(), case, seed, PATIENCE, **fixed)
    except Exception as error:
        error.add_note(f"In {case.__name__}, seed {seed}, {fixed}.")
        raise
