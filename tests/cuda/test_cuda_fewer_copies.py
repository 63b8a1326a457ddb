"""Calls that stay on the GPU: min and max, collectives in place, and the buckets of a list."""

import itertools
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
import simulator
from pair_rig import PATIENCE, download, in_one_process, pair, together, upload

import aiocoll
from aiocoll.lowlevel import NativeOp

_ROWS = [1, np.nan, -np.nan, np.nan, np.inf, -np.inf], [2, 5, -np.inf, np.nan, -np.inf, -3]
_FLOATS = np.float16, ml_dtypes.bfloat16, np.float32, np.float64


@contextmanager
def counting(name):
    """Yields a list, which then has the number of calls and the NCCL launches of the block."""
    seen, calls, kernels = [], simulator.calls(name), len(simulator.kernels())
    yield seen
    seen += simulator.calls(name) - calls, simulator.kernels()[kernels:]


def _check_min_and_max(groups, put, dtype, op):
    rows = np.array(_ROWS).astype(dtype)
    with np.errstate(invalid="ignore"):
        wanted = getattr(np, op)(rows.astype(float), axis=0)

    def check(array, expected=wanted):
        np.testing.assert_array_equal(download(array).astype(float), expected)

    totals = together(groups, lambda g: g.allreduce(put(rows[g.rank], g.rank), op))
    check(totals[0])
    assert download(totals[0]).tobytes() == download(totals[1]).tobytes()
    other, root = together(groups, lambda g: g.reduce(put(rows[g.rank], g.rank), 1, op=op))
    check(root)
    assert download(other).tobytes() == rows[0].tobytes()
    outs = [put(rows[rank, :3], rank) for rank in range(2)]
    together(groups, lambda g: g.reduce_scatter(put(rows[g.rank], g.rank), op, out=outs[g.rank]))
    check(outs[0], wanted[:3]), check(outs[1], wanted[3:])
    lists = [[put(rows[rank, :2], rank), put(rows[rank, 2:], rank)] for rank in range(2)]
    for head, tail in together(groups, lambda g: g.allreduce(lists[g.rank], op)):
        check(head, wanted[:2]), check(tail, wanted[2:])


def min_and_max_keep_a_nan_and_stay_on_the_gpu(patch):
    def put(values, rank):
        return upload(values, rank, ("cupy", "torch")[rank])

    with pair() as groups:
        for dtype, op in zip(_FLOATS, itertools.cycle(["min", "max"])):
            _check_min_and_max(groups, put, dtype, op)
        assert simulator.pinned_bytes() == 0, "something went through the host"

        arrays = [put(np.array(_ROWS[rank], "f4"), rank) for rank in range(2)]
        with counting("cuMemcpyAsync") as seen:
            together(groups, lambda group: group.allreduce(arrays[group.rank], NativeOp.MAX))
        assert seen == [0, [["allreduce(6 float32, max)"]] * 2]
        assert download(arrays[0])[:2].tolist() == [2, 5]

        # Integers, and floats on the host, have nothing but the usual one.
        lists = [[put([rank], rank), put([1.0 + rank], rank)] for rank in range(2)]
        together(groups, lambda group: group.allreduce(lists[group.rank], NativeOp.MIN))
        assert [each.tolist() for each in lists[1]] == [[0], [1]]
        on_host = together(groups, lambda g: g.allreduce(np.array(_ROWS[g.rank]), NativeOp.MAX))
        assert np.isnan(on_host[1][1])

        for future in (
            groups[0].allreduce(arrays[0], NativeOp.MAX),
            groups[1].allreduce(arrays[1], "max"),
        ):
            with pytest.raises(aiocoll.MismatchError):
                future.wait(PATIENCE)


def a_rank_without_kernels_gets_the_same_bits(patch):
    import cupy

    from aiocoll._cuda import nans

    def put(values, rank):
        return upload(values, rank, ("cupy", "torch")[rank])

    patch.delattr(cupy, "isnan")
    patch.setattr(nans, "_works", {})
    patch.setattr(nans, "SLAB_BYTES", 32)
    with pair() as groups:
        for dtype, op in zip(_FLOATS, itertools.cycle(["max", "min"])):
            _check_min_and_max(groups, put, dtype, op)
    assert simulator.pinned_bytes()


