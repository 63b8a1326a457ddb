"""The argument of an allreduce, a reduce or a broadcast, parts of which may be unable to change.

A NumPy scalar or a JAX array takes part as a copy on the host. Python numbers are gathered, and
combined in Python: so an int has no size to overflow, and one rank's 0 pairs with another's 0.5.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiocoll._arrays.adapter import Array
from aiocoll._arrays.dtypes import check_reduction
from aiocoll._arrays.fusion import bundle
from aiocoll._arrays.jax_arrays import is_jax, placed_like, require_readable
from aiocoll._arrays.nesting import rebuilder
from aiocoll._core.errors import ResultError
from aiocoll._ops import codec
from aiocoll._ops.notes import share_notes
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import NOTHING, Plan, Staged
from aiocoll.backend import Call

_SCALARS = (np.generic, int, float, complex)
_INLINE_NUMBERS = 256  # Over all ranks. Combining more would hold the event loop.

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "min": lambda a, b: b if b < a or b != b else a,  # NaN wins, as in arrays.
    "max": lambda a, b: b if b > a or b != b else a,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


class InPlace:
    """``t``, as the arrays of one call and the values that the result replaces."""

    __slots__ = ("_copies", "_notes", "_numbers", "_operands", "_t", "_written", "arrays", "text")

    def __init__(self, operands: Operands, t: object, *, written: bool) -> None:
        self._operands, self._t, self._written = operands, t, written
        self._numbers: dict[str, object] = {}
        self._copies: dict[str, tuple[Any, Any]] = {}
        self._notes: Sequence[memoryview] = ()
        fused = bundle(t, self._adapt, writable=written)
        self.arrays = fused.arrays
        self.text = fused.text + operands.suffix

    def run(self, call: Call, *, read: bool) -> Plan[object]:
        """Make the call, in which this rank's values are ``read`` or not, and give the result."""
        staged = self._operands.stage(self.arrays)
        inputs, outputs = staged if read else NOTHING, staged if self._written else NOTHING
        if self._numbers or self._copies:
            return self._run_replacing(call, inputs, outputs, read)
        return self._operands.run(call, inputs, outputs, self._t)

    def _adapt(self, given: Any, name: str) -> Array | None:
        if type(given) is np.ndarray:  # First, for speed.
            return self._operands.adapt(given, name)
        if isinstance(given, _SCALARS):
            if not isinstance(given, np.generic):
                self._numbers[name] = given
                return None
            copy = np.array(given)
        elif is_jax(given):
            require_readable(given, name)
            copy = np.empty(given.shape, given.dtype)
        else:
            return self._operands.adapt(given, name)
        self._copies[name] = given, copy
        return self._operands.adapt(copy, name)

    def _run_replacing(self, call: Call, inputs: Staged, outputs: Staged, read: bool) -> Plan[Any]:
        operands = self._operands
        if call.kind != "broadcast":
            for kind in {type(number) for number in self._numbers.values()}:
                if not issubclass(kind, int):
                    dtype = "float64" if issubclass(kind, float) else "complex128"
                    check_reduction(_plain_op(call), dtype)
        replaced = self._numbers.keys() | self._copies.keys()
        rebuild = rebuilder(self._t, "t", replaced) if self._written else None
        first = self._prepare(call, read)
        if self.arrays:
            yield from operands.run(call, inputs, outputs, None, first)
        else:
            yield from first
        if rebuild is None:
            return self._t

        def finish() -> object:
            try:
                return rebuild(self._new_values(call))
            except Exception as error:
                raise ResultError(f"the result cannot be made: {error!r}") from error

        many = len(self._numbers) * operands.info.size > _INLINE_NUMBERS
        return (yield finish) if many or self._of_jax() else finish()

    def _prepare(self, call: Call, read: bool) -> Plan[None]:
        """Read the JAX arrays, and share the numbers, which is then the match."""
        if read and (pairs := self._of_jax()):
            yield functools.partial(_fill, pairs)
        if self._numbers:
            note, _ = codec.encode(self._operands, list(self._numbers.values()) if read else None)
            self._notes, call.key = yield from share_notes(
                self._operands.info, note, call.signature
            )

    def _of_jax(self) -> list[tuple[Any, Any]]:
        return [pair for pair in self._copies.values() if not isinstance(pair[0], np.generic)]

    def _new_values(self, call: Call) -> dict[str, object]:
        new = {
            name: copy[()] if isinstance(given, np.generic) else placed_like(given, copy)
            for name, (given, copy) in self._copies.items()
        }
        if self._numbers and call.kind == "broadcast":
            numbers = codec.Parcel(self._notes[call.peer or 0]).decode()
            new.update(zip(self._numbers, numbers, strict=True))
        elif self._numbers:
            rows = [codec.Parcel(note).decode() for note in self._notes]
            for name, *numbers in zip(self._numbers, *rows, strict=True):
                new[name] = _combine(numbers, _plain_op(call))
        return new


def _fill(pairs: list[tuple[Any, Any]]) -> None:
    """It waits for JAX to have computed them."""
    for given, copy in pairs:
        np.copyto(copy, np.asarray(given))


def _plain_op(call: Call) -> str:
    """Without the mark of a `NativeOp`."""
    return call.op.removeprefix("f")


def _combine(numbers: list[Any], op: str) -> object:
    total = functools.reduce(_COMBINE[op], numbers)
    if op == "avg":
        return total / len(numbers)
    # As in arrays, where a sum of bools is their or.
    return bool(total) if all(type(each) is bool for each in numbers) else total
