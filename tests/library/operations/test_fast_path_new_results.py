"""Calls that make new arrays or objects give the same on the fast path as with a plan.

Native code finishes the plain ones, and hands the others to a plan in the middle.
"""

import asyncio
import gc
import itertools
import json
import threading
import uuid
import weakref

import ml_dtypes
import numpy as np
import pytest
from internals.probes import began_on_fast_path
from operations_helpers import PLANNED, by_awaiting, on_an_engine_too
from waiting import PATIENCE, assert_usable, cancel_waits, eventually, raised, results

import aiocoll
from aiocoll.lowlevel import unlogged

OBJECTS = [None, -3, "é" * 100, b"x" * 3000, {"a": [1.5, (True, None)], 2: {}}]
NOT_PLAIN = [{"w": np.arange(3)}, uuid.UUID(int=7), 2**80, "x" * 20_000, np.arange(4, dtype="u1")]


def array(seed, shape, dtype="int16", library="numpy"):
    values = np.random.default_rng(seed).integers(0, 100, shape)
    if library == "numpy":
        return np.array(values).astype(dtype)
    torch = pytest.importorskip("torch")
    return torch.tensor(values).to(getattr(torch, dtype))


def shown(value):
    if isinstance(value, list):
        return list(map(shown, value))
    if hasattr(value, "shape"):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    return repr(value)


async def awaited(future):
    return await future


def in_every_mix(groups, call):
    """What the ranks get, which must not depend on which of them take the fast path."""
    outcomes = []
    for mix in itertools.product([False, True], repeat=len(groups)):
        for finish in results, by_awaiting:
            futures = [
                call(g, {} if fast else PLANNED) for g, fast in zip(groups, mix, strict=True)
            ]
            assert tuple(map(began_on_fast_path, futures)) == mix
            outcomes.append(shown(finish(futures)))
    assert outcomes == outcomes[:1] * len(outcomes)
    return outcomes[0]


KINDS = [("int16", "numpy"), ("bool", "numpy"), ("float32", "torch"), ("bfloat16", "torch")]


@on_an_engine_too
@pytest.mark.parametrize("length", [1, 3000])
@pytest.mark.parametrize("kind", KINDS, ids=" of ".join)
def test_arrays(ranks, length, kind):
    groups = ranks(2)

    def block(sender, to):
        return array(2 * sender + to, (length + sender + to, 2), *kind)

    def blocks(sender):
        return [block(sender, to) for to in range(2)]

    def coming(to):
        return [block(sender, to) for sender in range(2)]

    gathered = in_every_mix(groups, lambda g, more: g.allgatherv(block(g.rank, 0), **more))
    assert gathered == shown([coming(0)] * 2)
    assert in_every_mix(groups, lambda g, more: g.scatter(blocks(1), 1, **more)) == shown(blocks(1))
    whole = array(0, (2 * length, 3), *kind)
    assert in_every_mix(groups, lambda g, more, t=whole: g.scatter(t, **more)) == shown(
        [whole[:length], whole[length:]]
    )
    exchanged = in_every_mix(groups, lambda g, more: g.alltoall(blocks(g.rank), **more))
    assert exchanged == shown([coming(0), coming(1)])
    for sent in block(0, 0), array(0, (), *kind):

        def message(group, more, sent=sent):
            return group.recv(None, **more) if group.rank else group.send(sent, 1, **more)

        assert in_every_mix(groups, message) == shown([None, sent])


def test_outputs_are_filled_whichever_ranks_give_them(ranks):
    groups = ranks(2)
    blocks = [[array(2 * sender + to, (sender + 1, to)) for to in range(2)] for sender in range(2)]
    for giver in range(2):

        def exchange(group, more, giver=giver):
            out = [np.ones_like(each[giver]) for each in blocks] if group.rank == giver else None
            return group.alltoall(blocks[group.rank], out=out, **more)

        def scatter(group, more, giver=giver):
            out = np.ones_like(blocks[1][giver]) if group.rank == giver else None
            return group.scatter(blocks[1], 1, out=out, **more)

        assert in_every_mix(groups, exchange) == shown(list(map(list, zip(*blocks, strict=True))))
        assert in_every_mix(groups, scatter) == shown(blocks[1])


