"""Copies between dtypes on the host, with torch's rounding, and without the GIL or torch's threads.

An array here has the dtype that `storage_of` gives, and its real dtype goes beside it by name.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocoll.lowlevel import convert_floats, storage_of
from aiocoll.weights._boxes import Box

TEMPORARY_ELEMENTS = 1 << 18

_HALVES = {"float16", "bfloat16"}
_FLOATS = {*_HALVES, "float32", "float64"}
_COMPLEX = {"complex64", "complex128"}
_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def can_cast(source: str, target: str) -> bool:
    """Whether a cast can do no more than round. An 8-bit float needs a scale, so it has none."""
    pair = {source, target}
    if pair <= _INTEGERS:
        return bool(np.can_cast(source, target))
    return source == target or pair <= _FLOATS or pair <= _COMPLEX


def cast(source: NDArray[Any], source_dtype: str, target: NDArray[Any], target_dtype: str) -> None:
    """Copy between arrays of one shape and any strides."""
    pair = {source_dtype, target_dtype}
    if len(pair) == 1:
        np.copyto(target, source)
    elif not pair & _HALVES:
        with np.errstate(all="ignore"):
            np.copyto(target, source, casting="same_kind")
    elif "float32" in pair and source.flags.c_contiguous and target.flags.c_contiguous:
        convert_floats(source, target, (pair & _HALVES).pop())
    else:
        for box in Box.of(source.shape).cut(TEMPORARY_ELEMENTS):
            _cast_through_float32(
                source[box.slices], source_dtype, target[box.slices], target_dtype
            )


def _cast_through_float32(
    source: NDArray[Any], source_dtype: str, target: NDArray[Any], target_dtype: str
) -> None:
    """torch also rounds twice from float64."""
    wide = np.empty(source.shape, np.float32)
    if source_dtype in _HALVES:
        source = np.asarray(source, order="C")
    cast(source, source_dtype, wide, "float32")
    if target_dtype in _HALVES and not target.flags.c_contiguous:
        cast(wide, "float32", narrow := np.empty_like(wide, storage_of(target_dtype)), target_dtype)
        np.copyto(target, narrow)
    else:
        cast(wide, "float32", target, target_dtype)
