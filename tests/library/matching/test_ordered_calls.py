"""The turns that the matcher gives to ordered calls."""

from concurrent.futures import Future

import numpy as np
import pytest

from aiocoll._core.future import WATCH
from aiocoll._core.outcomes import DONE, Done, Mismatch
from aiocoll.backend import Buffer, Call
from aiocoll.testing import local_groups


@pytest.fixture(params=["shm", "native"])
def groups(request, engines):
    with local_groups(3, backend=request.param) as groups:
        yield groups


def submit(group, kind, *arguments, **options):
    outcome = Future()
    native = group._dispatcher.native
    handle = native.submit(Call(kind, *arguments, finish=outcome.set_result, **options), None)
    if ended := native.poll(handle, WATCH):
        outcome.set_result(ended)
    return outcome


def everywhere(groups, **options):
    return [each.result(10) for each in [submit(g, "barrier", **options) for g in groups]]


def exchange(sender, receiver, outputs=(), ordered=True):
    payload = [Buffer(np.frombuffer(b"8 bytes!", "u1"), "uint8")]
    sent = submit(sender, "send", payload, peer=receiver.rank, key=b"t", ordered=ordered)
    received = submit(receiver, "recv", (), outputs, key=b"t")
    return sent.result(10), received.result(10)


def test_only_ordered_matches_take_turns(groups):
    assert everywhere(groups, ordered=True) == [Done(0)] * 3
    assert everywhere(groups) == [DONE] * 3
    odd = [submit(g, "barrier", signature=str(g.rank), ordered=True) for g in groups]
    assert all(isinstance(each.result(10), Mismatch) for each in odd)
    sent, received = exchange(groups[0], groups[1], ordered=False)
    assert (sent, received.sequence) == (DONE, None)
    assert [each.wait(10) for each in [g.allreduce(np.ones(1)) for g in groups]] == [3] * 3
    assert everywhere(groups, key=b"k", ordered=True) == [Done(1)] * 3


def test_a_message_takes_a_turn_at_its_ends_only(groups):
    sent, received = exchange(groups[0], groups[1])
    assert (sent, received.sequence, received.source) == (Done(0), 0, 0)
    assert received.data.tobytes() == b"8 bytes!"
    out = np.zeros(1, "i8")
    sent, received = exchange(groups[2], groups[1], [Buffer(out, "int64")])
    assert (sent, received.sequence, received.data, out.tobytes()) == (
        Done(0),
        1,
        None,
        b"8 bytes!",
    )
    sent, received = exchange(groups[1], groups[1])
    assert (sent, received.sequence, received.data.tobytes()) == (Done(2), 2, b"8 bytes!")
    assert everywhere(groups, ordered=True) == [Done(1), Done(3), Done(1)]


def test_keys_that_come_in_any_order_get_the_same_turns_everywhere(groups):
    calls = [
        {
            key: submit(group, "barrier", key=b"%d" % key, ordered=True)
            for key in np.random.default_rng(group.rank).permutation(50)
        }
        for group in groups
    ]
    turns = [[each[key].result(10).sequence for key in range(50)] for each in calls]
    assert turns[0] == turns[1] == turns[2]
    assert sorted(turns[0]) == list(range(50))


def test_ordered_calls_do_not_wait_for_the_engine(engines):
    with local_groups(2, backend="strict") as groups:
        for engine in engines.values():
            engine.intercept = lambda call: None
        stuck = [submit(g, "broadcast", *_sides(g), peer=0) for g in groups]
        assert everywhere(groups, ordered=True) == [Done(0)] * 2
        assert exchange(*groups)[0] == Done(1)
        assert not any(each.done() for each in stuck)
        for group in groups:
            group.abort()


def _sides(group):
    buffers = [Buffer(np.zeros(4, "u1"), "uint8")]
    return ([], buffers) if group.rank else (buffers, [])
