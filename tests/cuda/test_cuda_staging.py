"""Staged and composed CUDA calls give the bits that the host gives, in bounded pinned memory."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import simulator
import staging_rig
from components import require
from staging_rig import Partial, in_threads, rig

from aiocoll._core.outcomes import Gone
from aiocoll._cuda import memory, staging
from aiocoll._cuda.memory import Interrupted
from aiocoll._cuda.staging import SLOT_BYTES, StagingError
from aiocoll._cuda.view import DeviceView, layout_at
from aiocoll.backend import Buffer, Call

REDUCTIONS = [
    *(("float32", op) for op in ("sum", "avg", "min")),
    *((ml_dtypes.bfloat16, "avg"), ("float16", "sum"), ("complex64", "avg")),
    *(("int16", "prod"), ("uint64", "xor"), ("bool", "sum")),
]


def sample(dtype, count, rank):
    """Small whole numbers, whose sum is the same in any order."""
    return np.random.default_rng(rank).integers(0, 9, count, "u1").astype(dtype)


def check_reductions(me, dtype, op, count):
    mine, root = sample(dtype, count * me.size, me.rank), me.size - 1
    if op == "min" and count:
        mine[me.rank] = np.nan
    expected = me.group.allreduce(mine.copy(), op).wait(30)
    me.run("allreduce", [buffer := me.put(mine)], op=op)
    assert me.get(buffer) == expected.tobytes()
    me.run("reduce", [buffer := me.put(mine)], op=op, peer=root)
    assert me.get(buffer) == (expected if me.rank == root else mine).tobytes()
    me.run("reduce_scatter", blocks(me, mine), [out := me.blank(count, dtype)], op=op)
    assert me.get(out) == np.split(expected, me.size)[me.rank].tobytes()


def blocks(me, array):
    """Rank 1 has a list where the others have one array."""
    return [me.put(part) for part in np.split(array, me.size if me.rank == 1 else 1)]


def check_moves(me, count):
    size, rank, root = me.size, me.rank, me.size - 1
    table = np.array([sample("u1", size * count, each) for each in range(size)])
    table, room = table.reshape(size, size, count), np.zeros(size * count, "u1")
    me.run("alltoall", blocks(me, table[rank].ravel()), out := blocks(me, room))
    assert me.get(*out) == table[:, rank].tobytes()
    me.run("allgather", [me.put(table[rank, 0])], out := blocks(me, room))
    assert me.get(*out) == table[:, 0].tobytes()
    out = blocks(me, room) if rank == root else []
    me.run("gather", [me.put(table[rank, 0])], out, peer=root)
    assert me.get(*out) == (table[:, 0].tobytes() if out else b"")
    sources = [me.put(row) for row in table[root]] if rank == root else []
    me.run("scatter", sources, [out := me.blank(count, "u1")], peer=root)
    assert me.get(out) == table[root, rank].tobytes()
    fused = [me.put(row) for row in table[rank]]
    me.run("broadcast", *((fused, []) if rank == root else ([], fused)), peer=root)
    assert me.get(*fused) == table[root].tobytes()
    ragged = [table[each, 0, : count * each // size] for each in range(size)]
    out = [me.blank(each.size, "u1") for each in ragged]
    me.run("allgatherv", [me.put(ragged[rank])], out)
    assert me.get(*out) == b"".join(ragged)
    if size > 1 and rank < 2:
        buffer = me.put(table[rank, 0])
        me.run("recv", (), [buffer], peer=0) if rank else me.run("send", [buffer], peer=1)
        assert me.get(buffer) == table[0, 0].tobytes()
    sent, out = me.put(table[rank, 0]), me.blank(count, "u1")
    me.composer.run_to_self(Call("send", [sent]), Call("recv", (), [out]))
    assert me.get(out) == table[rank, 0].tobytes()


def every_operation(backend, engine, size):
    def check(me):
        for count in 0, 7:
            check_moves(me, count)
        for dtype, op in REDUCTIONS:
            check_reductions(me, dtype, op, 5)
        check_reductions(me, "int16", "sum", 0)
        check_moves(me, SLOT_BYTES // 2 + 1)
        check_reductions(me, "float32", "avg", SLOT_BYTES // 8 + 1)

    with rig(size, getattr(staging_rig, engine), backend=backend) as ranks:
        in_threads(ranks, check)


@pytest.mark.parametrize(
    ("backend", "engine", "size"),
    [
        ("shm", "Recording", 3),
        ("gloo", "Recording", 2),
        ("ucc", "Recording", 2),
        ("shm", "Partial", 3),
        ("shm", "Bare", 3),
        ("shm", "completing", 2),
        ("shm", "Partial", 1),
    ],
)
def test_every_operation_gives_what_the_host_gives(simulate, backend, engine, size):
    if backend != "shm":
        require(backend)
    simulate(every_operation, 1, backend, engine, size)


def chunk_edges():
    def check(me):
        for nbytes in SLOT_BYTES - 1, SLOT_BYTES, SLOT_BYTES + 1, memory.SLAB_BYTES + 3:
            # The second array starts at an odd place, and spans a cut.
            rows = [[sample("u1", nbytes - 13, r), sample("f8", 5, r)] for r in range(2)]
            me.run("allreduce", buffers := [me.put(each) for each in rows[me.rank]], op="sum")
            assert me.get(*buffers) == b"".join(a + b for a, b in zip(*rows, strict=True))

    with rig(2) as ranks:
        in_threads(ranks, check)
    return simulator.pinned_bytes()


def test_arrays_are_cut_into_chunks_within_one_slab_for_each_rank(simulate):
    assert simulate(chunk_edges) == [2 * memory.SLAB_BYTES]


def launches():
    staging._MAX_PARTS = 16

    def run(me):
        arrays = [np.ones(count % 3, "f4") for count in range(60)] + [np.ones(2, "i4")]
        me.run("allreduce", buffers := [me.put(each) for each in arrays], op="sum")
        assert me.get(*buffers) == b"".join(each * 3 for each in arrays)
        me.run("alltoall", [me.blank(3, "u1")], [me.blank(3, "u1")])
        launched = list(me.engine.launches)
        me.engine.launch([Call("allreduce", [each], op="sum") for each in buffers if each.count])
        assert me.get(*buffers) == b"".join(each * 9 for each in arrays)
        return launched

    with rig(3, Partial) as ranks:
        return in_threads(ranks, run)


def test_a_fused_list_and_an_exchange_are_one_launch_each(simulate):
    for fused, exchange in simulate(launches)[0]:
        assert fused == ["allreduce"] * 2  # A bucket for each dtype.
        assert sorted(exchange) == ["recv", "recv", "send", "send"]


def add_up(me):
    me.run("allreduce", [buffer := me.put(np.ones(3, "f4"))], op="sum")
    assert me.get(buffer) == np.full(3, 2, "f4").tobytes()


def crowded_pool():
    memory.MAX_SLABS = 2
    for _ in range(2):
        with rig(2, name="a") as a, rig(2, name="b") as b, ThreadPoolExecutor() as threads:
            # One rank of each group holds a slab, and waits for a rank that finds none.
            early = threads.submit(in_threads, [a[0], b[1]], add_up)
            while not all(me.group._dispatcher.native.pending() for me in (a[0], b[1])):
                time.sleep(0.001)
            in_threads([a[1], b[0]], add_up)
            early.result()
    return simulator.pinned_bytes(), simulator.calls("cuMemHostAlloc")


def test_groups_share_a_bounded_pool_and_never_wait_for_it(simulate):
    assert simulate(crowded_pool) == [(2 * memory.SLAB_BYTES, 2)]


def endings():
    with rig(2) as (me, peer):
        # The host backend still has the chunk, so its memory must not be lent again.
        threading.Timer(0.05, me.context.interrupted.set).start()
        with pytest.raises(Interrupted):
            add_up(me)
        gc.collect()
        with pytest.raises(StagingError) as caught:
            threading.Timer(0.05, me.group.abort).start()
            peer.run("recv", (), [peer.blank(1, "u1")], peer=0)
        assert caught.value.outcome == Gone((0,))
        assert simulator.calls("cuMemHostAlloc") == 2
    del caught
    gc.collect()
    with rig(2) as ranks:
        in_threads(ranks, add_up)
        assert simulator.calls("cuMemHostAlloc") == 2
        me = ranks[0]
        buffer = me.blank(1, "f4")
        with simulator.held(me.stream), pytest.raises(Interrupted):
            threading.Timer(0.05, me.context.interrupted.set).start()
            me.run("allreduce", [buffer], op="sum")


def test_waits_end_with_the_group_and_memory_is_lent_again_only_once_it_is_free(simulate):
    simulate(endings)


def test_chunks_cover_more_than_two_gibibytes_exactly():
    nbytes, start = 3 * (2**31 + 5), 2**40
    whole = Buffer(
        DeviceView(layout_at(start, (nbytes,), None, np.dtype("u1")), None, None), "uint8"
    )
    for call in Call("allreduce", [whole], op="sum"), Call("alltoall", [whole], [whole]):
        chunks = list(staging._cut([call], 3))
        at = start
        for part in sorted((p for c in chunks for p in c.inputs[0]), key=lambda p: p.address):
            assert part.address == at
            at += part.nbytes
        assert at == start + nbytes
        for chunk in chunks:
            assert sum(p.nbytes for ps in chunk.inputs + chunk.outputs for p in ps) <= SLOT_BYTES
