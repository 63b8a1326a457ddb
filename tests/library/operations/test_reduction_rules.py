from pathlib import Path

import numpy as np
import pytest
from internals.reference import FLOATS, INTEGERS, assert_same, dtype_of
from operations_helpers import on_an_engine_too
from waiting import results

import aiocoll

both_sizes = pytest.mark.parametrize("repeats", [1, 40_001])


def allreduce(groups, rows, dtype, op, repeats=1):
    """The result for one row a rank, after a check that all ranks and repeats have it."""
    arrays = [np.tile(np.array(row, dtype_of(dtype)), repeats) for row in rows]
    results(group.allreduce(array, op) for group, array in zip(groups, arrays, strict=True))
    first = arrays[0][: len(rows[0])]
    for array in arrays:
        assert_same(array, np.tile(first, repeats))
    return first


@both_sizes
@on_an_engine_too
def test_bool_rules(ranks, repeats):
    groups = ranks(3)
    rows = [[0, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 1]]
    some, every = [0, 1, 1, 1], [0, 0, 0, 1]
    expected = {"sum": some, "max": some, "or": some, "prod": every, "min": every, "and": every}
    for op, row in (expected | {"xor": [0, 1, 0, 1]}).items():
        assert allreduce(groups, rows, "bool", op, repeats).view(np.uint8).tolist() == row


@on_an_engine_too
def test_integers_wrap_and_keep_their_sign(ranks):
    groups = ranks(2)
    for dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        assert allreduce(groups, [[high], [1]], dtype, "sum") == [low]
        assert allreduce(groups, [[high], [high]], dtype, "prod") == [1]
        assert allreduce(groups, [[high], [low]], dtype, "min") == [low]
        assert allreduce(groups, [[high], [low]], dtype, "max") == [high]


@both_sizes
@pytest.mark.parametrize(("dtype", "large"), [("float16", 2048), ("bfloat16", 256)])
@on_an_engine_too
def test_16_bit_floats_are_summed_in_float32(ranks, dtype, large, repeats):
    # In 16 bits, large + 1 is large.
    rows = np.where(np.eye(5), large, 1)
    assert allreduce(ranks(5), rows, dtype, "sum", repeats).tolist() == [large + 4] * 5


@both_sizes
@on_an_engine_too
def test_float16_does_not_overflow_on_the_way(ranks, repeats):
    groups = ranks(3)
    assert allreduce(groups, [[60000]] * 3, "float16", "avg", repeats) == [60000]
    assert allreduce(groups, [[60000], [60000], [-60000]], "float16", "sum", repeats) == [60000]
    assert allreduce(groups, [[60000]] * 3, "float16", "sum", repeats) == [np.inf]


@both_sizes
@pytest.mark.parametrize("dtype", FLOATS)
@on_an_engine_too
def test_nan_on_any_rank_wins(ranks, dtype, repeats):
    groups = ranks(3)
    rows = np.where(np.eye(3), np.nan, 1)
    for op in "sum", "prod", "min", "max", "avg":
        assert np.isnan(allreduce(groups, rows, dtype, op, repeats).astype(float)).all()


@pytest.mark.parametrize("n", [2, 3, 5])
@on_an_engine_too
def test_all_ranks_get_the_same_bits(ranks, n):
    groups = ranks(n)
    rng = np.random.default_rng(n)
    for size in 5, 1000, 100_003:
        rows = rng.standard_normal((n, size)) * 10.0 ** rng.integers(-3, 3, (n, size))
        rows[:, 0] = [0.0, -0.0, 0.0, -0.0, 0.0][:n]
        for dtype in FLOATS:
            for op in "sum", "prod", "min", "max", "avg":
                allreduce(groups, rows, dtype, op)
        error = abs(allreduce(groups, rows, "float64", "sum") - rows.sum(0))
        assert (error <= n * np.finfo(float).eps * abs(rows).sum(0)).all()


@on_an_engine_too
def test_an_op_is_a_member_or_its_name(ranks):
    groups = ranks(3)
    ops = [aiocoll.ReduceOp.MAX, "max", "MAX"]
    for result in results(g.allreduce(np.array([g.rank]), ops[g.rank]) for g in groups):
        assert result == [2]


@pytest.mark.parametrize(
    ("simd", "flag"), [("portable", ""), ("avx2", "avx2"), ("avx512", "avx512bw")]
)
def test_each_instruction_set(job, backend, simd, flag):
    if backend != "shm" or flag not in Path("/proc/cpuinfo").read_text():
        pytest.skip(f"needs shm and {simd}")
    source = """
        from internals.reference import FLOATS, OPS, assert_same, dtype_of, noise, reduced
        from internals.reference import cases, compare

        for dtype, ops in OPS.items():
            for op in ops:
                for size in 1, 131, 20_003:
                    compare([group], cases.allreduce, size, dtype=dtype, op=op, shape=(size,))

        # Two operands have one order only, so even rounding has to agree with NumPy.
        rng = np.random.default_rng(0)
        np.seterr(all="ignore")
        for dtype in FLOATS:
            inputs = [noise(rng, dtype, (2**16,)) for _ in range(2)]
            if inputs[0].itemsize == 2:
                inputs[0] = np.arange(2**16, dtype=np.uint16).view(dtype_of(dtype))
            for op in OPS[dtype]:
                result = group.allreduce(inputs[group.rank].copy(), op).wait()
                np.testing.assert_array_equal(
                    result.astype(float), reduced(inputs, op).astype(float), f"{dtype} {op}"
                )
                assert_same(*group.allgather(result).wait())
        print("compared")
    """
    assert job(2, source, env={"AIOCOLL_SHM_SIMD": simd}).count("compared") == 2
