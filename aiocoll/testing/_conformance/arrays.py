"""The only place where the suite touches the arrays that it gives to a group."""

from typing import Any

import numpy as np

from aiocoll.testing._conformance.reference import Array, assert_same

_FILL = 0xA5
_LAYOUTS = ("plain", "strided", "reversed", "fortran", "column", "unaligned", "big-endian")


class Arrays:
    """Host memory, as NumPy arrays. Another device overrides all of it."""

    device: str | None = None
    layouts: tuple[str, ...] = _LAYOUTS
    widens_halves = True
    """Whether 16-bit floats are accumulated in float32, rather than rounded at each step."""
    divides_last = True
    """Whether avg is the sum divided by n. On a GPU each input may be scaled first."""

    def has(self, dtype: str) -> bool:
        return True

    def make(self, values: Array) -> Any:
        """A contiguous copy."""
        return values.copy()

    def read(self, array: Any) -> Array:
        values: Array = array
        return values

    def fill(self, array: Any, value: int) -> None:
        array[...] = value

    def view(self, block: Any, offset: int, like: Array) -> Any:
        """A view of a block of bytes, from ``offset``, with the shape and strides of ``like``."""
        return np.ndarray(like.shape, like.dtype, block, offset, like.strides)

    def protect(self, array: Any) -> None:
        """Make it read-only, if there is such a thing."""
        array.flags.writeable = False


class Placed:
    """``array`` holds the values in some layout, inside a block that has guard bytes."""

    def __init__(self, arrays: Arrays, values: Array, layout: str) -> None:
        self._arrays, self._values, self._layout = arrays, values, layout
        block, array = self._lay_out()
        self._block = arrays.make(block)
        # An empty view may point outside its block.
        offset = array.ctypes.data - block.ctypes.data if array.size else 0
        self.array = arrays.view(self._block, offset, array)

    def assert_neighbours_untouched(self) -> None:
        block, array = self._lay_out()
        array[...] = self._arrays.read(self.array)
        assert_same(self._arrays.read(self._block), block, f"memory around a {self._layout} array")

    def _lay_out(self) -> tuple[Array, Array]:
        values, layout = self._values, self._layout
        dtype, shape = values.dtype, values.shape
        if layout == "big-endian" and dtype.type.__module__ == "numpy":
            dtype = dtype.newbyteorder(">")
        if layout == "column":
            shape = (*shape, 3)
        elif layout == "strided" and shape:
            shape = (2 * shape[0], *shape[1:])
        block = np.full(int(np.prod(shape)) * dtype.itemsize + 129, _FILL, np.uint8)
        offset = 65 if layout == "unaligned" else 64
        array: Array = np.ndarray(
            shape, dtype, block, offset, order="F" if layout == "fortran" else "C"
        )
        if layout == "column":
            array = array[..., 1]
        elif layout == "strided" and shape:
            array = array[::2]
        elif layout == "reversed" and shape:
            array = np.flip(array)
        array[...] = values
        return block, array
