import numpy as np
import pytest
from internals.reference import assert_same
from operations_helpers import on_an_engine_too
from waiting import assert_usable, cancel_waits, raised, results

import aiocoll

pytestmark = on_an_engine_too


@pytest.mark.parametrize("size", [0, 1, 300_000])
def test_a_send_is_done_only_once_it_is_taken(ranks, size):
    groups = first, second = ranks(2)
    sent = first.send(np.ones(size), 1)
    assert_usable(groups)
    assert not sent.done()
    assert results([sent, second.recv(0)])[0] is None


def test_tags_are_apart_and_each_is_first_in_first_out(ranks):
    first, second = ranks(2)
    tags = [0, 1, "1", -5, 2**40]
    # Large strided arrays are packed on another thread, and must keep their place.
    sends = [
        first.send(np.full(2 * size, 10 * index + turn)[::2], 1, tag=tag)
        for turn, size in enumerate([50_000, 1, 5000])
        for index, tag in enumerate(tags)
    ]
    for index, tag in reversed(list(enumerate(tags))):
        got = results(second.recv(0, tag=tag) for _ in range(3))
        assert [each[0] for each in got] == [10 * index + turn for turn in range(3)]
    assert results(sends) == [None] * 15


def test_peers_are_apart(ranks):
    groups = ranks(3)
    sends = [groups[rank].send(np.array(rank), 0) for rank in (1, 2)]
    assert results([groups[0].recv(2), groups[0].recv(1), *sends]) == [2, 1, None, None]


@pytest.mark.parametrize("receive_first", [True, False])
def test_any_source(ranks, receive_first):
    sink, *sources = ranks(4)

    def receive():
        return [sink.recv(None) for _ in range(6)]

    receives = receive() if receive_first else None
    sends = [g.send(np.full(g.rank, turn), 0) for turn in range(2) for g in sources]
    receives = receives or receive()
    results(sends + receives)
    for rank in 1, 2, 3:
        got = [each.result().tolist() for each in receives if each.source == rank]
        assert got == [[0] * rank, [1] * rank]


def test_any_source_with_out_and_with_objects(ranks):
    sink, _, source = ranks(3)
    out = np.zeros(2)
    receives = [sink.recv(None, out=out), sink.recv_object(None, tag="o")]
    got = results([*receives, source.send_object("hi", 0, tag="o"), source.send(np.ones(2), 0)])
    assert got[0] is out and out.tolist() == [1, 1] and got[1] == "hi"
    assert [each.source for each in receives] == [2, 2]


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("size", [0, 3, 700_001])
def test_send_to_self(ranks, n, size):
    group = ranks(n)[-1]
    t = np.arange(size)
    result, _ = results([group.recv(group.rank), group.send(t, group.rank)])
    assert_same(result, t)
    assert result.flags.writeable and not np.shares_memory(result, t)


def test_a_tag_is_not_a_key(ranks):
    first, second = ranks(2)
    sent = first.send(np.array(5), 1, tag="k")
    assert results(g.barrier(key="k") for g in (first, second)) == [None, None]
    assert results([second.recv(0, tag="k"), sent]) == [5, None]


@pytest.mark.parametrize(
    "out", [np.zeros(12), np.zeros(1, np.int64), np.zeros((1, 1)), np.zeros(())], ids=str
)
def test_a_wrong_out_is_a_mismatch_on_both_sides(ranks, out):
    first, second = ranks(2)
    for future in first.send(np.ones(1), 1), second.recv(0, out=out):
        assert "float64[1]" in str(raised(future, aiocoll.MismatchError))
    assert not out.any()
    assert results([first.send(np.array(2), 1), second.recv(0)])[1] == 2


def test_arrays_and_objects_do_not_meet(ranks):
    first, second = ranks(2)
    futures = [first.send(np.ones(1), 1), second.recv_object(0)]
    futures += [first.send_object(np.ones(1), 1), second.recv(0)]
    for future in futures:
        assert "object" in str(raised(future, aiocoll.MismatchError))


@pytest.mark.parametrize("size", [0, 5, 300_000])
def test_a_list_or_a_dict_of_arrays_is_one_message(ranks, size):
    first, second = ranks(2)
    arrays = [np.arange(3, dtype="int8"), np.arange(2.0 * size)[::2], np.array(7, "float32")]
    named = dict(zip(["z", 4, "a"], arrays, strict=True))
    many = {f"layer.{index}.weight": np.full(2, index) for index in range(1000)}
    for given in arrays, tuple(arrays), named, many, [], [arrays[1]] * 2:
        got = results([first.send(given, 1), second.recv(0)])[1]
        assert type(got) is type(given)
        np.testing.assert_equal(got, given)
        if isinstance(given, dict):
            assert list(got) == list(given)
            assert all(got[k].dtype == given[k].dtype and got[k].flags.aligned for k in got)

    out = {"a": np.array(0, "float32"), 4: np.zeros(size), "z": np.zeros(6, "int8")[::2]}
    assert results([first.send(named, 1), second.recv(0, out=out)])[1] is out
    np.testing.assert_equal(out, named)


def test_lists_that_differ_leave_out_untouched(ranks):
    groups = first, second = ranks(2)
    out = {"a": np.zeros(2)}
    for given in {"b": np.ones(2)}, {"a": np.ones(3)}, [np.ones(2)], np.ones(2):
        for future in [first.send(given, 1), second.recv(0, out=out)]:
            assert "{'a': float64[2]}" in str(raised(future, aiocoll.MismatchError))
    assert not out["a"].any()
    with pytest.raises(ValueError, match=r"out\[1\] and out\[0\] overlap"):
        second.recv(0, out=[out["a"]] * 2)
    with pytest.raises(TypeError, match="key of type float"):
        first.send({1.5: np.ones(1)}, 1)
    assert_usable(groups)


def test_a_list_that_a_cancelled_receive_had_goes_to_the_next_ones_out(ranks):
    first, second = ranks(2)
    arrays, out = [np.arange(3, dtype="int8"), np.arange(4.0)], [np.zeros(3, "int8"), np.zeros(4)]
    cancel_waits([second.recv(0)], lambda: results([first.send(arrays, 1)]))
    results([second.recv(0, out=out)])
    np.testing.assert_equal(out, arrays)
