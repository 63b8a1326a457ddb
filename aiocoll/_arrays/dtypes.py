"""Element types, by the names that NumPy and torch share, and the reductions that suit them."""

import ast
import functools
import re
from enum import StrEnum
from typing import Any, Literal, TypeAlias

import numpy as np


class ReduceOp(StrEnum):
    """How a reduction combines elements. The lower-case name works wherever a member does."""

    SUM = "sum"
    PROD = "prod"
    MIN = "min"
    MAX = "max"
    AVG = "avg"
    AND = "and"
    OR = "or"
    XOR = "xor"


class NativeOp(StrEnum):
    """The min and max of a GPU's own library, which may drop a NaN. Elsewhere, the usual ones."""

    MIN = "min"
    MAX = "max"


Op: TypeAlias = (
    ReduceOp | NativeOp | Literal["sum", "prod", "min", "max", "avg", "and", "or", "xor"]
)
"""The type of an ``op`` argument, for annotations."""

_ORDERED = ("sum", "prod", "min", "max")
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_REDUCTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["bool", *_INTEGERS], (*_ORDERED, "and", "or", "xor")),
    **dict.fromkeys(["float16", "bfloat16", "float32", "float64"], (*_ORDERED, "avg")),
    **dict.fromkeys(["complex64", "complex128"], ("sum", "avg")),
}
_OPS = frozenset(map(str, ReduceOp))
_NUMBERS = "biufc"  # NumPy's kinds

# The names of types that NumPy lacks, and the integers that carry their bits.
_FOREIGN = {
    r"bfloat16": "u2",
    r"b?complex32": "u4",
    r"float[468]_e\dm\d\w*|u?int[1-7]": "u1",
}


def check_reduction(op: object, dtype: str | None = None) -> str:
    """Return the name of ``op``, if it is one and suits the dtype."""
    if not isinstance(op, str):
        raise TypeError(f"op must be an aiocoll.ReduceOp or its name, not {op!r}")
    name = op.strip().lower()
    if name not in _OPS:
        raise ValueError(f"unknown op {op!r}: use one of {', '.join(ReduceOp)}")
    if dtype is not None and name not in _REDUCTIONS.get(dtype, ()):
        if dtype not in _REDUCTIONS:
            raise TypeError(f"dtype {dtype} can be moved but not reduced: convert it first")
        raise ValueError(
            f"op {name!r} does not suit dtype {dtype}, which has {', '.join(_REDUCTIONS[dtype])}"
        )
    return name


def _carrier(name: str) -> str | None:
    return next((bits for names, bits in _FOREIGN.items() if re.fullmatch(names, name)), None)


def _parse(name: str) -> np.dtype[Any]:
    """The dtype of which NumPy prints that name."""
    try:
        dtype: np.dtype[Any] = np.dtype(ast.literal_eval(name) if name[0] in "[{" else name)
    except (TypeError, ValueError, SyntaxError):
        raise _unknown(name) from None
    if dtype.hasobject or not dtype.itemsize:
        raise _no_bits(dtype)
    return dtype


def _unknown(name: str) -> TypeError:
    return TypeError(f"dtype {name} cannot be sent. View it as integers")


def _no_bits(dtype: np.dtype[Any]) -> TypeError:
    return TypeError(
        f"dtype {dtype} does not hold values of a fixed size. Send its .tolist() with send_object, "
        "broadcast_object or allgather_object"
    )


@functools.lru_cache(maxsize=1024)
def storage_of(name: str) -> np.dtype[Any]:
    """The NumPy dtype in which elements of this name are held.

    For records, strings and times that is raw bytes, so that a copy also keeps a record's padding.

    Args:
        name: A dtype's name in NumPy or torch. ``"bfloat16"`` gives uint16.

    Raises:
        TypeError: It names no dtype of a fixed size.
    """
    dtype = _parse(_carrier(name) or name)
    return dtype if dtype.kind in _NUMBERS else np.dtype((np.void, dtype.itemsize))


@functools.lru_cache(maxsize=256)
def identify(dtype: np.dtype[Any]) -> tuple[str, np.dtype[Any] | None]:
    """Name a NumPy dtype. Unless it is a plain number, also give the dtype to view it as."""
    name = dtype.names[0] if dtype.names and len(dtype.names) == 1 else dtype.name
    if _carrier(name) and dtype.itemsize == storage_of(name).itemsize and not dtype.hasobject:
        return name, storage_of(name).newbyteorder("=" if dtype.isnative else "S")
    if dtype.kind in _NUMBERS:
        storage_of(dtype.name)
        return dtype.name, None
    if dtype.hasobject:
        raise _no_bits(dtype)
    printed = str(np.dtype((np.void, dtype)) if dtype.names else dtype)  # Not as a numpy.record.
    name = printed.encode("ascii", "backslashreplace").decode()
    if _parse(name) != dtype:
        raise _unknown(name)
    return name, storage_of(name)


@functools.lru_cache(maxsize=1024)
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype that a NumPy user sees. Raw bits are labelled, so they cannot pass for integers."""
    if not _carrier(name):
        return _parse(name)
    try:
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    except (ImportError, AttributeError):
        return np.dtype([(name, storage_of(name))])