def test_notes_too_long_for_their_rows(ranks):
    groups = ranks(14)
    blocks = [[array(14 * sender + to, (to, 1, 2)) for to in range(14)] for sender in range(14)]
    futures = [g.alltoall(blocks[g.rank], **(PLANNED if g.rank % 3 else {})) for g in groups]
    assert shown(results(futures)) == shown(list(map(list, zip(*blocks, strict=True))))


@on_an_engine_too
def test_objects(ranks):
    groups = ranks(2)
    for o in OBJECTS:

        def message(group, more, o=o):
            return group.recv_object(0, **more) if group.rank else group.send_object(o, 1, **more)

        assert in_every_mix(groups, message) == shown([None, o])
        assert in_every_mix(groups, lambda g, more, o=o: g.broadcast_object(o, 1, **more)) == shown(
            [o, o]
        )
        gathered = in_every_mix(
            groups, lambda g, more, o=o: g.allgather_object((g.rank, o), **more)
        )
        assert gathered == shown([[(0, o), (1, o)]] * 2)


@pytest.mark.parametrize("finish", [results, by_awaiting])
def test_a_plan_goes_on_with_what_is_not_plain(ranks, finish):
    first, second = ranks(2)
    for o in NOT_PLAIN:
        futures = [
            *(first.send_object(o, 1), first.broadcast_object(o), first.allgather_object(o)),
            *(second.recv_object(0), second.broadcast_object(), second.allgather_object(5)),
        ]
        assert list(map(began_on_fast_path, futures)) == [False] * 3 + [True] * 3
        assert shown(finish(futures)[3:]) == shown([o, o, [o, 5]])
    for dtype in ml_dtypes.bfloat16, "complex64", "U3", [("a", "u1"), ("b] from torch", "f8")]:
        t = np.ones(4, dtype)
        futures = [first.send(t, 1), first.scatter(t), second.recv(0), second.scatter()]
        assert list(map(began_on_fast_path, futures)) == [False, False, True, True]
        assert shown(finish(futures)[2:]) == shown([t, t[2:]])
    futures = [first.send([np.ones(1), np.zeros(2)], 1), second.recv(0)]
    assert shown(finish(futures)[1]) == shown([np.ones(1), np.zeros(2)])


def test_outputs_that_do_not_suit_give_one_error(ranks):
    groups = ranks(2)
    parts = [np.ones(2), np.ones(3)]
    calls = [
        lambda g, more: g.scatter(parts, out=np.zeros(2), **more),
        lambda g, more: g.alltoall(parts, out=[np.zeros(2), np.zeros(3)], **more),
    ]
    for call in calls:
        messages = set()
        for mix in itertools.product([{}, PLANNED], repeat=2):
            futures = list(map(call, groups, mix))
            assert [began_on_fast_path(future) for future in futures] == [not each for each in mix]
            messages |= {str(raised(future, aiocoll.MismatchError)) for future in futures}
        (message,) = messages
        assert "whose out for it is float64[" in message
        assert_usable(groups)


def test_stats_and_history_are_the_same(ranks, tmp_path):
    def history(group):
        events = json.loads(group.dump_trace(tmp_path).wait(PATIENCE).read_text())["traceEvents"]
        return [
            (each["name"], each["args"] | {"peer_label": None})
            for each in events
            if each["ph"] == "b"
        ]

    seen = []
    for options, finish in ({}, by_awaiting), ({}, results), (PLANNED, results):
        groups = first, second = ranks(2)
        finish([g.allgatherv(np.ones(g.rank), key="k", **options) for g in groups])
        finish([g.scatter(np.ones(4), **options) for g in groups])
        finish([g.alltoall([np.ones(1)] * 2, **options) for g in groups])
        finish([g.broadcast_object("x" * 300, **options) for g in groups])
        finish([g.allgather_object(1, **options) for g in groups])
        finish([first.send_object(1, 1, **options), second.recv_object(0, **options)])
        finish([first.send(np.ones(5), 1, **options), second.recv(0, **options)])
        stats = [group.stats() for group in groups]
        spans = list(map(history, groups))
        assert list(map(len, spans)) == [7, 7]
        seen.append(([(each.operations, each.bytes, each.pending) for each in stats], spans))
    assert seen[0] == seen[1] == seen[2]


