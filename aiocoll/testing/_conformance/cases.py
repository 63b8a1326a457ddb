"""Seeded cases that compare an operation with NumPy, for ranks in one process or in many.

A case is a generator for one rank: it yields its futures and is sent their results. Every rank
draws all ranks' inputs from the same seed, and its own layouts from another.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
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
Steps: TypeAlias = Generator[list[Future[Any]], list[Any], None]
Case: TypeAlias = Callable[["Draw"], Steps]

KIB = 1024
_SMALL_SHAPES: list[Shape] = [
    (),
    (0,),
    (1,),
    (3, 0, 2),
    (7,),
    (5, 3),
    (2, 3, 4),
    (1, 1, 67),
    (33, 9),
]


class Draw:
    def __init__(
        self,
        group: Group,
        arrays: Arrays,
        seed: int,
        *,
        dtype: str | None = None,
        op: str | None = None,
        shape: Shape | None = None,
        layout: str | None = None,
    ) -> None:
        self.arrays = arrays
        self.group, self.rank, self.n = group, group.rank, group.world_size
        self.shared = np.random.default_rng([seed, self.n])
        self.own = np.random.default_rng([seed, self.n, self.rank + 1])
        self.root = int(self.shared.integers(self.n))
        self._dtype, self._op, self._shape, self._layout = dtype, op, shape, layout
        self.placed: list[Placed] = []
        self.inputs: list[tuple[Any, Array]] = []

    def pick(self, choices: Sequence[T]) -> T:
        return choices[int(self.shared.integers(len(choices)))]

    def dtype(self, names: Iterable[str]) -> str:
        return self.pick(list(filter(self.arrays.has, names)))

    def moved(self) -> str:
        return self._dtype or self.dtype(MOVABLE)

    def reduction(self) -> tuple[str, str]:
        dtype = self._dtype or self.dtype(OPS)
        return dtype, self._op or self.pick(OPS[dtype])

    def shape(self, dtype: str, least_dimensions: int = 0) -> Shape:
        shape = self._shape
        if shape is None and self.shared.random() < 0.6:
            shape = self.pick(_SMALL_SHAPES)
        elif shape is None:
            nbytes = self.pick([8 * KIB // self.n, 8 * KIB, 16 * KIB, 64 * KIB])
            count = nbytes // dtype_of(dtype).itemsize + self.pick([-1, 0, 1])
            shapes: list[Shape] = [(count,), (count // 3, 3)]
            shape = self.pick(shapes)
        return shape if len(shape) >= least_dimensions else (1,)

    def place(self, values: Array) -> Any:
        layouts = self.arrays.layouts
        layout = self._layout or layouts[int(self.own.integers(len(layouts)))]
        self.placed.append(Placed(self.arrays, values, layout))
        return self.placed[-1].array

    def input(self, values: Array) -> Any:
        """Read-only, and checked afterwards to be unchanged."""
        array = self.place(values)
        self.arrays.protect(array)
        self.inputs.append((array, values))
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

    def check(self, result: Any, out: Any, expected: Array | list[Array], op: str = "") -> None:
        expect("the result is the array that was given", out is None or result is out, True)
        if isinstance(expected, list):
            expect("the type of the result", type(result), list)
            for each, wanted in zip(result, expected, strict=True):
                assert_same(self.arrays.read(each), wanted)
        else:
            actual, inexact = self.arrays.read(result), op == "avg" and not self.arrays.divides_last
            if not (inexact and is_near_average(actual, expected, self.n)):
                assert_same(actual, expected)


def allreduce(d: Draw) -> Steps:
    dtype, op = d.reduction()
    inputs = d.each(operands, dtype, d.shape(dtype))
    t = d.place(inputs[d.rank])
    (result,) = yield [d.group.allreduce(t, op)]
    d.check(result, t, reduced(inputs, op), op)


def allreduce_list(d: Draw) -> Steps:
    op = d.pick(["sum", "prod", "min", "max"])
    dtypes = [d.dtype(name for name in OPS if op in OPS[name]) for _ in range(3)]
    inputs = [d.each(operands, dtype, d.shape(dtype)) for dtype in dtypes]
    t = [d.place(each[d.rank]) for each in inputs]
    (result,) = yield [d.group.allreduce(t, op)]
    d.check(result, t, [reduced(each, op) for each in inputs])


def reduce(d: Draw) -> Steps:
    dtype, op = d.reduction()
    inputs = d.each(operands, dtype, d.shape(dtype))
    t = (d.place if d.rank == d.root else d.input)(inputs[d.rank])
    (result,) = yield [d.group.reduce(t, d.root, op=op)]
    d.check(result, t, reduced(inputs, op) if d.rank == d.root else inputs[d.rank], op)


def reduce_scatter(d: Draw) -> Steps:
    dtype, op = d.reduction()
    inputs = d.each(operands, dtype, d.times_n(d.shape(dtype, 1)))
    expected = np.split(reduced(inputs, op), d.n)[d.rank]
    out = d.out(expected)
    (result,) = yield [d.group.reduce_scatter(d.input(inputs[d.rank]), op, out=out)]
    d.check(result, out, expected, op)


def broadcast(d: Draw) -> Steps:
    dtype = d.moved()
    inputs = d.each(noise, dtype, d.shape(dtype))
    t = (d.input if d.rank == d.root else d.place)(inputs[d.rank])
    (result,) = yield [d.group.broadcast(t, d.root)]
    d.check(result, t, inputs[d.root])


def broadcast_list(d: Draw) -> Steps:
    inputs = [d.each(noise, dtype, d.shape(dtype)) for dtype in (d.moved(), d.moved(), d.moved())]
    t = [(d.input if d.rank == d.root else d.place)(each[d.rank]) for each in inputs]
    (result,) = yield [d.group.broadcast(t, d.root)]
    d.check(result, t, [each[d.root] for each in inputs])


def _gathering(d: Draw) -> tuple[Any, Any, bool, Array | list[Array]]:
    dtype = d.moved()
    inputs = d.each(noise, dtype, d.shape(dtype))
    form = d.own.integers(3)
    if form == 0 and (out := d.outs(inputs)):
        return d.input(inputs[d.rank]), out, False, inputs
    concat = bool(form == 1 and inputs[0].shape)
    expected = np.concatenate(inputs) if concat else np.stack(inputs)
    return d.input(inputs[d.rank]), d.out(expected), concat, expected


def allgather(d: Draw) -> Steps:
    t, out, concat, expected = _gathering(d)
    (result,) = yield [d.group.allgather(t, out=out, concat=concat)]
    d.check(result, out, expected)


def gather(d: Draw) -> Steps:
    t, out, concat, expected = _gathering(d)
    if d.rank == d.root:
        (result,) = yield [d.group.gather(t, d.root, out=out, concat=concat)]
        d.check(result, out, expected)
    else:
        expect("the result off the root", (yield [d.group.gather(t, d.root)]), [None])


def allgatherv(d: Draw) -> Steps:
    inputs = d.ragged(d.moved())
    (result,) = yield [d.group.allgatherv(d.input(inputs[d.rank]))]
    d.check(result, None, inputs)


def scatter(d: Draw) -> Steps:
    dtype = d.moved()
    whole = noise(d.shared, dtype, d.times_n(d.shape(dtype, 1)))
    expected = np.split(whole, d.n)[d.rank]
    t, out = d.input(whole) if d.rank == d.root else None, d.out(expected)
    (result,) = yield [d.group.scatter(t, d.root, out=out)]
    d.check(result, out, expected)


def scatter_list(d: Draw) -> Steps:
    parts = [noise(d.shared, dtype, d.shape(dtype)) for dtype in (d.moved() for _ in range(d.n))]
    t, out = list(map(d.input, parts)) if d.rank == d.root else None, d.out(parts[d.rank])
    (result,) = yield [d.group.scatter(t, d.root, out=out)]
    d.check(result, out, parts[d.rank])


def alltoall(d: Draw) -> Steps:
    dtype = d.moved()
    inputs = d.each(noise, dtype, d.times_n(d.shape(dtype, 1)))
    expected = np.concatenate([np.split(each, d.n)[d.rank] for each in inputs])
    out = d.out(expected)
    (result,) = yield [d.group.alltoall(d.input(inputs[d.rank]), out=out)]
    d.check(result, out, expected)


def alltoall_list(d: Draw) -> Steps:
    dtype = d.moved()
    inputs = [d.ragged(dtype) for _ in range(d.n)]
    expected = [each[d.rank] for each in inputs]
    out = d.outs(expected)
    (result,) = yield [d.group.alltoall(list(map(d.input, inputs[d.rank])), out=out)]
    d.check(result, out, expected)


def send(d: Draw) -> Steps:
    dtype = d.moved()
    inputs = d.each(noise, dtype, d.shape(dtype))
    dst, src = (d.rank + d.root) % d.n, (d.rank - d.root) % d.n
    out = d.out(inputs[src])
    sent, result = yield [d.group.send(d.input(inputs[d.rank]), dst), d.group.recv(src, out=out)]
    expect("the result of a send", sent, None)
    d.check(result, out, inputs[src])


def objects(d: Draw) -> Steps:
    inputs = [d.ragged(d.moved()) for _ in range(d.n)]
    mine = list(map(d.input, inputs[d.rank]))
    everyone, roots, _, previous = yield [
        d.group.allgather_object(mine),
        d.group.broadcast_object(mine if d.rank == d.root else None, d.root),
        d.group.send_object(mine, (d.rank + 1) % d.n),
        d.group.recv_object((d.rank - 1) % d.n),
    ]
    for result, expected in zip(everyone, inputs, strict=True):
        d.check(result, None, expected)
    d.check(roots, None, inputs[d.root])
    d.check(previous, None, inputs[d.rank - 1])


REDUCTIONS: list[Case] = [allreduce, reduce, reduce_scatter]
MOVES: list[Case] = [broadcast, broadcast_list, allgather, gather, allgatherv, scatter]
MOVES += [scatter_list, alltoall, alltoall_list, send, objects]
CASES: list[Case] = [*REDUCTIONS, allreduce_list, *MOVES]


def compare(
    groups: Sequence[Group],
    arrays: Arrays,
    case: Case,
    seed: int,
    patience: float | None = None,
    **fixed: Any,
) -> None:
    """Run one case on the ranks that this process holds."""
    draws = [Draw(group, arrays, seed, **fixed) for group in groups]
    runs = list(map(case, draws))
    started = [next(run) for run in runs]
    for draw, run, futures in zip(draws, runs, started, strict=True):
        with suppress(StopIteration):
            run.send([future.wait(patience) for future in futures])
        for placed in draw.placed:
            placed.assert_neighbours_untouched()
        for array, values in draw.inputs:
            assert_same(arrays.read(array), values, "an input, afterwards")
