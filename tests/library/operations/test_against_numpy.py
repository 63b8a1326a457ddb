import anyio
import numpy as np
import pytest
from internals.reference import LAYOUTS, MOVABLE, OPS, assert_same, cases, compare
from operations_helpers import on_an_engine_too
from waiting import results

import aiocoll

every_case = pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 5])
def test_random_shapes_layouts_and_dtypes(ranks, n):
    groups = ranks(n)
    for index, case in enumerate(cases.CASES):
        for seed in range(20):
            compare(groups, case, 100 * index + seed)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(ranks, layout):
    groups = ranks(3)
    for case in cases.CASES:
        # The last is large enough to be packed off the caller's thread.
        for seed, shape in enumerate([(), (0, 3), (4, 3, 2), (190, 181)]):
            compare(groups, case, seed, dtype="float32", layout=layout, shape=shape)


@pytest.mark.parametrize("n", [2, 3])
def test_every_dtype_and_reduction(ranks, n):
    groups = ranks(n)
    for dtype, ops in OPS.items():
        for seed, op in enumerate(ops):
            for case in cases.REDUCTIONS:
                for shape in (67,), (9001,):
                    compare(groups, case, seed, dtype=dtype, op=op, shape=shape, layout="plain")


def test_every_dtype_moves_bit_for_bit(ranks):
    groups = ranks(2)
    for seed, dtype in enumerate(MOVABLE):
        for case in cases.MOVES:
            compare(groups, case, seed, dtype=dtype, shape=(300, 2))


@pytest.mark.parametrize("n", [2, 3])
@every_case
def test_sizes_around_the_inline_limit_and_the_chunks(ranks, case, n):
    groups = ranks(n)
    for edge in 8 * cases.KIB // n, *(cases.KIB << shift for shift in range(3, 9)):
        for size in edge - 1, edge, edge + 1:
            compare(groups, case, size, dtype="uint8", shape=(size,), layout="plain")


@pytest.mark.world_size([2, 3], join=False)
@pytest.mark.usefixtures("forked_ranks")
def test_real_processes(backend):
    with aiocoll.join(backend=backend) as group:
        for index, case in enumerate(cases.CASES):
            for seed in range(8):
                compare([group], case, 5000 + 100 * index + seed)
            compare([group], case, index, dtype="int16", shape=(70_001,))


@on_an_engine_too
def test_broadcast_inputs(ranks):
    groups = ranks(2)
    rows = [np.broadcast_to(np.arange(3.0) + rank, (4, 3)) for rank in range(2)]
    for result in results(g.allgather(rows[g.rank]) for g in groups):
        assert_same(result, np.stack(rows))
    for result in results(g.reduce_scatter(rows[g.rank]) for g in groups):
        assert_same(result, (rows[0] + rows[1])[:2])
    for result in results(g.alltoall(rows[g.rank]) for g in groups):
        assert_same(result, np.concatenate([rows[0][:2], rows[1][:2]]))
    for result in results(g.broadcast(np.zeros((4, 3)) if g.rank else rows[0]) for g in groups):
        assert_same(result, rows[0])


@on_an_engine_too
@pytest.mark.parametrize("width", [2, 150_001])
@pytest.mark.parametrize("shift", [0, 1], ids=["own row", "next row"])
def test_out_may_alias_the_input(ranks, width, shift):
    groups = ranks(3)
    start = np.arange(9 * width).reshape(3, 3, width)
    row = [(rank + shift) % 3 for rank in range(3)]

    def run(call):
        data = start.copy()
        return results(call(g, data[g.rank], data[g.rank, row[g.rank]]) for g in groups)

    gathered = start[range(3), row]
    for result in run(lambda g, whole, part: g.allgather(part, out=whole)):
        assert_same(result, gathered)
    assert_same(run(lambda g, whole, part: g.gather(part, 1, out=whole))[1], gathered)
    for call, expected in [
        (lambda g, whole, part: g.reduce_scatter(whole, out=part[None]), start.sum(0)[:, None]),
        (lambda g, whole, part: g.scatter(list(whole), 2, out=part), start[2]),
        (lambda g, whole, part: g.alltoall(whole, out=whole), start.swapaxes(0, 1)),
        (lambda g, whole, part: g.alltoall(whole, out=whole[::-1]), start.swapaxes(0, 1)),
        (lambda g, whole, part: g.alltoall(list(whole), out=list(whole)), start.swapaxes(0, 1)),
    ]:
        assert_same(np.array(run(call)), expected)


@pytest.mark.anyio
async def test_every_operation_can_be_awaited(ranks):
    finished = []

    async def rank(group):
        r = group.rank
        pair = np.array([r, r + 2])
        assert (await group.allreduce(pair.copy())).tolist() == [1, 5]
        assert (await group.allreduce(np.ones(200_000)[::2])).sum() == 200_000
        assert (await group.reduce(pair.copy(), 1)).tolist() == [[0, 2], [1, 5]][r]
        assert (await group.broadcast(pair.copy(), 1)).tolist() == [1, 3]
        assert (await group.allgather(pair)).tolist() == [[0, 2], [1, 3]]
        assert (await group.gather(pair) is None) == bool(r)
        assert [len(each) for each in await group.allgatherv(pair[r:])] == [2, 1]
        assert (await group.reduce_scatter(pair)).tolist() == [[1], [5]][r]
        assert (await group.scatter(None if r else pair)).tolist() == [2 * r]
        assert (await group.alltoall(pair)).tolist() == [2 * r, 2 * r + 1]
        assert await group.barrier() is None
        assert await group.broadcast_object(r, 1) == 1
        assert await group.allgather_object(r) == [0, 1]
        sends = group.send(pair, 1 - r), group.send_object(r, 1 - r)
        assert (await group.recv(1 - r)).tolist() == [1 - r, 3 - r]
        assert await group.recv_object(1 - r) == 1 - r
        assert [await each for each in sends] == [None, None]
        finished.append(r)

    async with anyio.create_task_group() as tasks:
        for group in ranks(2):
            tasks.start_soon(rank, group)
    assert sorted(finished) == [0, 1]


@on_an_engine_too
def test_operations_in_flight_keep_their_order(ranks):
    groups = ranks(2)

    def start(group):
        # One rank packs on another thread, and its later calls must not overtake that one.
        large = np.ones(200_000)[::2] if group.rank else np.ones(100_000)
        return [
            group.allreduce(large),
            group.allreduce(np.full(100_000, 2.0)),
            group.allgatherv(np.arange(group.rank + 1)),
            group.allgatherv(np.arange(group.rank + 5)),
        ]

    for futures in list(map(start, groups)):
        first, second, short, long = results(futures)
        assert (first == 2).all() and (second == 4).all()
        assert list(map(len, short + long)) == [1, 2, 5, 6]


@on_an_engine_too
def test_keys_pair_operations_of_several_steps_in_any_order(ranks):
    first, second = ranks(2)
    keys = ["a", 1, "1", "", -1]
    ahead = {key: first.allgather_object([np.arange(2), key] * 200, key=key) for key in keys}
    behind = {key: second.allgather_object([np.arange(3), key], key=key) for key in keys[::-1]}
    for key in keys:
        for both in results([ahead[key], behind[key]]):
            assert [(len(each[0]), each[1]) for each in both] == [(2, key), (3, key)]
