"""All that composing does to memory itself, so that a GPU's can take the place of the host's."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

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
            if total is not out:
                narrow(total, dtype, out)

    def divide(self, array: Array, count: int) -> None:
        with np.errstate(all="ignore"):
            array /= count


HOST = Memory()


def widen(halves: Array, dtype: str, out: Array) -> Array:
    """Copy 16-bit floats into float32."""
    if dtype == "bfloat16":
        np.left_shift(halves, 16, dtype=np.uint32, out=out.view(np.uint32))
    else:
        with np.errstate(all="ignore"):
            out[:] = halves
    return out


def narrow(values: Array, dtype: str, out: Array) -> None:
    """Copy into ``out``, which holds ``dtype``, and round if that has fewer bits."""
    with np.errstate(all="ignore"):
        rounds = dtype == "bfloat16" and values.dtype == np.float32
        out[:] = _to_bfloat16(values) if rounds else values


def _widen(row: Array, dtype: str) -> Array:
    return widen(row, dtype, np.empty(row.size, np.float32)) if dtype in HALVES else row


def _to_bfloat16(values: Array) -> Array:
    """Round to nearest, ties to even. Rounding a NaN's bits could make it an infinity."""
    bits = values.view(np.uint32)
    high = bits >> 16
    return np.where(np.isnan(values), high | 0x40, (bits + 0x7FFF + (high & 1)) >> 16)
