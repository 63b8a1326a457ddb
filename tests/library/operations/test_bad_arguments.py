import math
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
import torch
from waiting import PATIENCE, assert_usable, raised, results

import aiocoll


class OnGpu:
    __cuda_array_interface__ = None


def frozen(array):
    view = array.view()
    view.flags.writeable = False
    return view


def repeated(array):
    return np.lib.stride_tricks.as_strided(array, (4,), (0,))


# Each call gets a group of two, and t and out, which are float64[4].
BAD_VALUES = {
    "root too high": (lambda g, t, out: g.broadcast(t, 2), "root=2"),
    "root negative": (lambda g, t, out: g.reduce(t, -1), "root=-1"),
    "gather root": (lambda g, t, out: g.gather(t, 2), "root=2"),
    "scatter root": (lambda g, t, out: g.scatter(t, 2), "root=2"),
    "object root": (lambda g, t, out: g.broadcast_object(1, 2), "root=2"),
    "unknown op": (lambda g, t, out: g.allreduce(t, "mean"), "'mean'.*avg"),
    "unknown op, no arrays": (lambda g, t, out: g.allreduce([], "mean"), "'mean'"),
    "reduce op": (lambda g, t, out: g.reduce(t, op=""), "unknown op"),
    "reduce_scatter op": (lambda g, t, out: g.reduce_scatter(t, "add"), "'add'"),
    "integer avg": (lambda g, t, out: g.allreduce(t.view("i8"), "avg"), "avg.*int64"),
    "bool avg": (lambda g, t, out: g.allreduce(np.ones(2, bool), "avg"), "avg.*bool"),
    "avg in a list": (lambda g, t, out: g.allreduce([t, out.view("i4")], "avg"), "avg.*int32"),
    "float xor": (lambda g, t, out: g.allreduce(t, "xor"), "xor.*float64"),
    "complex max": (lambda g, t, out: g.allreduce(t.view("c16"), "max"), "max.*complex128"),
    "complex prod": (lambda g, t, out: g.allreduce(t.view("c8"), "prod"), "prod.*complex64"),
    "read-only": (lambda g, t, out: g.allreduce(frozen(t)), "read-only"),
    "read-only item": (lambda g, t, out: g.allreduce([t, frozen(out)]), r"t\[1\] is read-only"),
    "read-only root": (lambda g, t, out: g.reduce(frozen(t)), "read-only"),
    "read-only target": (lambda g, t, out: g.broadcast(frozen(t), 1), "read-only"),
    "read-only out": (lambda g, t, out: g.alltoall(t, out=frozen(out)), "out is read-only"),
    "read-only share": (lambda g, t, out: g.scatter(None, 1, out=frozen(out)), "read-only"),
    "bytes": (lambda g, t, out: g.allreduce(b"abcd"), "read-only"),
    "scalar": (lambda g, t, out: g.scatter(None, 1, out=np.float64(1)), "read-only"),
    "repeated elements": (lambda g, t, out: g.allreduce(repeated(t)), "share memory"),
    "expanded tensor": (lambda g, t, out: g.allreduce(torch.ones(1).expand(4)), "share memory"),
    "autograd": (lambda g, t, out: g.allreduce(torch.ones(4).requires_grad_()), "aiocoll.torch"),
    "out shape": (lambda g, t, out: g.allgather(t[:2], out=out), r"\[4\].*\[2,2\]"),
    "out dtype": (lambda g, t, out: g.alltoall(t, out=out.view("i8")), "int64.*float64"),
    "gather out": (lambda g, t, out: g.gather(t, out=out), r"\[4\].*\[2,4\]"),
    "reduce_scatter out": (lambda g, t, out: g.reduce_scatter(t, out=out), r"\[4\].*\[2\]"),
    "scatter out": (lambda g, t, out: g.scatter(t, out=out), r"\[4\].*\[2\]"),
    "alltoall out": (lambda g, t, out: g.alltoall([t, t], out=[out[:2], out[2:]]), r"out\[0\]"),
    "out too short": (lambda g, t, out: g.allgather(t, out=[out]), "2 ranks"),
    "out item": (lambda g, t, out: g.allgather(t, out=[out, np.ones(3)]), r"out\[1\]"),
    "out twice": (lambda g, t, out: g.allgather(t, out=[out, out]), "overlap"),
    "uneven reduce_scatter": (lambda g, t, out: g.reduce_scatter(t[:3]), "divide"),
    "uneven scatter": (lambda g, t, out: g.scatter(t[:3]), "divide"),
    "uneven alltoall": (lambda g, t, out: g.alltoall(t[:3]), "divide"),
    "0-d alltoall": (lambda g, t, out: g.alltoall(np.ones(())), "dimension 0"),
    "0-d allgatherv": (lambda g, t, out: g.allgatherv(np.ones(())), "dimension 0"),
    "0-d concat": (lambda g, t, out: g.allgather(np.ones(()), concat=True), "dimension 0"),
    "long scatter list": (lambda g, t, out: g.scatter([t] * 3), "2 ranks"),
    "short alltoall list": (lambda g, t, out: g.alltoall([t]), "2 ranks"),
    "negative timeout": (lambda g, t, out: g.allreduce(t, timeout=-1), "timeout"),
    "NaN timeout": (lambda g, t, out: g.barrier(timeout=math.nan), "timeout"),
}
BAD_TYPES = {
    "float root": (lambda g, t, out: g.broadcast(t, 0.0), "root"),
    "bool root": (lambda g, t, out: g.broadcast(t, True), "root"),
    "op as root": (lambda g, t, out: g.reduce(t, "sum"), "root"),
    "function as op": (lambda g, t, out: g.allreduce(t, sum), "op must"),
    "text timeout": (lambda g, t, out: g.allreduce(t, timeout="1"), "timeout"),
    "number": (lambda g, t, out: g.allgather(1.0), "array.*float"),
    "list of numbers": (lambda g, t, out: g.alltoall([1.0, 2.0]), r"t\[0\].*float"),
    "nested list": (lambda g, t, out: g.allreduce([[t, None]]), r"t\[0\]\[1\].*None"),
    "None on the root": (lambda g, t, out: g.scatter(None), "None"),
    "text": (lambda g, t, out: g.allgather("abc"), "str"),
    "objects": (lambda g, t, out: g.broadcast(t.astype(object)), "object"),
    "strings": (lambda g, t, out: g.allreduce(np.array(["a"])), "dtype"),
    "dates": (lambda g, t, out: g.allreduce(t.view("M8[s]")), "datetime64"),
    "durations": (lambda g, t, out: g.allreduce(t.view("m8[s]")), "timedelta64"),
    "records": (lambda g, t, out: g.allreduce(t.view("f4,f4")), "dtype"),
    "one field": (lambda g, t, out: g.allreduce(t.view([("int4 count", "u1")])), "dtype"),
    "fp8 sum": (lambda g, t, out: g.allreduce(t.view(ml_dtypes.float8_e5m2)), "not reduced"),
    "masked": (lambda g, t, out: g.allreduce(np.ma.array(t)), "mask"),
    "sparse": (lambda g, t, out: g.allreduce(torch.eye(2).to_sparse()), "sparse"),
    "meta": (lambda g, t, out: g.allreduce(torch.ones(2, device="meta")), "meta"),
    "GPU": (lambda g, t, out: g.allreduce(OnGpu()), "GPU"),
    "array for a list": (lambda g, t, out: g.alltoall([t, t], out=out), "list"),
    "like": (lambda g, t, out: g.scatter(t, like="torch"), "like"),
}