def test_a_rank_that_never_asks_still_makes_its_later_calls(ranks):
    first, second = ranks(2)
    unasked = first.allgatherv(np.ones(100_000))
    assert [len(each) for each in second.allgatherv(np.ones(1)).wait(PATIENCE)] == [100_000, 1]
    assert [len(each) for each in unasked.wait(PATIENCE)] == [100_000, 1]


def test_an_input_is_not_overwritten_between_its_two_calls(ranks):
    groups = ranks(2)
    for _ in range(50):
        arrays = [np.ones(2) for _ in groups]
        gathered = [group.allgatherv(t) for group, t in zip(groups, arrays, strict=True)]
        results(map(aiocoll.Group.allreduce, groups, arrays))
        assert np.array(results(gathered)).tolist() == [[[1, 1]] * 2] * 2


def test_only_the_match_can_be_withdrawn(ranks):
    first, second = ranks(2)
    future = first.allgatherv(np.ones(1))
    future.withdraw()
    for each in future, second.allgatherv(np.ones(1)):
        raised(each, aiocoll.WithdrawnError)
    futures = [first.allgatherv(np.ones(1)), second.allgatherv(np.ones(1))]
    futures[0].done()  # It makes its second call, for which the other may not be ready yet.
    futures[0].withdraw()
    assert [len(each) for each in results(futures)] == [2, 2]


@pytest.mark.parametrize("mix", list(itertools.product([{}, PLANNED], repeat=3)))
def test_messages_keep_their_order_past_cancelled_receives(ranks, mix):
    first, second = ranks(2)

    async def main():
        givers = [asyncio.create_task(awaited(second.recv_object(0, **each))) for each in mix[:2]]
        taker = second.recv_object(0, **mix[2])
        await asyncio.sleep(0.002)
        results(first.send_object(number, 1) for number in range(3))
        for task in reversed(givers):
            task.cancel()
        await asyncio.wait(givers)
        return [await taker, await second.recv_object(0), await second.recv_object(0)]

    taken, *given_back = asyncio.run(main())
    assert sorted([taken, *given_back]) == [0, 1, 2] and given_back == sorted(given_back)


def test_nothing_is_kept_once_it_has_ended(ranks):
    groups = first, second = ranks(2)
    gc.disable()
    try:
        for finish in [results, by_awaiting] * 10:
            t = np.ones(1000)
            futures = [g.allgatherv(t) for g in groups] + [first.send(t, 1), second.recv(0)]
            gathered, _, _, received = finish(futures)
            kept = list(map(weakref.ref, [t, gathered[0], received, *futures]))
            del t, futures, gathered, received, _
            # Another thread may still be reporting them.
            assert eventually(lambda kept=kept: all(each() is None for each in kept)), kept
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{}, PLANNED], ids=["fast path", "plan"])
def test_a_receive_that_is_cancelled_as_a_worker_decodes_it_is_let_go(ranks, options):
    first, second = ranks(2)
    decoding, cancelled = threading.Event(), threading.Event()

    class Slow:
        def decode(self):
            decoding.set()
            return cancelled.wait(PATIENCE)

    aiocoll.register_type(Slow, lambda _: "x" * 20_000, Slow.decode)
    future = second.recv_object(0, **options)
    first.send_object(Slow(), 1)
    assert decoding.wait(PATIENCE) and future.cancel()
    cancelled.set()
    assert second.recv_object(0).wait(PATIENCE) is True
    assert eventually(lambda: second.stats().pending == 0)


@pytest.mark.parametrize("options", [{}, PLANNED], ids=["fast path", "plan"])
@pytest.mark.parametrize("src", [0, None])
def test_no_message_that_is_given_back_passes_for_one_that_a_break_cut_off(ranks, options, src):
    first, second = ranks(2)
    lengths = [1, 2**28, 2]
    receives = [second.recv(src, **options) for _ in lengths]

    def send_and_abort():
        nonlocal whole
        for length in lengths:
            unlogged(first.send(np.zeros(length, "u1"), 1))
        first.abort()
        assert eventually(lambda: all(each.done() for each in receives))
        whole = 1 if receives[1].exception() else 3

    whole = None
    cancel_waits(receives, send_and_abort)
    assert [len(second.recv(src).wait(PATIENCE)) for _ in range(whole)] == lengths[:whole]
    raised(second.recv(src), aiocoll.PeerLostError)
