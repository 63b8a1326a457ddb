"""Every operation, through the public API, on engines that have little and on one that has much."""

import functools
import random

import ml_dtypes
import numpy as np
import pytest
from internals.limits import limit
from internals.reference import UFUNCS
from third_party import install

import aiocoll
from aiocoll.testing import local_groups

pytestmark = [
    pytest.mark.usefixtures("engines"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]

CHUNK_BYTES = limit("chunk_bytes")
ORDERED = ["sum", "prod", "min", "max"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
CASES = [
    *((dtype, op) for dtype in ["bool", *INTEGERS] for op in [*ORDERED, "and", "or", "xor"]),
    *((d, op) for d in ["float16", "bfloat16", "float32", "float64"] for op in [*ORDERED, "avg"]),
    *((dtype, op) for dtype in ["complex64", "complex128"] for op in ["sum", "avg"]),
]


@pytest.fixture(
    params=[*(("strict", size) for size in (1, 2, 3, 4)), ("native", 1), ("native", 3)],
    ids=lambda param: "{}-{}".format(*param),
)
def groups(request, engines):
    backend, size = request.param
    with local_groups(size, backend=backend) as groups:
        yield groups


def on_each(groups, start):
    return [future.wait(30) for future in [start(group, group.rank) for group in groups]]


def sample(dtype, count, seed):
    rng = np.random.default_rng(seed)
    if dtype == "bool":
        return rng.random(count) < 0.6
    if "int" in dtype:
        return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype).copy()
    if "complex" in dtype:
        return (rng.normal(size=count) + 1j * rng.normal(size=count)).astype(dtype)
    values = rng.normal(size=count) * 100
    odd = rng.random(count) < 0.2
    values[odd] = rng.choice([np.nan, np.inf, -np.inf, 60000.0], odd.sum())
    return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def reduced(arrays, op):
    dtype = arrays[0].dtype
    rows = [each.astype("f4") for each in arrays] if "float16" in dtype.name else arrays
    with np.errstate(all="ignore"):
        total = functools.reduce(UFUNCS[op], rows)
        if op == "avg":
            total = (total.view(total.real.dtype) / len(arrays)).view(total.dtype)
        return total.astype(dtype)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float16" in actual.dtype.name:
        actual, expected = actual.astype("f4"), expected.astype("f4")
    assert np.array_equal(actual, expected, equal_nan=True)


def check_reductions(groups, dtype, op, count):
    size, root = len(groups), len(groups) - 1
    inputs = [sample(dtype, count, rank) for rank in range(size)]
    expected = reduced(inputs, op)
    results = on_each(groups, lambda g, r: g.allreduce(inputs[r].copy(), op))
    assert_same(results[0], expected)
    assert len({each.tobytes() for each in results}) == 1
    results = on_each(groups, lambda g, r: g.reduce(inputs[r].copy(), root, op=op))
    for rank, result in enumerate(results):
        assert_same(result, expected if rank == root else inputs[rank])
    even = count - count % size
    results = on_each(groups, lambda g, r: g.reduce_scatter(inputs[r][:even], op))
    assert_same(np.concatenate(results), expected[:even])


def test_every_reduction(groups):
    for dtype, op in CASES:
        check_reductions(groups, dtype, op, 37)


@pytest.mark.parametrize(
    ("dtype", "op", "count"),
    [
        ("float32", "sum", 0),
        ("int16", "max", 1),
        ("bfloat16", "avg", 100_003),
        ("float64", "max", CHUNK_BYTES // 8 + 1003),
    ],
)
def test_reductions_of_any_size(groups, dtype, op, count):
    check_reductions(groups, dtype, op, count)


def test_fused_arrays(groups):
    size = len(groups)
    layout = [("float32", 3), ("float16", 0), ("float32", 200_000), ("complex64", 5)]
    layout += [("float16", 7), *[("float64", 50_000)] * 12]
    inputs = [[sample(*each, seed=[r, i]) for i, each in enumerate(layout)] for r in range(size)]
    for result in on_each(groups, lambda g, r: g.allreduce([a.copy() for a in inputs[r]], "avg")):
        for actual, *arrays in zip(result, *inputs, strict=True):
            assert_same(actual, reduced(arrays, "avg"))
    for result in on_each(groups, lambda g, r: g.broadcast(inputs[r], size - 1)):
        for actual, expected in zip(result, inputs[-1], strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("count", [0, 5, 300_000])
def test_moves(groups, count):
    size = len(groups)
    inputs = [sample("int16", size * count, rank) for rank in range(size)]
    stacked = np.stack(inputs)
    blocks = stacked.reshape(size, size, count)

    def out(rank):  # Ranks need not lay their outputs out alike.
        return [np.empty_like(each) for each in inputs] if rank == 1 else None

    on_each(groups, lambda g, r: g.barrier())
    for outs in (lambda rank: None, out):
        for result in on_each(groups, lambda g, r, outs=outs: g.allgather(inputs[r], out=outs(r))):
            assert_same(np.array(result), stacked)
    for root in range(size):
        for result in on_each(groups, lambda g, r, root=root: g.broadcast(inputs[r].copy(), root)):
            assert_same(result, inputs[root])
        results = on_each(groups, lambda g, r, root=root: g.gather(inputs[r], root, out=out(r)))
        assert_same(np.array(results[root]), stacked)
        results = on_each(groups, lambda g, r, root=root: g.scatter(inputs[r], root))
        assert_same(np.stack(results), blocks[root])
    for rank, result in enumerate(on_each(groups, lambda g, r: g.alltoall(inputs[r]))):
        assert_same(result, blocks[:, rank].ravel())
    for result in on_each(groups, lambda g, r: g.allgatherv(inputs[r][: r * count])):
        for rank, actual in enumerate(result):
            assert_same(actual, inputs[rank][: rank * count])
    results = on_each(groups, lambda g, r: g.alltoall([inputs[r][: r + p] for p in range(size)]))
    for rank, result in enumerate(results):
        for peer, actual in enumerate(result):
            assert_same(actual, inputs[peer][: rank + peer])


@pytest.mark.parametrize("count", [0, 5, CHUNK_BYTES + 1])
def test_messages_around_a_ring(groups, count):
    size = len(groups)
    inputs = [sample("uint8", count, rank) for rank in range(size)]
    futures = []
    for g, t in zip(groups, inputs, strict=True):
        right, left = (g.rank + 1) % size, (g.rank - 1) % size
        sends = g.send(t, right, tag=1), g.send(t, right, tag=2), g.send_object([t, "x", t], right)
        receives = g.recv_object(left), g.recv(None, tag=2), g.recv(left, tag=1, out=t * 0)
        futures.append((*receives, *sends))
    for rank, started in enumerate(futures):
        (first, text, second), anyone, given, *_ = (each.wait(30) for each in started)
        assert (text, started[1].source) == ("x", (rank - 1) % size)
        for actual in (first, second, anyone, given):
            assert_same(actual, inputs[rank - 1])


def test_operations_of_several_steps_overlap_others(groups):
    size = len(groups)
    futures = [
        [
            (g.allgather_object([np.full(i, g.rank)]), g.allreduce(np.full(3, i, "f4")))
            for i in range(20)
        ]
        for g in groups
    ]
    for started in futures:
        for i, (objects, total) in enumerate(started):
            assert [each[0].tolist() for each in objects.wait(30)] == [[r] * i for r in range(size)]
            assert total.wait(30).tolist() == [i * size] * 3


@pytest.mark.parametrize("backend", ["socket", "native"])
def test_keys_in_any_order(backend):
    with local_groups(3, backend=backend) as groups:
        futures = [
            (key, group.allreduce(np.full(2, key, "i4"), key=key))
            for group in groups
            for key in random.Random(group.rank).sample(range(600), 600)
        ]
        assert all(future.wait(30).tolist() == [3 * key] * 2 for key, future in futures)


def test_a_native_collective_gets_the_users_memory(engines):
    with local_groups(2, backend="native") as groups:
        engines[0].seen.clear()
        arrays = [np.ones(1000, "f4") for _ in groups]
        on_each(groups, lambda g, r: g.allreduce(arrays[r]))
        assert engines[0].seen == [("allreduce", [(arrays[0].ctypes.data, 4000)])]


def test_small_fused_arrays_share_one_call(engines):
    with local_groups(2, backend="native") as groups:
        engines[0].seen.clear()
        on_each(groups, lambda g, r: g.allreduce([np.ones(10, "f4") for _ in range(1000)]))
        assert [kind for kind, _ in engines[0].seen] == ["allreduce"]


def test_a_message_passes_a_collective_that_waits():
    with local_groups(2, backend="native") as (first, second):
        waiting = first.allreduce(np.ones(1, "f4"))
        first.send_object("hello", 1)
        assert second.recv_object(0).wait(30) == "hello"
        assert second.allreduce(np.ones(1, "f4")).wait(30) == waiting.wait(30) == 2


def test_a_lone_rank_needs_no_plugin(monkeypatch, tmp_path):
    # A name that two packages claim goes to neither.
    install(monkeypatch, tmp_path / "rival", **dict.fromkeys(aiocoll.backends(), "rival:Backend"))
    with local_groups(1) as groups:
        assert groups[0].backends == {"cpu": "solo"}
        check_reductions(groups, "float16", "avg", 9)
        test_moves(groups, 5)
        test_messages_around_a_ring(groups, 5)
