"""All that composing does to memory itself, so that a GPU's can take the place of the host's."""

from typing import Any

import numpy as np

from aiocoll._algorithms import arithmetic
from aiocoll._algorithms.arithmetic import Array


class Memory:
    """The host's. Arrays are contiguous, and each action follows those before it."""

    def empty(self, count: int, dtype: np.dtype[Any]) -> Array:
        return np.empty(count, dtype)

    def copy(self, target: Array, source: Array) -> None:
        target[:] = source

    def combine(self, rows: Array, out: Array, dtype: str, op: str) -> None:
        arithmetic.combine(rows, out, dtype, op)

    def divide(self, array: Array, count: int) -> None:
        arithmetic.divide(array, count)


HOST = Memory()
