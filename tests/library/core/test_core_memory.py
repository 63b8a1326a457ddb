"""Calls that use the same memory run in order, and a tensor keeps its memory meanwhile."""

import numpy as np
import pytest
import torch
from waiting import PATIENCE, assert_usable, failure, results

import aiocoll

LAYOUTS = {
    "small": lambda: np.zeros(4),
    "large": lambda: np.zeros(2**18),
    "strided": lambda: np.zeros(8)[::2],
    "large strided": lambda: np.zeros(2**18)[::2],
    "tensor": lambda: torch.zeros(4),
}


def filled(layout, value):
    array = LAYOUTS[layout]()
    array += value
    return array


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("keyed", [False, True])
def test_each_call_sees_what_those_before_it_wrote(pair, layout, keyed):
    arrays = [filled(layout, group.rank + 1) for group in pair]

    def calls(group, t):
        keys = iter(range(6) if keyed else [None] * 6)
        return [
            group.allreduce(t, key=next(keys)),
            group.allgather(t, key=next(keys)),
            group.allreduce(t[:2], key=next(keys)),
            group.allgatherv(t, key=next(keys)),
            group.allgather_object(t, key=next(keys)),
            group.allreduce([t], key=next(keys)),
        ]

    ranks = list(map(calls, pair, arrays))
    for rank, (_, stacked, _, ragged, objects, last) in enumerate(map(results, ranks)):
        assert (stacked == 3).all()
        assert ragged[1 - rank][:3].tolist() == objects[1 - rank][:3].tolist() == [6, 6, 3]
        assert last[0][:3].tolist() == [12, 12, 6]


def test_a_long_chain_on_one_array_runs_in_order(pair):
    arrays = [np.array([group.rank + 1], "u8") for group in pair]
    futures = [g.allreduce(t) for g, t in zip(pair, arrays, strict=True) for _ in range(60)]
    futures += [
        g.allreduce(t, "max") for g, t in zip(pair, arrays, strict=True) for _ in range(1500)
    ]
    results(futures)
    assert [t.tolist() for t in arrays] == [[3 * 2**59]] * 2


def test_a_send_waits_for_the_receive_that_fills_its_array(triple):
    middle = np.zeros(3)
    futures = [triple[1].recv(0, out=middle), triple[1].send(middle, 2), triple[2].recv(1)]
    assert results([triple[0].send(np.ones(3), 1), *futures])[-1].tolist() == [1, 1, 1]


def test_two_ranks_swap_a_small_array_in_place(pair):
    arrays = [np.array([group.rank]) for group in pair]
    futures = []
    for group, t in zip(pair, arrays, strict=True):
        futures += [group.send(t, 1 - group.rank), group.recv(1 - group.rank, out=t)]
    results(futures)
    assert [t[0] for t in arrays] == [1, 0]


@pytest.mark.parametrize(
    "cut", [lambda m: (m[:, 0], m[:, 1]), lambda m: (m[:, :2], m[:, 2:]), tuple]
)
def test_parts_of_one_array_do_not_wait_for_each_other(pair, cut):
    parts = [cut(np.ones((2, 4))) for _ in pair]
    first = pair[0].allreduce(parts[0][0], key=0)
    results(group.allreduce(parts[group.rank][1], key=1) for group in pair)
    results([first, pair[1].allreduce(parts[1][0], key=0)])
    assert all((part == 2).all() for each in parts for part in each)


def test_a_call_that_waits_for_memory_can_time_out_and_still_counts(pair):
    a, b = pair
    t = np.ones(1)
    first = a.allreduce(t, key="first")
    late, behind = a.allreduce(t, timeout=0.05), a.barrier(timeout=0.01)
    last = a.allreduce(t, key="last")
    for error in map(failure, [late, behind, b.allreduce(np.ones(1)), b.barrier()]):
        assert isinstance(error, aiocoll.CollectiveTimeout) and error.ranks == (0,)
    theirs = b.allreduce(np.array([10.0]), key="last")
    assert_usable(pair)
    assert not last.done()
    results([first, b.allreduce(np.ones(1), key="first"), last])
    assert t[0] == theirs.wait(PATIENCE)[0] == 12


def test_a_receive_that_waits_for_memory_leaves_no_trace_when_withdrawn(pair):
    t = np.zeros(1)
    first, second = pair[0].recv(1, out=t), pair[0].recv(1, out=t)
    second.withdraw()
    assert isinstance(failure(second), aiocoll.WithdrawnError)
    third = pair[0].recv(1, out=t)
    results([*(pair[1].send(np.array([value]), 0) for value in (1.0, 2.0)), first, third])
    assert t[0] == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda g, t: g.allreduce(t),
        lambda g, t: g.allreduce(t[::2]),
        lambda g, t: g.allgatherv(t),
        lambda g, t: g.allgather_object([t]),
    ],
)
def test_a_tensor_cannot_be_resized_until_the_last_call_that_uses_it_has_ended(pair, call):
    t = torch.ones(4)
    first, second = call(pair[0], t), pair[0].allgather(t, key="second")
    for future, theirs in (first, call), (second, lambda g, t: g.allgather(t, key="second")):
        for resize in (t.resize_, t.untyped_storage().resize_):
            with pytest.raises(RuntimeError, match="not resizable"):
                resize(1000)
            t.resize_(4)  # torch changes the shape before it refuses.
        results([future, theirs(pair[1], torch.ones(4))])
    t.untyped_storage().resize_(0)
    assert t.untyped_storage().nbytes() == 0
