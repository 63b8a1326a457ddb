import zlib
from functools import partial

import numpy as np
import pytest
from waiting import assert_usable, raised

import aiocoll
from aiocoll.testing import Ranks, local_groups


def _rows(t):
    return t.reshape(3, -1)


# What ranks 0 and 1 call, what rank 2 calls, and what the error shows of each. t is float32[6k].
DISAGREEMENTS = {
    "kind": (lambda g, t: g.allreduce(t), lambda g, t: g.broadcast(t), "allreduce", "broadcast"),
    "barrier": (lambda g, t: g.barrier(), lambda g, t: g.allreduce(t), "barrier", "allreduce"),
    "gathers": (lambda g, t: g.allgather(t), lambda g, t: g.allgatherv(t), "gather(", "gatherv("),
    "objects": (
        lambda g, t: g.broadcast_object(t),
        lambda g, t: g.allgather_object(t),
        "broadcast_object",
        "allgather_object",
    ),
    "alltoall forms": (
        lambda g, t: g.alltoall(t),
        lambda g, t: g.alltoall(list(_rows(t))),
        "float32[",
        "list",
    ),
    "dtype": (lambda g, t: g.allreduce(t), lambda g, t: g.allreduce(t.view("i4")), "float", "int"),
    "moved dtype": (
        lambda g, t: g.broadcast(t),
        lambda g, t: g.broadcast(t.view("u4")),
        "float32",
        "uint32",
    ),
    "ragged dtype": (
        lambda g, t: g.allgatherv(t),
        lambda g, t: g.allgatherv(t.view("i4")),
        "float32",
        "int32",
    ),
    "list dtype": (
        lambda g, t: g.alltoall([t] * 3),
        lambda g, t: g.alltoall([t.view("i4")] * 3),
        "float32",
        "int32",
    ),
    "size": (lambda g, t: g.allreduce(t[:5]), lambda g, t: g.allreduce(t), "[5]", "float32"),
    "empty": (lambda g, t: g.allgather(t), lambda g, t: g.allgather(t[:0]), "float32", "[0]"),
    "shape": (lambda g, t: g.allreduce(t), lambda g, t: g.allreduce(_rows(t)), "float32", "[3,"),
    "0-d": (lambda g, t: g.allreduce(t[:1]), lambda g, t: g.allreduce(t[0, ...]), "[1]", "[]"),
    "later dimensions": (
        lambda g, t: g.allgatherv(t.reshape(-1, 2)),
        lambda g, t: g.allgatherv(t.reshape(-1, 3)),
        ",2]",
        ",3]",
    ),
    "op": (lambda g, t: g.allreduce(t), lambda g, t: g.allreduce(t, "max"), "sum", "max"),
    "reduce op": (lambda g, t: g.reduce(t), lambda g, t: g.reduce(t, op="avg"), "sum", "avg"),
    "reduce_scatter op": (
        lambda g, t: g.reduce_scatter(t),
        lambda g, t: g.reduce_scatter(t, "min"),
        "sum",
        "min",
    ),
    **{
        f"{name} root": (
            lambda g, t, name=name: getattr(g, name)(t, 0),
            lambda g, t, name=name: getattr(g, name)(t, 2),
            "root=0",
            "root=2",
        )
        for name in ("broadcast", "reduce", "gather", "scatter", "broadcast_object")
    },
    "dict keys": (
        lambda g, t: g.allreduce({"bias": t}),
        lambda g, t: g.allreduce({"gain": t}),
        "bias",
        "gain",
    ),
    "key types": (
        lambda g, t: g.broadcast({1: t}),
        lambda g, t: g.broadcast({"1": t}),
        "{1:",
        "'1'",
    ),
    "list split": (
        lambda g, t: g.allreduce([t[:2], t[2:]]),
        lambda g, t: g.allreduce([t[:3], t[3:]]),
        "[2]",
        "[3]",
    ),
    "scatter out": (
        lambda g, t: g.scatter(t),
        lambda g, t: g.scatter(None, out=t[:1]),
        "float32",
        "out=[float32[1]]",
    ),
    "alltoall out": (
        lambda g, t: g.alltoall([t[:1]] * 3),
        lambda g, t: g.alltoall([t[:2]] * 3, out=list(t[:6].reshape(3, 2))),
        "[1]",
        "out=",
    ),
}


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_every_rank_is_shown_the_disagreement(ranks, name):
    usual, odd, usual_words, odd_words = DISAGREEMENTS[name]
    groups = ranks(3)
    for size, step in (6, 1), (120_000, 1), (120_000, 2):
        t = [np.full(size * step, g.rank + 1, np.float32)[::step] for g in groups]
        futures = [(odd if g.rank == 2 else usual)(g, t[g.rank]) for g in groups]
        errors = [raised(future, aiocoll.MismatchError) for future in futures]
        for rank, error in enumerate(errors):
            assert error.calls == errors[0].calls and sorted(error.calls) == [0, 1, 2]
            assert usual_words in error.calls[0] and odd_words in error.calls[2]
            assert "'default'" in str(error) and f"rank 2: {error.calls[2]}" in str(error)
            assert (t[rank] == rank + 1).all()
        assert_usable(groups)


