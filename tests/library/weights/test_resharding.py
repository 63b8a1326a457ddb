"""Bucketing, packing and unpacking of NumPy arrays."""

import math
import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from resharding_rig import Resharding
from sync_rig import assert_same

from aiocoll.weights import Shard, _replicated
from aiocoll.weights._boxes import Box
from aiocoll.weights._bucketing import make_bucketing
from aiocoll.weights._layout import Block, Entry, encode
from aiocoll.weights._unpacking import Assembly

BF16 = ml_dtypes.bfloat16
FLOATS = [np.float16, BF16, np.float32, np.float64]
OTHERS = [("?", "?"), ("i8", "i8"), ("u1", "i4"), ("c16", "c8"), (ml_dtypes.float8_e5m2,) * 2]
KIB = 1 << 10


def tiling(rng, shape, count):
    """Irregular blocks that make up the tensor, some of them empty."""
    blocks = [[(0, length) for length in shape]]
    while shape and len(blocks) < count:
        block, dim = blocks.pop(rng.randrange(len(blocks))), rng.randrange(len(shape))
        (low, high), middle = block[dim], rng.randint(*block[dim])
        blocks += [[*block[:dim], p, *block[dim + 1 :]] for p in ((low, middle), (middle, high))]
    return blocks


def scatter(rng, states, name, whole):
    blocks = tiling(rng, whole.shape, rng.randint(1, len(states)))
    for number, state in enumerate(rng.sample(states, len(states))):
        if number >= len(blocks) and rng.random() < 0.2:
            continue
        block = blocks[number] if number < len(blocks) else rng.choice(blocks)
        array = whole[(*(slice(*each) for each in block), ...)]
        array = rng.choice([array, array.copy(), array.copy("F")])
        is_plain = array.shape == whole.shape and rng.random() < 0.5
        state[name] = array if is_plain else Shard(array, whole.shape, [low for low, _ in block])


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_between_random_layouts(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    for _ in range(20):
        states, likes = ([{} for _ in range(rng.randint(1, 6))] for _ in range(2))
        needed = 0
        for name in map(str, range(rng.randint(1, 6))):
            shape = [rng.choice([0, 1, 2, 3, 5, 7, 8, 9, 16]) for _ in range(rng.randint(0, 3))]
            source, target = rng.choice([rng.choices(FLOATS, k=2), rng.choice(OTHERS)])
            whole = np.asarray(numbers.uniform(-50, 150, shape).clip(0), "f4").astype(source)
            middle = "f4" if source in FLOATS else source
            scatter(rng, states, name, whole)
            scatter(rng, likes, name, whole.astype(middle).astype(target))
            needed += whole.size * min(whole.itemsize, np.dtype(target).itemsize)
        bucket_bytes = rng.choice([100, 256, 1000, 64 * KIB])
        job = Resharding(states, likes, bucket_bytes)
        assert job.sent() == needed
        assert all(0 < bucket.nbytes <= bucket_bytes for bucket in job.bucketing.buckets)
        assert job.bucketing == make_bucketing(job.sources, job.targets, bucket_bytes)
        for rank, like in enumerate(likes):
            update, streamed = job.update(rank, rng.random() < 0.7), list(job.stream(rank))
            assert list(update) == list(like)
            assert sorted(name for name, _ in streamed) == list(like)
            for name, value in [*update.items(), *streamed]:
                assert_same(value, like[name])


def rows(whole, count):
    parts = np.array_split(whole, count)
    starts = np.cumsum([0, *map(len, parts)])
    zeros = [0] * (whole.ndim - 1)
    return [Shard(part, whole.shape, [starts[i], *zeros]) for i, part in enumerate(parts)]


def by_rank(**values):
    return [dict(zip(values, each, strict=True)) for each in zip(*values.values(), strict=True)]


def test_a_rank_gets_only_what_it_keeps_and_shared_bytes_leave_once():
    big, norm = np.zeros((64, 64), "f4"), np.zeros(64, "f4")
    job = Resharding([{"big": big, "norm": norm}], by_rank(big=rows(big, 2), norm=[norm] * 2))
    assert [(each.destinations, each.nbytes) for each in job.bucketing.buckets] == [
        ((0,), big.nbytes // 2),
        ((1,), big.nbytes // 2),
        ((0, 1), norm.nbytes),
    ]


def test_replicated_sources_share_the_load():
    state = {str(n): np.zeros(n * 50, "u1") for n in range(100)}
    job = Resharding([state] * 3, [state], 4 * KIB)
    assert all(abs(job.sent(rank) - job.sent() / 3) < 8 * KIB for rank in range(3))


def test_sources_take_turns_in_a_large_tensor():
    whole = np.zeros((8, KIB), "u1")
    job = Resharding(by_rank(w=rows(whole, 2)), [{"w": whole}], KIB)
    assert [each.source for each in job.bucketing.buckets] == [0, 1] * 4


def test_bucketing_does_not_try_every_pair_of_shards(monkeypatch):
    tries, common = [], Box.common
    monkeypatch.setattr(Box, "common", lambda *boxes: tries.append(1) or common(*boxes))
    whole = np.zeros((3000, 2), "u1")
    Resharding(by_rank(w=rows(whole, 256)), by_rank(w=rows(whole, 255)), KIB)
    assert len(tries) < 3 * 256 * 3 * math.log2(256)


def test_a_stream_is_in_order_and_needs_little_memory():
    big, small = np.ones((256, 256), "f4"), np.ones(16, "f4")
    like, states = {}, [{}, {}]
    for n in range(60):
        like |= {f"w{n}": big.astype(BF16), f"e{n}": np.ones(0)}
        # Its first row comes from a rank that sends little else.
        states[0] |= {f"w{n}": Shard(big[:1], big.shape, (0, 0)), f"e{n}": np.ones(0)}
        states[1][f"w{n}"] = Shard(big[1:], big.shape, (1, 0))
        like[f"b{n}"], states[0][f"b{n}"] = small.copy(), small.copy()
    job = Resharding([dict(reversed(each.items())) for each in states], [like], 32 * KIB)
    tracemalloc.start()
    try:
        names = [name for name, _ in job.stream()]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert names == list(like)
    assert peak < 6 * like["w0"].nbytes


def test_buckets_are_sent_and_received_where_they_lie():
    state = {str(n): np.full(size, n, "f4") for n, size in enumerate([3, 5000, 7, 100, 33])}
    job = Resharding([state], [state], 4 * KIB)
    assembly = Assembly(job.templates[0], job.bucketing, 0)
    large = [each for each in job.bucketing.buckets if each.nbytes > 2 * KIB]
    assert len(large) == 5
    assert all(np.shares_memory(job.pack(each), state["1"]) for each in large)
    assert all(assembly.place(each) is not None for each in job.bucketing.buckets)


def test_memory_is_used_again_only_when_nothing_refers_to_it():
    state = {"w": np.ones(1000, "f4")}
    job = Resharding([state], [state])
    kept = job.update()["w"][10:]
    address = kept.ctypes.data
    state["w"][:] = 2
    later = [job.update() for _ in range(3)]
    assert (kept == 1).all() and (later[-1]["w"] == 2).all()
    del kept
    assert job.update()["w"][10:].ctypes.data == address


def test_an_update_that_lacks_a_bucket_cannot_be_finished():
    job = Resharding([{"w": np.ones(3)}], [{"w": np.ones(3)}])
    with pytest.raises(RuntimeError, match="lacks a part of 'w'"):
        Assembly(job.templates[0], job.bucketing, 0).finish()


def test_tied_weights_travel_once_also_with_an_empty_shard():
    whole = np.arange(8.0).reshape(2, 4)
    states = by_rank(embed=rows(whole, 3), head=rows(whole, 3))
    like = np.empty((2, 4))
    job = Resharding(states, [{"embed": like, "head": like[:]}])
    update = job.update()
    assert job.sent() == whole.nbytes and update["embed"] is update["head"]
    assert_same(update["head"], whole)


def layout_of(start=(0,), stop=(4,), shift=(0,), shape=(4,), dtype="float64", copies=1):
    return encode([Entry("w", dtype, shape, (Block(Box(start, stop), shift),), "w")] * copies)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (layout_of()[:-3], ""),
        (b"\x91\x01", ""),
        (layout_of(start=(2,), stop=(6,)), "'w'"),
        (layout_of(start=(-1,), stop=(3,), shift=(1,)), "'w'"),
        (layout_of(start=(4,), stop=(0,)), "'w'"),
        (layout_of(stop=(4, 1)), "'w'"),
        (layout_of(shift=(-2,)), "'w'"),
        (layout_of(dtype="object"), "'w'"),
        (layout_of(copies=2), "'w'"),
        (encode([Entry("w", "float64", (-4,), (), "w")]), "'w'"),
    ],
    ids=range(10),
)
def test_a_damaged_layout(layout, message):
    assert make_bucketing([layout_of()], [layout_of()]).buckets
    with pytest.raises(ValueError, match=f"publisher's rank 0 is damaged: .*{message}"):
        make_bucketing([layout], [layout_of()])
    with pytest.raises(ValueError, match=f"subscriber's rank 0 is damaged: .*{message}"):
        make_bucketing([layout_of()], [layout])


def test_a_float_that_is_held_as_an_integer_has_one_zero_and_one_nan():
    bits = _replicated._canonical(np.arange(2**16, dtype="u2"), "bfloat16")
    values = (np.arange(2**16, dtype="u4") << 16).view("f4")
    assert len(np.unique(bits)) == len(np.unique(values[~np.isnan(values)])) + 1
