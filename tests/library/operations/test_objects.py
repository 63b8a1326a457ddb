import collections
import enum
import struct

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from internals.reference import MOVABLE, assert_same, noise
from waiting import assert_usable, raised, results

import aiocoll

MIB = 2**20

_arrays = st.builds(
    lambda seed, dtype, shape: noise(np.random.default_rng(seed), dtype, tuple(shape)),
    st.integers(0, 99),
    st.sampled_from(MOVABLE),
    st.lists(st.integers(0, 4), max_size=3),
)
_atoms = (
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats()
    | st.complex_numbers()
    | st.text(st.characters())
    | st.binary()
)
_objects = st.recursive(
    _atoms | _arrays | st.binary().map(bytearray),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(_atoms | st.tuples(_atoms, _atoms), inner, max_size=4)
    ),
    max_leaves=12,
)


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        assert_same(actual, expected)
        assert actual.flags.aligned and actual.flags.writeable
    elif isinstance(expected, dict):
        assert_equal(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for each, wanted in zip(actual, expected, strict=True):
            assert_equal(each, wanted)
    elif isinstance(expected, float | complex):
        assert _bits(actual) == _bits(expected)
    else:
        assert actual == expected


def _bits(number):
    return struct.pack("dd", number.real, number.imag)


def round_trips(groups, value):
    """What the second rank gets, by each of the three ways."""
    first, second = groups
    return [
        results([first.send_object(value, 1), second.recv_object(0)])[1],
        results([first.broadcast_object(value), second.broadcast_object(None)])[1],
        results([first.allgather_object(value), second.allgather_object(None)])[1][0],
    ]


def nested(levels):
    value = 0
    for level in range(levels):
        value = ([value], (value,), {"k": value})[level % 3]
    return value


def test_round_trip(ranks):
    groups = ranks(2)

    @settings(derandomize=True, database=None, deadline=None, max_examples=150)
    @given(_objects)
    def check(value):
        for result in round_trips(groups, value):
            assert_equal(result, value)

    check()


def test_edge_values(ranks):
    groups = ranks(2)
    edges = [sign * 2**bits + d for sign in (1, -1) for bits in (63, 64, 127) for d in (-1, 0, 1)]
    for value in [
        edges,
        [10**5000, -0.0, float("nan"), "", b"", (), [], {}, "\0", "é\U0001f600"],
        {"file\udcff.txt": "\ud83d\ude00"},
        [np.float32(1.5), np.float64(2), np.int8(-3), np.uint64(2**64 - 1), np.True_],
        [np.complex64(1j), ml_dtypes.bfloat16(1.5)],
        nested(64),
        [[1, [2.0]]] * 3,
        list(range(20_000)),
        bytes(3 * MIB),
    ]:
        for result in round_trips(groups, value):
            assert_equal(result, value)


def test_every_short_length(ranks):
    groups = ranks(2)
    for length in range(200, 300):
        values = ["x" * length, "y"]
        assert results(g.allgather_object(values[g.rank]) for g in groups) == [values] * 2


def test_subclasses_arrive_as_their_base(ranks):
    point = collections.namedtuple("Point", "x y")(1, 2)
    number = enum.IntEnum("Number", "ONE").ONE
    value = [point, number, aiocoll.ReduceOp.SUM, collections.OrderedDict(a=1), np.str_("s")]
    for result in round_trips(ranks(2), value):
        assert_equal(result, [(1, 2), 1, "sum", {"a": 1}, "s"])


def test_arrays_keep_their_library_and_their_identity(ranks):
    weight = torch.arange(6.0).reshape(2, 3).bfloat16().T
    for result in round_trips(ranks(2), {"a": weight, "b": [weight, np.ones(1)]}):
        assert result["a"].dtype == torch.bfloat16 and torch.equal(result["a"], weight)
        assert result["b"][0] is result["a"]
        assert type(result["b"][1]) is np.ndarray


def test_an_object_is_read_at_the_call(ranks):
    first, second = ranks(2)
    value = [bytearray(b"a")]
    sent = first.send_object(value, 1)
    value[0][0] = 0
    value.append(1)
    assert results([sent, second.recv_object(0)])[1] == [b"a"]


def test_arrays_do_not_count_towards_the_limit(ranks):
    first, second = ranks(2)
    value = {"bulk": np.zeros(256 * MIB + 1, np.uint8)}
    value["bulk"][-1] = 7
    result = results([first.send_object(value, 1), second.recv_object(0)])[1]["bulk"]
    assert (result.size, result[-1]) == (256 * MIB + 1, 7)


class Picklable:
    def __reduce_ex__(self, protocol):
        raise AssertionError("it was pickled")


class HashableDict(dict):
    __hash__ = object.__hash__


def cycle():
    value = []
    value.append(value)
    return value


def doubling():
    value = [0]
    for _ in range(60):
        value = [value, value]
    return value


UNSENDABLE = {
    "instance": (lambda: [Picklable()], TypeError, "Picklable"),
    "function": (lambda: {"f": print}, TypeError, "builtin_function"),
    "tensor in a set": (lambda: {torch.ones(1)}, TypeError, "member of a set"),
    "array of objects": (lambda: np.array([Picklable()]), TypeError, "object"),
    "tensor as key": (lambda: {(1, torch.ones(1)): 1}, TypeError, "key"),
    "dict as key": (lambda: {HashableDict(): 1}, TypeError, "key"),
    "too deep": (lambda: nested(65), ValueError, "64 levels"),
    "too deep the second time": (lambda: [v := nested(63), [v]], ValueError, "64 levels"),
    "cycle": (cycle, ValueError, "64 levels"),
    "too large": (lambda: bytes(256 * MIB + 1), ValueError, "256 MiB"),
    "too large together": (lambda: [bytes(MIB)] * 257, ValueError, "256 MiB"),
    "too many numbers": (lambda: [[0.5] * 10_000] * 10_000, ValueError, "256 MiB"),
    "doubling": (doubling, ValueError, "256 MiB"),
}


@pytest.mark.parametrize("name", UNSENDABLE)
def test_what_cannot_be_encoded_is_refused_and_still_counts(ranks, name):
    make, error, words = UNSENDABLE[name]
    value = make()
    groups = first, second = ranks(2)
    for ours, theirs in [
        (lambda: first.broadcast_object(value), lambda: second.broadcast_object(None)),
        (lambda: first.allgather_object(value), lambda: second.allgather_object(1)),
        (lambda: first.send_object(value, 1), lambda: second.recv_object(0)),
    ]:
        with pytest.raises(error, match=words):
            ours()
        assert raised(theirs(), aiocoll.WithdrawnError).ranks == (0,)
    assert_usable(groups)
