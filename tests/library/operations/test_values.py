"""Arrays of records, strings and times; nested containers; and what cannot change in place."""

import collections
import importlib.util
import math
import types

import numpy as np
import pytest
import torch
from operations_helpers import on_an_engine_too
from waiting import assert_usable, raised, results

import aiocoll

Pair = collections.namedtuple("Pair", "left right")
PADDED = np.dtype([("flag", "u1"), ("é x", ">f8", (2,)), ("in", [("at", "M8[ns]")])], align=True)
DTYPES = [PADDED, PADDED[["in", "flag"]], "U3", ">U2", "S5", "V3", "M8[s]", "m8[25ms]"]


def random_bits(dtype, rows, seed):
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(seed).integers(0, 256, (rows, 2 * dtype.itemsize), np.uint8)
    return raw.view(dtype)[:, 0]  # Not contiguous.


def bits(array):
    return array.view(f"V{array.itemsize}").tobytes()


@on_an_engine_too
def test_records_strings_and_times_move_bit_for_bit(ranks):
    groups = first, second = ranks(2)
    for dtype, rows in [*((each, 4) for each in DTYPES), (PADDED, 40_000), ("S5", 0)]:
        a, b = mine = [random_bits(dtype, rows, seed) for seed in range(2)]
        half, like = rows // 2, torch.ones(1)

        def check(arrays, *expected, dtype=dtype):
            assert [each.dtype for each in arrays] == [np.dtype(dtype)] * len(arrays)
            assert b"".join(map(bits, arrays)) == b"".join(map(bits, expected))

        check(results(g.allgather(mine[g.rank]) for g in groups), a, b, a, b)
        check(results(g.allgatherv(mine[g.rank][g.rank :]) for g in groups)[0], a, b[1:])
        check(results(g.alltoall(mine[g.rank]) for g in groups)[1:], a[half:], b[half:])
        check(results(g.scatter(a, like=like) for g in groups), a)
        check(results([first.send(a, 1), second.recv(0)])[1:], a)
        check(results([first.send(a, 1), second.recv(0, out=np.empty(rows, dtype))])[1:], a)
        check(results([first.send([a, b], 1), second.recv(0)])[1], a, b)
        check(results(g.broadcast_object([a], like=like) for g in groups)[1], a)
        results(g.broadcast({"x": mine[g.rank], "y": np.ones(1)}) for g in groups)
        check([b], random_bits(dtype, rows, 0))


def test_their_scalars_mismatches_and_refusals(ranks):
    groups = first, second = ranks(2)
    record = np.rec.array([(1, "a")], [("id", "u8"), ("name", "U2")])
    wide = np.zeros(2, [(f"column_{n}", "f4") for n in range(1000)])
    value = [np.datetime64("2020-02-03"), np.timedelta64(3, "h"), record[0], record, wide]
    for got, wanted in zip(
        results(g.broadcast_object(value) for g in groups)[1], value, strict=True
    ):
        assert got.dtype == wanted.dtype and np.all(got == wanted)

    for future in [g.allgather(np.zeros(1, ("M8[s]", "M8[ms]")[g.rank])) for g in groups]:
        assert "datetime64[ms]" in str(raised(future, aiocoll.MismatchError))
    for call, error, words in [
        (lambda: first.allreduce(np.zeros(1, "m8[s]")), TypeError, "moved but not reduced"),
        (lambda: first.allgather(wide), ValueError, "allgather_object"),
        (lambda: first.allgather(np.array(["a"], "T")), TypeError, r"tolist\(\)"),
        (lambda: first.allgather(np.zeros(1, [("a", "O")])), TypeError, r"tolist\(\)"),
        (lambda: first.broadcast({"a": [1, "b"]}), TypeError, r"t\['a'\]\[1\] .*broadcast_object"),
        (lambda: first.allreduce([0.5], "xor"), ValueError, "does not suit"),
        (lambda: first.allreduce(1j, "max"), ValueError, "does not suit"),
    ]:
        with pytest.raises(error, match=words):
            call()
        raised(second.barrier(), aiocoll.WithdrawnError)
    assert_usable(groups)


def test_nested_containers_change_in_place(ranks):
    groups = ranks(2)

    def tree(rank):
        tied = np.full(3, rank + 1.0)
        items = [("b", [tied, (torch.full((2,), rank + 1), {})]), (7, {"tied": tied[1:]})]
        return dict(items[:: 1 - 2 * rank])

    for call, wanted in [
        (lambda g, t: g.allreduce(t), [3, 3]),
        (lambda g, t: g.reduce(t, 1), [1, 3]),
        (lambda g, t: g.broadcast(t, 1), [2, 2]),
    ]:
        trees = [tree(0), tree(1)]
        for rank, got in enumerate(results(call(g, trees[g.rank]) for g in groups)):
            assert got is trees[rank]
            assert {*got["b"][0].tolist(), *got["b"][1][0].tolist()} == {wanted[rank]}

    a, b = np.ones(1), np.ones(1)
    for one, other in ([[a], []], [[], [b]]), ({"k": [a]}, {"k": {0: b}}), ([1.0], [b]):
        for future in [groups[0].allreduce(one), groups[1].allreduce(other)]:
            raised(future, aiocoll.MismatchError)
    loop = []
    loop += loop, loop
    with pytest.raises(ValueError, match="64 levels"):
        groups[0].allreduce(loop)