def _state(count=291):
    return {f"model.layers.{i}.q_proj.weight": np.ones((4, 4), "f4") for i in range(count)}


_KEY = "model.layers.77.q_proj.weight"
_ODD_KEY = "it's \x02, a: [key\x03"
_WIDE = np.ones((4, 5), "f4")

# What rank 2 has in place of the others' value, and how the message goes on from "disagree".
LONG_DISAGREEMENTS = {
    "shape": (
        _state,
        lambda t: {**t, _KEY: _WIDE},
        f" about t['{_KEY}'].\n  ranks 0, 1: float32[4,4]\n  rank 2: float32[4,5]\nMake",
    ),
    "extra key": (
        _state,
        lambda t: {**t, _ODD_KEY: _WIDE},
        f" about t[{_ODD_KEY!r}].\n  ranks 0, 1: has none\n  rank 2: float32[4,5]\nMake",
    ),
    "every dtype": (
        _state,
        lambda t: {key: each.astype("f2") for key, each in t.items()},
        " about t['model.layers.0.q_proj.weight'].\n  ranks 0, 1: float32[4,4]\n"
        "  rank 2: float16[4,4]\nThey also differ in t['model.layers.1.q_proj.weight'], ",
    ),
    "nested": (
        lambda: {"model": _state(), "moments": [np.ones(1), np.ones(2)]},
        lambda t: {**t, "moments": [np.ones(1), np.ones(3)]},
        " about t['moments'][1].\n  ranks 0, 1: float64[2]\n  rank 2: float64[3]\nMake",
    ),
    "list": (
        lambda: list(_state(5000).values()),
        lambda t: [*t[:4321], _WIDE, *t[4322:]],
        " about t[4321].\n  ranks 0, 1: float32[4,4]\n  rank 2: float32[4,5]\nMake",
    ),
    "too many to list": (
        lambda: {f"{i:05}.weight": np.ones(1) for i in range(10_000)},
        lambda t: {**t, "05000.weight": _WIDE},
        " about t[arrays 4864 to 5119].\n  ranks 0, 1: digest ",
    ),
}


@pytest.mark.parametrize("name", LONG_DISAGREEMENTS)
def test_a_long_call_shows_its_difference_first(name):
    make, change, words = LONG_DISAGREEMENTS[name]
    with local_groups(3) as groups:
        for future in [g.allreduce(change(make()) if g.rank == 2 else make()) for g in groups]:
            error = raised(future, aiocoll.MismatchError)
            assert str(error).startswith(f"group 'default': allreduce: the ranks disagree{words}")
            assert len(str(error)) < 800 and "\x02" not in error.calls[2]


def test_long_calls_that_differ_beside_their_arrays_or_in_an_output():
    with local_groups(2) as (a, b):
        futures = a.allreduce(_state()), b.allreduce(_state(), "max")
        words = "disagree.\n  rank 0: allreduce({...}, sum)\n  rank 1: allreduce({...}, max)\n"
        for error in (raised(future, aiocoll.MismatchError) for future in futures):
            assert words in str(error) and f"'{_KEY}': float32[4,4]" in error.calls[0]
        for future in a.send({**_state(), _KEY: _WIDE}, 1), b.recv(0, out=_state()):
            assert f"disagree about t['{_KEY}']" in str(raised(future, aiocoll.MismatchError))
        outs = [np.ones(1), np.ones(1)], [np.ones(2), np.ones(1)]
        words = "disagree: rank 0 has float64[1] for rank 1, whose out for it is float64[2]."
        for future in [g.alltoall([np.ones(1)] * 2, out=outs[g.rank]) for g in (a, b)]:
            assert words in str(raised(future, aiocoll.MismatchError))


def _agree_with_another_zlib():
    with aiocoll.join() as group:
        if group.rank == 0:
            zlib.compress = partial(zlib.compress, level=1)
        state = group.allreduce(_state()).wait()
        if group.rank == 0:
            group.send(state, 1).wait()
        else:
            assert group.recv(0, out=_state()).wait()[_KEY][0, 0] == 2
        return state[_KEY][0, 0]


def test_ranks_that_compress_differently_still_agree(forked_ranks):
    assert Ranks.run(_agree_with_another_zlib, 2) == [2, 2]


def test_field_names_that_look_like_a_listing_still_have_to_agree():
    with local_groups(2) as groups:
        arrays = [np.zeros(1, [(f"\x02{group.rank}\x03", "f4")]) for group in groups]
        for future in [group.broadcast(arrays[group.rank]) for group in groups]:
            assert raised(future, aiocoll.MismatchError)
