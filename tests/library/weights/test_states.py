"""The states that a publisher takes and the ``like``s that fit them, as NumPy arrays."""

import re
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from sync_rig import assert_same, entered, gather, publish_alone, subscribe_alone, synced

import aiocoll
from aiocoll.lowlevel import reserve_address
from aiocoll.testing import local_groups
from aiocoll.weights import Publisher, Shard, Subscriber


def test_ties_on_one_side_only():
    a, b = np.ones(3), np.full(3, 2.0)
    update = synced({"x": a, "y": b}, {"x": a, "y": a})
    assert [update["x"][0], update["y"][0]] == [1, 2]
    update = synced({"x": a, "y": a}, {"x": a, "y": b})
    assert update["y"][0] == 1 and not np.shares_memory(update["x"], update["y"])
    update = synced({"y": b}, {"x": a, "y": a})
    assert update["x"] is update["y"] and update["x"][0] == 2


def test_a_missing_name_is_not_filled_from_one_of_several_tensors():
    a, like = np.ones(3), dict.fromkeys("xyz", np.empty(3))
    with pytest.raises(aiocoll.MismatchError, match="like has 'z', which"):
        synced({"x": a, "y": a + 1}, like)
    assert_same(synced({"x": a, "y": a}, like)["z"], a)


def test_views_of_one_array_are_not_tied():
    square = np.arange(4.0).reshape(2, 2)
    state = {"a": square, "b": square.T, "c": square.view("i8"), "d": square[0], "e": np.int8(3)}
    for name, value in synced(state, state).items():
        assert_same(value, np.asarray(state[name]))


def test_a_single_subscriber_may_keep_a_part_of_the_state():
    state = {"w": np.arange(6), "value_head": np.ones(2)}
    update = synced(state, {"w": Shard(np.empty(2, int), (6,), (3,))})
    assert list(update) == ["w"] and update["w"].array.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"module.w": np.ones(3)}, "like has 'module.w', which .* lacks. Only .* has 'w', 'n'"),
        ({"w": np.ones((3, 1))}, r"'w' has shape \(3, 1\) in the subscriber's like, and \(3,\)"),
        ({"w": np.ones(3, "i8")}, "'w' has dtype int64 in the subscriber's like, and float64"),
        ({"w": np.ones(3, ml_dtypes.float8_e4m3fn)}, "'w' has dtype float8_e4m3fn"),
        ({"n": np.ones(3)}, "'n' has dtype float64"),
        ({"n": np.ones(3, "i4")}, "'n' has dtype int32"),
    ],
)
def test_a_like_that_does_not_fit(like, message):
    with pytest.raises(aiocoll.MismatchError, match=message):
        synced({"w": np.ones(3), "n": np.ones(3, "i8")}, like)


@pytest.fixture(scope="module")
def pair():
    with local_groups(2, "party") as groups:
        yield groups


def block(start, stop, dtype="f4"):
    return Shard(np.ones((stop - start, 2), dtype), (8, 2), (start, 0))


@pytest.mark.parametrize("side", ["publisher", "subscriber"])
@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ([block(0, 5), block(4, 7)], r"overlap: rank 0 has \[0:5, 0:2\], and rank 1 has \[4:7, "),
        ([block(0, 5), block(6, 8)], r"hole: they hold 14 of the 16 .* element \(5, 0\)"),
        ([block(0, 4), block(0, 4)], r"hole: .* element \(4, 0\)"),
        ([block(0, 0), block(8, 8)], r"hole: .* element \(0, 0\)"),
        ([block(0, 4), block(4, 8, "f2")], "float32 .* on rank 0, and float16 .* on rank 1"),
        ([np.ones(3), np.ones(2)], r"\(3,\) on rank 0, and .* \(2,\) on rank 1"),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.anyio
async def test_shards_that_do_not_make_a_tensor(pair, side, shards, message):
    states = [{"w": shard} for shard in shards]
    with reserve_address(None) as address:
        if side == "publisher":
            async with entered(*(Publisher("p", address=address, group=it) for it in pair)) as both:
                errors = await gather(*map(partial(Publisher.publish, version=1), both, states))
        else:
            both = [Subscriber("p", address=address, group=it, like=states[it.rank]) for it in pair]
            errors = await gather(*(each.__aenter__() for each in both))
    for error in errors:
        assert type(error) is ValueError and re.search(f"the {side}'s .*'w'.*{message}", str(error))


@pytest.mark.parametrize(
    "value",
    [None, [1.0], np.array(["a"]), np.array([None]), np.ones(1, ">f4"), np.zeros(1, "i4,i4")],
)
def test_a_value_that_is_no_array_of_numbers(value):
    with pytest.raises(TypeError, match="'w' in the publisher's state"):
        publish_alone({"w": value})
    with pytest.raises(TypeError, match="'w' in the subscriber's like"):
        subscribe_alone({"w": value})


def test_a_state_with_other_values_is_told_what_to_do():
    with pytest.raises(TypeError, match=r"'0._extra_state' in .* type dict, .* Leave it out"):
        publish_alone({"0.weight": np.ones(1), "0._extra_state": {}})


def test_names_of_other_kinds():
    assert list(synced({np.str_("w"): np.ones(1)}, {np.str_("w"): np.ones(1)})) == ["w"]
    with pytest.raises(ValueError, match=r"'.udc80' in the publisher's state"):
        publish_alone({"\udc80": np.ones(1)})


def test_a_shard_whose_array_has_been_resized():
    shard = Shard(np.ones(2), (4,), (2,))
    shard.array.resize(4, refcheck=False)
    with pytest.raises(ValueError, match=r"'w' in the subscriber's like: .* does not lie inside"):
        subscribe_alone({"w": shard})


def test_bad_states_and_shards():
    with pytest.raises(TypeError, match="must map names to arrays"):
        publish_alone([np.ones(1)])
    with pytest.raises(TypeError, match="a name must be a str"):
        subscribe_alone({0: np.ones(1)})
    for shape, offset in [((4,), (3,)), ((4,), (-1,)), ((4, 1), (0, 0)), ((4,), ())]:
        with pytest.raises(ValueError, match="does not lie inside"):
            Shard(np.ones(2), shape, offset)
    with pytest.raises(TypeError, match="offset must hold an integer"):
        Shard(np.ones(2), (4,), 2)
    with pytest.raises(TypeError, match="holds an array"):
        Shard([1, 2], (4,), (0,))
