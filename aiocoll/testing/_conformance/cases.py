"""Seeded cases that compare an operation with NumPy, for ranks in one process or in many.

A case starts one rank's operations, and notes what each must give. Every rank draws all ranks'
inputs from the same seed, and its own layouts from another.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from aiocoll._api.group import Group
from aiocoll._core.future import Future
from aiocoll.testing._conformance.arrays import Arrays, Placed
from aiocoll.testing._conformance.reference import (
    MOVABLE,
    OPS,
    Array,
    Shape,
    assert_same,
    dtype_of,
    expect,
    is_near_average,
    noise,
    operands,
    reduced,
)

T = TypeVar("T")
Case: TypeAlias = Callable[["Draw"], None]

KIB = 1024
_SHAPES: list[Shape] = [(), (0,), (1,), (3, 0, 2), (7,), (5, 3), (2, 3, 4), (1, 1, 67), (33, 9)]


class Draw:
    """One rank's choices for one case. ``fixed`` may give the dtype, op, shape or layout."""

    def __init__(self, group: Group, arrays: Arrays, seed: int, fixed: Mapping[str, Any]) -> None:
        self.group, self.rank, self.n = group, group.rank, group.world_size
        self.shared = np.random.default_rng([seed, self.n])
        self.own = np.random.default_rng([seed, self.n, self.rank + 1])
        self.root = int(self.shared.integers(self.n))
        self._arrays, self._fixed = arrays, fixed
        self._placed: list[Placed] = []
        self._inputs: list[tuple[Any, Array]] = []
        self._started: list[tuple[Future[Any], Any, Any, str]] = []

    def pick(self, choices: Sequence[T]) -> T:
        return choices[int(self.shared.integers(len(choices)))]

    def dtype(self, names: Iterable[str]) -> str:
        return self.pick(list(filter(self._arrays.has, names)))

    def moved(self) -> str:
        return self._fixed.get("dtype") or self.dtype(MOVABLE)

    def reduction(self) -> tuple[str, Any]:
        dtype = self._fixed.get("dtype") or self.dtype(OPS)
        return dtype, self._fixed.get("op") or self.pick(OPS[dtype])

    def shape(self, dtype: str, least_dimensions: int = 0) -> Shape:
        shape = self._fixed.get("shape")
        if shape is None and self.shared.random() < 0.6:
            shape = self.pick(_SHAPES)
        elif shape is None:
            nbytes = self.pick([8 * KIB // self.n, 8 * KIB, 16 * KIB, 64 * KIB])
            count = nbytes // dtype_of(dtype).itemsize + self.pick([-1, 0, 1])
            shapes: list[Shape] = [(count,), (count // 3, 3)]
            shape = self.pick(shapes)
        return shape if len(shape) >= least_dimensions else (1,)

    def place(self, values: Array) -> Any:
        layouts = self._arrays.layouts
        layout = self._fixed.get("layout") or layouts[int(self.own.integers(len(layouts)))]
        self._placed.append(Placed(self._arrays, values, layout))
        return self._placed[-1].array

    def input(self, values: Array) -> Any:
        """Read-only, and checked afterwards to be unchanged."""
        array = self.place(values)
        self._arrays.protect(array)
        self._inputs.append((array, values))
        return array

    def wants_out(self) -> bool:
        return self.own.random() < 0.6

    def out(self, like: Array) -> Any:
        return self.place(np.zeros_like(like)) if self.wants_out() else None

    def outs(self, likes: Sequence[Array]) -> list[Any] | None:
        return [self.place(np.zeros_like(like)) for like in likes] if self.wants_out() else None

    def each(self, make: Callable[..., Array], dtype: str, shape: Shape) -> list[Array]:
        return [make(self.shared, dtype, shape) for _ in range(self.n)]

    def times_n(self, shape: Shape) -> Shape:
        return (self.n * shape[0], *shape[1:])

    def ragged(self, dtype: str) -> list[Array]:
        rows, *rest = self.shape(dtype, 1)
        lengths = [self.pick([0, 1, rows // 2, rows, rows]) for _ in range(self.n)]
        return [noise(self.shared, dtype, (length, *rest)) for length in lengths]

    def gives(self, future: Future[Any], out: Any, expected: Any, op: str = "") -> None:
        """``expected`` is None, an array or a list of such. The result must be ``out``, if any."""
        self._started.append((future, out, expected, op))

    def check(self, timeout: float | None) -> None:
        results = [future.wait(timeout) for future, *_ in self._started]
        for result, (_, out, expected, op) in zip(results, self._started, strict=True):
            expect("the result is the array that was given", out is None or result is out, True)
            self._check_result(result, expected, op == "avg" and not self._arrays.divides_last)
        for placed in self._placed:
            placed.assert_neighbours_untouched()
        for array, values in self._inputs:
            assert_same(self._arrays.read(array), values, "an input, afterwards")

    def _check_result(self, result: Any, expected: Any, inexact: bool) -> None:
        if expected is None or isinstance(expected, list):
            expect("the type of the result", type(result), type(expected))
            for each, wanted in zip(result or (), expected or (), strict=True):
                self._check_result(each, wanted, inexact)
        elif not (inexact and is_near_average(self._arrays.read(result), expected, self.n)):
            assert_same(self._arrays.read(result), expected)


def allreduce(d: Draw) -> None:
    dtype, op = d.reduction()
    inputs = d.each(operands, dtype, d.shape(dtype))
    t = d.place(inputs[d.rank])
    d.gives(d.group.allreduce(t, op), t, reduced(inputs, op), op)


def allreduce_list(d: Draw) -> None:
    op: Any = d.pick(["sum", "prod", "min", "max"])
    dtypes = [d.dtype(name for name in OPS if op in OPS[name]) for _ in range(3)]
    inputs = [d.each(operands, dtype, d.shape(dtype)) for dtype in dtypes]
    t = [d.place(each[d.rank]) for each in inputs]
    d.gives(d.group.allreduce(t, op), t, [reduced(each, op) for each in inputs])


def reduce(d: Draw) -> None:
    dtype, op = d.reduction()
    inputs = d.each(operands, dtype, d.shape(dtype))
    t = (d.place if d.rank == d.root else d.input)(inputs[d.rank])
    expected = reduced(inputs, op) if d.rank == d.root else inputs[d.rank]
    d.gives(d.group.reduce(t, d.root, op=op), t, expected, op)


def reduce_scatter(d: Draw) -> None:
    dtype, op = d.reduction()
    inputs = d.each(operands, dtype, d.times_n(d.shape(dtype, 1)))
    expected = np.split(reduced(inputs, op), d.n)[d.rank]
    out = d.out(expected)
    d.gives(d.group.reduce_scatter(d.input(inputs[d.rank]), op, out=out), out, expected, op)


def broadcast(d: Draw) -> None:
    dtype = d.moved()
    inputs = d.each(noise, dtype, d.shape(dtype))
    t = (d.input if d.rank == d.root else d.place)(inputs[d.rank])
    d.gives(d.group.broadcast(t, d.root), t, inputs[d.root])


def broadcast_list(d: Draw) -> None:
    inputs = [d.each(noise, dtype, d.shape(dtype)) for dtype in (d.moved(), d.moved(), d.moved())]
    t = [(d.input if d.rank == d.root else d.place)(each[d.rank]) for each in inputs]
    d.gives(d.group.broadcast(t, d.root), t, [each[d.root] for each in inputs])


def _gathering(d: Draw) -> tuple[Any, Any, bool, Array | list[Array]]:
    dtype = d.moved()
    inputs = d.each(noise, dtype, d.shape(dtype))
    form = d.own.integers(3)
    if form == 0 and (out := d.outs(inputs)):
        return d.input(inputs[d.rank]), out, False, inputs
    concat = bool(form == 1 and inputs[0].shape)
    expected = np.concatenate(inputs) if concat else np.stack(inputs)
    return d.input(inputs[d.rank]), d.out(expected), concat, expected


def allgather(d: Draw) -> None:
    t, out, concat, expected = _gathering(d)
    d.gives(d.group.allgather(t, out=out, concat=concat), out, expected)


def gather(d: Draw) -> None:
    t, out, concat, expected = _gathering(d)
    if d.rank == d.root:
        d.gives(d.group.gather(t, d.root, out=out, concat=concat), out, expected)
    else:
        d.gives(d.group.gather(t, d.root), None, None)


def allgatherv(d: Draw) -> None:
    inputs = d.ragged(d.moved())
    d.gives(d.group.allgatherv(d.input(inputs[d.rank])), None, inputs)


def scatter(d: Draw) -> None:
    dtype = d.moved()
    whole = noise(d.shared, dtype, d.times_n(d.shape(dtype, 1)))
    expected = np.split(whole, d.n)[d.rank]
    t, out = d.input(whole) if d.rank == d.root else None, d.out(expected)
    d.gives(d.group.scatter(t, d.root, out=out), out, expected)


def scatter_list(d: Draw) -> None:
    parts = [noise(d.shared, dtype, d.shape(dtype)) for dtype in (d.moved() for _ in range(d.n))]
    t, out = list(map(d.input, parts)) if d.rank == d.root else None, d.out(parts[d.rank])
    d.gives(d.group.scatter(t, d.root, out=out), out, parts[d.rank])


def alltoall(d: Draw) -> None:
    dtype = d.moved()
    inputs = d.each(noise, dtype, d.times_n(d.shape(dtype, 1)))
    expected = np.concatenate([np.split(each, d.n)[d.rank] for each in inputs])
    out = d.out(expected)
    d.gives(d.group.alltoall(d.input(inputs[d.rank]), out=out), out, expected)


def alltoall_list(d: Draw) -> None:
    dtype = d.moved()
    inputs = [d.ragged(dtype) for _ in range(d.n)]
    expected = [each[d.rank] for each in inputs]
    out = d.outs(expected)
    d.gives(d.group.alltoall(list(map(d.input, inputs[d.rank])), out=out), out, expected)


def send(d: Draw) -> None:
    dtype = d.moved()
    inputs = d.each(noise, dtype, d.shape(dtype))
    dst, src = (d.rank + d.root) % d.n, (d.rank - d.root) % d.n
    out = d.out(inputs[src])
    d.gives(d.group.send(d.input(inputs[d.rank]), dst), None, None)
    d.gives(d.group.recv(src, out=out), out, inputs[src])


def objects(d: Draw) -> None:
    inputs = [d.ragged(d.moved()) for _ in range(d.n)]
    mine = list(map(d.input, inputs[d.rank]))
    roots = mine if d.rank == d.root else None
    d.gives(d.group.allgather_object(mine), None, inputs)
    d.gives(d.group.broadcast_object(roots, d.root), None, inputs[d.root])
    d.gives(d.group.send_object(mine, (d.rank + 1) % d.n), None, None)
    d.gives(d.group.recv_object((d.rank - 1) % d.n), None, inputs[d.rank - 1])


REDUCTIONS: list[Case] = [allreduce, reduce, reduce_scatter]
MOVES: list[Case] = [broadcast, broadcast_list, allgather, gather, allgatherv, scatter]
MOVES += [scatter_list, alltoall, alltoall_list, send, objects]
CASES: list[Case] = [*REDUCTIONS, allreduce_list, *MOVES]


def compare(
    groups: Sequence[Group],
    arrays: Arrays,
    case: Case,
    seed: int,
    timeout: float | None = None,
    **fixed: Any,
) -> None:
    """Run one case on the ranks that this process holds."""
    draws = [Draw(group, arrays, seed, fixed) for group in groups]
    for draw in draws:
        case(draw)
    for draw in draws:
        draw.check(timeout)
