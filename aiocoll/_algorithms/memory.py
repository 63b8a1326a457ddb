"""All that composing does to memory itself, so that a GPU's can take the place of the host's."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from aiocoll import _native

Array: TypeAlias = npt.NDArray[Any]

HALVES = frozenset({"float16", "bfloat16"})

_NUMERIC: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_LOGICAL: dict[str, np.ufunc] = {
    **dict.fromkeys(["sum", "max", "or"], np.logical_or),
    **dict.fromkeys(["prod", "min", "and"], np.logical_and),
    "xor": np.logical_xor,
}


class Memory:
    """The host's. Arrays are contiguous, and each action follows those before it.

    NumPy does the arithmetic, and lets go of the GIL for all but small arrays.
    """

    def empty(self, count: int, dtype: np.dtype[Any]) -> Array:
        return np.empty(count, dtype)

    def copy(self, target: Array, source: Array) -> None:
        target[:] = source

    def combine(self, rows: Array, out: Array, dtype: str, op: str) -> None:
        """Reduce the rows into ``out``, first to last. It must not overlap them."""
        ufunc = (_LOGICAL if dtype == "bool" else _NUMERIC)[op]
        with np.errstate(all="ignore"):
            total = _widen(rows[0], dtype)
            scratch = total if dtype in HALVES else out
            for row in rows[1:]:
                total = ufunc(total, _widen(row, dtype), out=scratch)
            if op == "avg":
                total = np.divide(total, len(rows), out=scratch)
            if dtype in HALVES:
                _native.convert(total, out, dtype)
            elif total is not out:
                out[:] = total

    def divide(self, array: Array, count: int) -> None:
        with np.errstate(all="ignore"):
            array /= count


HOST = Memory()


def _widen(row: Array, dtype: str) -> Array:
    if dtype not in HALVES:
        return row
    _native.convert(row, wide := np.empty(row.size, np.float32), dtype)
    return wide
