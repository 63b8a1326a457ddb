import numpy as np
import pytest
import torch
from internals.reference import assert_same
from waiting import assert_usable, raised, results

import aiocoll


def test_dicts_pair_by_key_in_any_order(ranks):
    groups = ranks(2)
    t = [
        {"a": np.full(2, 1.0), 7: torch.full((2,), 10.0).double(), "n": np.array(1)},
        {"n": np.array(2), 7: np.full(2, 20.0), "a": np.full(2, 2.0)},
    ]
    for result, given in zip(results(g.allreduce(t[g.rank]) for g in groups), t, strict=True):
        assert result is given
        assert {k: v.tolist() for k, v in given.items()} == {"a": [3, 3], 7: [30, 30], "n": 3}
    assert list(t[1]) == ["n", 7, "a"]


def test_keys_that_print_alike_are_refused(ranks):
    class Layer:
        def __repr__(self):
            return "Layer()"

    (group,) = ranks(1)
    with pytest.raises(ValueError, match=r"Layer\(\)"):
        group.allreduce({Layer(): np.ones(1), Layer(): np.ones(1)})


@pytest.mark.parametrize("empty", [[], {}, [np.ones(0)]], ids=repr)
def test_nothing_to_fuse(ranks, empty):
    groups = ranks(2)
    assert all(each is empty for each in results(g.allreduce(empty) for g in groups))
    assert all(each is empty for each in results(g.broadcast(empty) for g in groups))


TIES = {
    "same object": lambda w: [w, w],
    "same view": lambda w: [w[:], w[:], w],
    "transposed": lambda w: [w.T, w],
    "reversed": lambda w: [w, w[::-1]],
    "row before its matrix": lambda w: [w[1], w],
    "column": lambda w: [w, w[:, 2]],
    "through torch": lambda w: [torch.from_numpy(w), w],
    "dict": lambda w: {"embedding": w, "head": w},
    "interleaved, so not tied": lambda w: [w[:, ::2], w[:, 1::2]],
    "tied and strided": lambda w: [w[:, ::2], w[:, ::2], w[:, 1::2]],
}


@pytest.mark.parametrize("tie", TIES)
def test_tied_arrays_count_once(ranks, tie):
    groups = ranks(3)
    for rows in 3, 20_000:
        start = np.arange(rows * 4.0).reshape(rows, 4)
        weights = [start * (rank + 1) for rank in range(3)]
        results(g.allreduce(TIES[tie](weights[g.rank])) for g in groups)
        for each in weights:
            assert_same(each, 6 * start)
        weights[1][...] = start
        results(g.broadcast(TIES[tie](weights[g.rank]), 1) for g in groups)
        for each in weights:
            assert_same(each, start)


def test_a_state_dict_with_tied_weights(ranks):
    groups = ranks(2)
    states = []
    for group in groups:
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
        model[1].weight = model[0].weight
        for parameter in model.parameters():
            torch.nn.init.constant_(parameter, group.rank + 1)
        states.append(model.state_dict())
    for state in results(g.allreduce(states[g.rank]) for g in groups):
        assert all((value == 3).all() for value in state.values())


def test_ranks_that_tie_differently_disagree(ranks):
    first, second = ranks(2)
    tied, apart = np.ones(2), [np.ones(2), np.ones(2)]
    for future in first.allreduce([tied, tied]), second.allreduce(apart):
        assert "tied" in str(raised(future, aiocoll.MismatchError))


def test_partial_overlap_is_refused(ranks):
    (group,) = ranks(1)
    t = np.ones(6)
    for arrays in [t[:4], t[2:]], [t, t.view(np.int64)]:
        with pytest.raises(ValueError, match="overlap"):
            group.allreduce(arrays)


def test_thousands_of_arrays(ranks):
    groups = ranks(2)
    t = [{f"layer {i}": np.full(i % 7, i, np.int32) for i in range(3000)} for _ in groups]
    for result in results(g.allreduce(t[g.rank]) for g in groups):
        assert all((each == 2 * i).all() for i, each in enumerate(result.values()))

    # A difference this far in lies beyond what the error can quote.
    t[1]["layer 999x"] = t[1].pop("layer 999")
    for future in [g.allreduce(t[g.rank]) for g in groups]:
        raised(future, aiocoll.MismatchError)
    assert_usable(groups)
