"""The conformance suite's cases, on NumPy arrays."""

from waiting import PATIENCE

from aiocoll.testing._conformance import cases
from aiocoll.testing._conformance.arrays import Arrays
from aiocoll.testing._conformance.cases import CASES, KIB, MOVES, REDUCTIONS, allreduce

__all__ = ["CASES", "KIB", "MOVES", "REDUCTIONS", "allreduce", "compare"]


def compare(groups, case, seed, **fixed):
    try:
        cases.compare(groups, Arrays(), case, seed, PATIENCE, **fixed)
    except Exception as error:
        error.add_note(f"In {case.__name__}, seed {seed}, {fixed}.")
        raise