@pytest.mark.parametrize(
    ("error", "table"), [(ValueError, BAD_VALUES), (TypeError, BAD_TYPES)], ids=["value", "type"]
)
def test_a_bad_collective_is_refused_and_still_counts(ranks, subtests, error, table):
    for name, (call, words) in table.items():
        with subtests.test(name):
            groups = first, second = ranks(2)
            t, out, theirs = np.ones(4), np.ones(4), np.ones(4)
            # The other rank may be there already, or come later.
            for early in True, False:
                waiting = second.allreduce(theirs) if early else None
                with pytest.raises(error, match=words):
                    call(first, t, out)
                withdrawn = raised(waiting or second.allreduce(theirs), aiocoll.WithdrawnError)
                assert withdrawn.ranks == (0,) and error.__name__ in str(withdrawn)
            assert t.tolist() == out.tolist() == theirs.tolist() == [1] * 4
            assert_usable(groups)
            results([groups.close()])


def test_a_refused_call_counts_against_its_own_key(ranks):
    groups = first, second = ranks(2)
    with pytest.raises(ValueError, match="unknown op"):
        first.allreduce(np.ones(1), "mean", key="k")
    assert_usable(groups)
    raised(second.allreduce(np.ones(1), key="k"), aiocoll.WithdrawnError)
    assert results(g.allreduce(np.ones(1), key="k") for g in groups) == [2, 2]