def in_place_makes_no_copy(patch, backend="nccl", declared=True):
    import cupy
    from aiocoll_nccl import NcclBackend

    launch = NcclBackend.launch

    def strict_launch(self, calls):
        for call in calls:
            for a, b in itertools.product(call.inputs, call.outputs):
                assert not np.shares_memory(a.array.layout, b.array.layout)
        launch(self, calls)

    if not declared:  # As a plugin that was written before there was such a thing.
        patch.delattr(NcclBackend, "in_place")
        patch.setattr(NcclBackend, "launch", strict_launch)
    with pair(backend) as groups:
        wholes = [upload(np.arange(8.0) + 10 * rank, rank) for rank in range(2)]
        shares = [whole[4 * rank : 4 * rank + 4] for rank, whole in enumerate(wholes)]
        with counting("cuMemcpyAsync") as seen:
            together(groups, lambda g: g.reduce_scatter(wholes[g.rank], out=shares[g.rank]))
            assert wholes[0].tolist() == [10, 12, 14, 16, 4, 5, 6, 7]
            assert wholes[1].tolist() == [10, 11, 12, 13, 18, 20, 22, 24]
            together(groups, lambda g: g.allgather(shares[g.rank], out=wholes[g.rank], concat=True))
            assert wholes[0].tolist() == wholes[1].tolist() == list(range(10, 26, 2))
        if backend != "nccl" or not declared:
            return
        assert seen[0] == 0

        def no_copy(*_, **__):
            raise AssertionError("it was copied")

        empty = cupy.empty
        patch.setattr(cupy, "empty", no_copy)
        with simulator.held(device=0):  # So the calls cannot end.
            futures = [g.reduce_scatter(wholes[g.rank], out=shares[g.rank]) for g in groups]
            futures += [
                g.allgather(shares[g.rank], out=wholes[g.rank], concat=True) for g in groups
            ]
            for future in futures[::2]:
                future.on_stream(0).wait(PATIENCE)
                assert not future.done()
        for future in futures:
            future.wait(PATIENCE)
        assert wholes[0].tolist() == wholes[1].tolist() == list(range(20, 52, 4))

        # Any other overlap needs a copy.
        patch.setattr(cupy, "empty", empty)
        together(
            groups, lambda g: g.allgather(wholes[g.rank][2:6], out=wholes[g.rank], concat=True)
        )
        assert wholes[1].tolist() == [28, 32, 36, 40] * 2


def in_place_when_staged(patch):
    in_place_makes_no_copy(patch, "shm")


def an_engine_that_does_not_ask_for_it_sees_no_overlap(patch):
    in_place_makes_no_copy(patch, declared=False)


def the_small_arrays_of_a_list_travel_as_buckets(patch):
    from aiocoll._cuda import workspace

    sizes = [(3, "f4")] * 10 + [(2**17, "f4"), (0, "f4"), (2, "i8"), (5, "i8")]

    def run(call, factors):
        lists = [[upload(np.arange(n, dtype=d) * (r + 1), r) for n, d in sizes] for r in range(2)]
        with counting("ncclGroupEnd") as seen:
            together(groups, lambda group: call(group, lists[group.rank]))
        for arrays, factor in zip(lists, factors, strict=True):
            for array in arrays:
                assert (download(array) == np.arange(array.size) * factor).all()
        return [sorted(each) for each in seen[1]]

    with pair() as groups:
        parts = "131072 float32", "30 float32", "7 int64"
        one_launch = [f"allreduce({part}, sum)" for part in parts]
        assert run(lambda g, t: g.allreduce(t), [3, 3]) == [one_launch] * 2
        assert list(map(len, run(lambda g, t: g.reduce(t, 1), [1, 3]))) == [3, 3]
        assert list(map(len, run(lambda g, t: g.broadcast(t, 1), [2, 2]))) == [2, 2]
        patch.setattr(workspace, "_BATCH_BYTES", 1)  # Launches take turns with the same memory.
        assert len(run(lambda g, t: g.allreduce(t), [3, 3])) == 4


test_fewer_copies = in_one_process(
    min_and_max_keep_a_nan_and_stay_on_the_gpu,
    a_rank_without_kernels_gets_the_same_bits,
    in_place_makes_no_copy,
    in_place_when_staged,
    an_engine_that_does_not_ask_for_it_sees_no_overlap,
    the_small_arrays_of_a_list_travel_as_buckets,
)