def test_python_numbers_are_exact(ranks):
    groups = ranks(3)
    for op, given, wanted in [
        ("sum", [2**63 - 1] * 3, 3 * (2**63 - 1)),
        ("prod", [2**62, -(10**400), 3], -3 * 2**62 * 10**400),
        ("sum", [0, 0.5, 1j], 0.5 + 1j),
        ("avg", [1, 2, 2], 5 / 3),
        ("min", [2**53 + 1, 2**53 + 2, math.inf], 2**53 + 1),
        ("max", [1.0, math.nan, 2.0], math.nan),
        ("min", [1.0, 2.0, math.nan], math.nan),
        ("xor", [-1, 2**70, 1], ~(2**70 + 1)),
        ("and", [True, True, False], False),
        ("sum", [True, True, False], True),
        ("sum", [np.float32(0.5)] * 3, np.float32(1.5)),
    ]:
        totals = results(g.allreduce(given[g.rank], op) for g in groups)
        assert list(map(repr, totals)) == [repr(wanted)] * 3
    assert results(g.reduce(g.rank + 1, 1) for g in groups) == [1, 6, 3]
    assert results(g.broadcast(2**100 * g.rank, 2) for g in groups) == [2**101] * 3
    assert results(g.allreduce([*range(500)]) for g in groups)[0] == [*range(0, 1500, 3)]
    for future in [g.allreduce((10**400, 0.5, 0)[g.rank]) for g in groups]:
        assert "OverflowError" in str(raised(future, aiocoll.CollectiveError))
    assert_usable(groups)


@on_an_engine_too
def test_new_values_come_in_new_containers_of_the_same_kinds(ranks):
    groups = ranks(2)

    def tree(rank):
        state = collections.OrderedDict(z=Pair(rank + 1, np.int8(2)), arrays=[np.ones(50_000)])
        state._metadata = {"version": 2}
        return [state, types.MappingProxyType({"loss": 0.25})]

    trees = {key: [tree(0), tree(1)] for key in "ab"}
    orders = "ab", "ba"
    futures = [g.allreduce(trees[k][g.rank], key=k) for g in groups for k in orders[g.rank]]
    given = trees["a"][0]
    given.append("added after the call")
    for state, proxy in results(futures):
        assert list(state) == ["z", "arrays"] and state._metadata == {"version": 2}
        assert repr(state["z"]) == repr(Pair(3, np.int8(4))) and set(state["arrays"][0]) == {2}
        assert type(proxy) is types.MappingProxyType and proxy == {"loss": 0.5}
    assert given[0]["z"] == (1, 2) and futures[0].result()[0]["arrays"] is given[0]["arrays"]


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
def test_jax_arrays_resolve_to_new_ones(job):
    source = """
        import jax, jax.numpy as jnp, pytest
        from jax.sharding import NamedSharding, PartitionSpec

        mine = group.rank + 1
        sharding = NamedSharding(jax.make_mesh((2,), ("x",)), PartitionSpec("x"))
        tree = {
            "half": jnp.full((2, 2), mine, jnp.bfloat16),
            "sharded": [jax.device_put(jnp.full(100_000, mine), sharding)],
            "scalar": jnp.float32(mine),
        }
        for future, wanted in [
            (group.allreduce(tree), 3),
            (group.broadcast(tree, 1), 2),
            (group.reduce(tree, 1), 2 * mine - 1),
        ]:
            for new, old in zip(*map(jax.tree.leaves, (future.wait(), tree)), strict=True):
                assert isinstance(new, jax.Array)
                assert (new.dtype, new.shape) == (old.dtype, old.shape)
                assert (new.sharding, new.committed) == (old.sharding, old.committed)
                assert (np.asarray(new) == wanted).all() and (np.asarray(old) == mine).all()
        with jax.enable_x64(True):
            assert group.allreduce(jnp.array(2**40)).wait().item() == 2**41
        assert group.allreduce(jnp.ones(1) if group.rank else np.ones(1, "f4")).wait() == 2
        assert group.allgather(tree["half"]).wait()[:, 0, 0].tolist() == [1, 2]
        assert group.allgather_object(tree).wait()[1 - group.rank]["sharded"][0][-1] == 3 - mine

        with pytest.raises(TypeError, match="outside jit"):
            jax.jit(group.allreduce)(jnp.ones(1))
        with pytest.raises(TypeError, match="key_data"):
            group.broadcast(jax.random.key(0))
        tree["half"].delete()
        with pytest.raises(ValueError, match=r"t\\['half'\\] has been deleted"):
            group.allreduce(tree)
    """
    job(2, source, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"})