def test_a_bad_message_is_refused_and_still_counts(ranks):
    first, second = ranks(2)
    out = np.zeros(1)
    with pytest.raises(TypeError, match="array"):
        first.send([1.0], 1)
    raised(second.recv(0, out=out), aiocoll.WithdrawnError)
    with pytest.raises(ValueError, match="read-only"):
        second.recv(0, out=frozen(out))
    raised(first.send(np.ones(1), 1), aiocoll.WithdrawnError)
    assert out == [0]
    assert results([first.send(np.array(3), 1), second.recv(0)])[1] == 3


def test_peers_out_of_range(ranks):
    groups = group, _ = ranks(2)
    t = np.ones(1)
    for peer, error in (2, ValueError), (-1, ValueError), ("1", TypeError), (1.0, TypeError):
        for send in group.send, group.send_object:
            with pytest.raises(error, match="dst"):
                send(t, peer)
        for recv in group.recv, group.recv_object:
            with pytest.raises(error, match="src"):
                recv(peer)
    with pytest.raises(TypeError, match="dst"):
        group.send(t, None)
    assert_usable(groups)


def test_keys_and_tags(ranks):
    (group,) = ranks(1)
    t = np.ones(1)
    assert results([group.allreduce(t, key="é" * 128), group.barrier(key=np.int64(3))])[0] is t
    for bad, error in ("é" * 128 + "x", ValueError), (1.5, TypeError), (b"k", TypeError):
        with pytest.raises(error, match="key"):
            group.allreduce(t, key=bad)
        with pytest.raises(error, match="tag"):
            group.send(t, 0, tag=bad)
    with pytest.raises(ValueError, match="256 bytes"):
        group.barrier(key=10**5000)


def test_any_real_number_is_a_timeout(ranks):
    (group,) = ranks(1)
    for timeout in 100, np.float32(100), math.inf, 1e300, 10**400:
        assert results([group.barrier(timeout=timeout)]) == [None]


def test_arguments_after_the_second_are_keyword_only(ranks):
    (group,) = ranks(1)
    t = np.ones(1)
    for name, *arguments in [
        ("allreduce", t, "sum", "key"),
        ("reduce", t, 0, "sum"),
        ("allgather", t, t),
        ("alltoall", t, t),
        ("send", t, 0, 0),
        ("recv", 0, 0),
    ]:
        with pytest.raises(TypeError, match="positional"):
            getattr(group, name)(*arguments)


def test_use_after_close(ranks):
    (group,) = ranks(1)
    results([group.close()])
    t = np.ones(1)
    collectives = "allreduce reduce broadcast allgather gather allgatherv reduce_scatter scatter"
    calls = dict.fromkeys(f"{collectives} alltoall broadcast_object allgather_object".split(), (t,))
    calls |= {"barrier": (), "send": (t, 0), "send_object": (t, 0), "recv": (0,)}
    for name, arguments in (calls | {"recv_object": (0,)}).items():
        with pytest.raises(aiocoll.GroupClosedError, match=name):
            getattr(group, name)(*arguments)


def test_too_many_pending_operations(ranks):
    first, _ = ranks(2)
    t = np.ones(1)
    pending = [first.allreduce(row) for row in np.ones((65_536, 1))]
    for call in first.allreduce, first.allgather:
        with pytest.raises(ValueError, match="65536"):
            call(t)
    first.abort()
    for future in pending:
        with suppress(aiocoll.GroupClosedError):
            future.wait(PATIENCE)
    assert all(future.exception() for future in pending)
