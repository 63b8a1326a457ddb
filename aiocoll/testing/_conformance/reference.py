"""Data to work on, what NumPy makes of it, and how a difference is reported."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from aiocoll._arrays.dtypes import numpy_dtype

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
dtype_of = numpy_dtype


def _known(*names: str) -> list[str]:
    """Without ml_dtypes, NumPy cannot compute with some."""
    return [name for name in names if not dtype_of(name).names]


INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = _known("float16", "bfloat16", "float32", "float64")
OPS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["bool", *INTEGERS], ("sum", "prod", "min", "max", "and", "or", "xor")),
    **dict.fromkeys(FLOATS, ("sum", "prod", "min", "max", "avg")),
    **dict.fromkeys(["complex64", "complex128"], ("sum", "avg")),
}
MOVABLE = [*OPS, *_known("float8_e4m3fn", "float8_e5m2")]

_LARGEST_OPERAND = 4
UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def noise(rng: np.random.Generator, name: str, shape: Shape) -> Array:
    """Any bit patterns, so NaN payloads, denormals and negative zeros too."""
    if name == "bool":
        return np.asarray(rng.integers(0, 2, shape, dtype=bool))
    dtype = dtype_of(name)
    words = math.ceil(math.prod(shape) * dtype.itemsize / 8)
    return np.ndarray(shape, dtype, rng.bit_generator.random_raw(words))


def operands(rng: np.random.Generator, name: str, shape: Shape) -> Array:
    """Floats are small halves, whose sums and products are exact in any order."""
    if name == "bool" or name in INTEGERS:
        return noise(rng, name, shape)
    values: Array = rng.integers(-8, 9, shape, dtype=np.int8) / np.float32(2)
    if name.startswith("complex"):
        values = values + 1j * rng.integers(-8, 9, shape, dtype=np.int8)
    return np.asarray(values).astype(dtype_of(name))


def reduced(arrays: Sequence[Array], op: str) -> Array:
    dtype = arrays[0].dtype
    if dtype.name in ("float16", "bfloat16"):
        arrays = [array.astype(np.float32) for array in arrays]
    with np.errstate(all="ignore"):
        total = np.array(functools.reduce(UFUNCS[op], arrays))
        if op == "avg":
            # By parts, since NumPy divides a complex number by multiplying with a reciprocal.
            parts = total.reshape(-1).view(total.real.dtype)
            parts /= len(arrays)
        return total.astype(dtype)


def is_near_average(actual: Array, expected: Array, n: int) -> bool:
    """Whether scaling n `operands` first, and rounding each step, can explain the difference."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    error = actual.astype(complex) - expected.astype(complex)
    epsilon = float(np.spacing(expected.real.dtype.type(1)))
    bound = (1 + n / 2) * epsilon * _LARGEST_OPERAND
    return bool(np.all(np.maximum(abs(error.real), abs(error.imag)) <= bound))


def expect(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise AssertionError(f"{what}: expected {expected!r}, got {actual!r}")


def assert_same(actual: Array, expected: Array, what: str = "the result") -> None:
    """The same type, dtype, shape and bits, byte order apart."""
    expect(f"the type of {what}", type(actual), np.ndarray)
    if not actual.dtype.isnative:
        actual = actual.byteswap().view(actual.dtype.newbyteorder())
    expect(f"the form of {what}", (actual.dtype, actual.shape), (expected.dtype, expected.shape))
    differs = actual.ravel().view(np.uint8) != expected.ravel().view(np.uint8)
    if differs.any():
        wrong = np.flatnonzero(differs.reshape(actual.size, -1).any(axis=1))
        raise AssertionError(
            f"{what}, {actual.dtype}{list(actual.shape)}, element {wrong[0]}: expected "
            f"{expected.flat[wrong[0]]}, got {actual.flat[wrong[0]]} "
            f"({wrong.size} of {actual.size} differ)"
        )
