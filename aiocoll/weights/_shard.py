"""A part of a tensor, in any array library."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False, init=False)
class Shard:
    """The block of a larger tensor that this rank holds, as a value in a state or in ``like``.

    Args:
        array: The block: a NumPy array, a torch tensor or a CuPy array. It may be empty.
        shape: The shape of the whole tensor.
        offset: The index, in the whole tensor, of the block's first element.

    Raises:
        TypeError: ``array`` is no array, or ``shape`` or ``offset`` is no sequence of integers.
        ValueError: The block does not lie inside the tensor.

    Example::

        state = {"weight": Shard(rows, shape=(1024, 768), offset=(512 * rank, 0))}
    """

    array: Any
    shape: tuple[int, ...]
    offset: tuple[int, ...]

    def __init__(self, array: Any, shape: Iterable[int], offset: Iterable[int]) -> None:
        if not (hasattr(array, "shape") and hasattr(array, "dtype")):
            raise TypeError(f"a Shard holds an array, not {type(array).__name__}")
        shape, offset = _integers(shape, "shape"), _integers(offset, "offset")
        block = tuple(array.shape)
        if not len(block) == len(shape) == len(offset) or not all(
            0 <= start <= whole - size
            for start, size, whole in zip(offset, block, shape, strict=True)
        ):
            raise ValueError(
                f"a block of shape {block} at offset {offset} does not lie inside a tensor of "
                f"shape {shape}"
            )
        vars(self).update(array=array, shape=shape, offset=offset)


def _integers(values: Iterable[int], what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{what} must hold an integer for each dimension, not {values!r}") from None
