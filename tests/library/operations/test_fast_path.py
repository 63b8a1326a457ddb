"""Calls on the fast path must give the same as those that are planned."""

import asyncio
import collections
import gc
import itertools
import time
import weakref

import numpy as np
import pytest
import torch
from internals.probes import stays_on_fast_path
from operations_helpers import PLANNED
from waiting import PATIENCE, assert_usable, cancel_waits, raised, results

import aiocoll

DTYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64"]
CALLS = {
    "allreduce": lambda group, t, **more: group.allreduce(t, aiocoll.ReduceOp.MAX, **more),
    "reduce": lambda group, t, **more: group.reduce(t, 1, op="max", **more),
    "broadcast": lambda group, t, **more: group.broadcast(t, 1, **more),
    "allgather": lambda group, t, **more: group.allgather(t, **more),
    "concat": lambda group, t, **more: group.allgather(t, concat=True, **more),
    "gather": lambda group, t, **more: group.gather(t, 1, **more),
    "reduce_scatter": lambda group, t, **more: group.reduce_scatter(t, "min", **more),
    "alltoall": lambda group, t, **more: group.alltoall(t, **more),
}


def data(rank, shape, dtype, library):
    values = np.random.default_rng(rank).integers(0, 3, shape)
    if library == "numpy":
        return np.array(values, dtype)
    return torch.tensor(values).to(getattr(torch, dtype))


def plain(value):
    if value is None:
        return None
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return type(value), value.dtype, tuple(value.shape), value.tolist()


def assert_every_mix_agrees(groups, call, make):
    """Each rank takes the fast path or not, and all mixes must give what plans alone give."""
    outcomes = []
    for mix in itertools.product([False, True], repeat=len(groups)):
        futures = [
            call(group, make(group.rank), **({} if quick else PLANNED))
            for group, quick in zip(groups, mix, strict=True)
        ]
        assert tuple(stays_on_fast_path(future) for future in futures) == mix
        outcomes.append(plain(results(futures)))
    assert outcomes == outcomes[:1] * len(outcomes)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_one_array(ranks, name, library):
    groups = ranks(2)
    shapes = [(2,), (4, 1, 3), (6, 900)] + [(0, 2)] * (library == "numpy")
    shapes += [()] * (name in ("allreduce", "reduce", "broadcast", "allgather", "gather"))
    for dtype, shape in itertools.product(DTYPES + ["bfloat16"] * (library == "torch"), shapes):
        assert_every_mix_agrees(
            groups, CALLS[name], lambda rank, s=shape, d=dtype: data(rank, s, d, library)
        )


def test_only_the_root_of_a_gather_uses_out(ranks):
    groups = ranks(2)
    outs = [np.zeros(4), np.zeros(4)]
    futures = [g.gather(np.full(2, g.rank + 1.0), 1, out=outs[g.rank], concat=True) for g in groups]
    assert all(stays_on_fast_path(future) for future in futures)
    other, root = results(futures)
    assert other is None and root is outs[1]
    assert [out.tolist() for out in outs] == [[0, 0, 0, 0], [1, 1, 2, 2]]


@pytest.mark.parametrize("name", ["allreduce", "reduce", "broadcast"])
@pytest.mark.parametrize("count", [0, 3, 400])
@pytest.mark.parametrize("container", [list, tuple, dict, collections.OrderedDict])
def test_fused_arrays(ranks, name, count, container):
    def make(rank):
        arrays = [
            data(rank + at, (at % 7 + 1, 3), DTYPES[at % 8], "torch" if at % 3 else "numpy")
            for at in range(count)
        ]
        if container in (list, tuple):
            return container(arrays)
        named = [(f"layer '{at}'" if at % 2 else f"{at}", each) for at, each in enumerate(arrays)]
        return container(named[:: -1 if rank else 1])

    assert_every_mix_agrees(ranks(2), CALLS[name], make)


@pytest.mark.parametrize("size", [3, 50_000])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_messages(ranks, size, library):
    first, second = ranks(2)
    t = data(0, (size,), "int32", library)
    for sending, receiving in itertools.product([{}, PLANNED], repeat=2):
        out = np.zeros(size, "int32")
        send, recv = first.send(t, 1, **sending), second.recv(0, out=out, **receiving)
        assert [stays_on_fast_path(send), stays_on_fast_path(recv)] == [
            not sending,
            not receiving,
        ]
        assert send.wait(PATIENCE) is None and recv.wait(PATIENCE) is out
        assert (out.tolist(), recv.source, send.source) == (t.tolist(), 0, None)
    assert plain(results([first.send(t, 1), second.recv(0)])[1]) == plain(t)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_no_dtype_of_torch_passes_for_another(ranks):
    groups = ranks(2)
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    for dtype in sorted(dtypes, key=str):
        if not str(dtype).startswith(("torch.q", "torch.bits")):
            ours, theirs = (torch.empty(4, dtype=dtype) for _ in groups)
            sent = results([groups[0].send(ours, 1), groups[1].recv(0, out=theirs, **PLANNED)])
            assert sent[1] is theirs


def test_stats_are_the_same(ranks):
    counted = []
    for options in {}, PLANNED:
        groups = ranks(2)
        for call in CALLS.values():
            results(call(group, np.ones(4), **options) for group in groups)
        results(group.barrier(**options) for group in groups)
        first, second = groups
        results([first.send(np.ones(3), 1, **options), second.recv(0, out=np.ones(3), **options)])
        counted.append([(group.stats().operations, group.stats().bytes) for group in groups])
    assert counted[0] == counted[1]


def test_a_tensor_that_is_not_what_its_memory_says(ranks):
    groups = ranks(2)
    negated = [torch._neg_view(torch.ones(2)), torch.full((2,), 3.0)]
    assert [t.tolist() for t in results(map(aiocoll.Group.allreduce, groups, negated))] == [
        [2, 2]
    ] * 2

    shrunk = torch.ones(1000)[500:]
    shrunk.untyped_storage().resize_(2400)
    with pytest.raises(TypeError, match="lacks memory"):
        groups[0].allreduce(shrunk, key="shrunk")

    weights = [torch.nn.Parameter(torch.ones(2)) for _ in groups]
    with pytest.raises(ValueError, match="autograd"):
        groups[0].allreduce(weights[0], key="tracked")
    with torch.no_grad():
        futures = list(map(aiocoll.Group.allreduce, groups, weights))
    assert stays_on_fast_path(futures[0]) and results(futures)[0].tolist() == [2, 2]


def test_memory_outlives_what_the_caller_does_to_its_containers(ranks):
    first, second = ranks(2)
    tensor, array = torch.ones(3), np.ones(3)
    kept = [weakref.ref(tensor.untyped_storage()), weakref.ref(array)]
    fused = [tensor, array]
    future = first.allreduce(fused)
    tensor.data = torch.zeros(1)
    fused.clear()
    del array
    assert stays_on_fast_path(future) and all(each() is not None for each in kept)
    totals, _ = results([second.allreduce([torch.ones(3), np.ones(3)]), future])
    assert [each.tolist() for each in totals] == [[2, 2, 2]] * 2
    assert [each() for each in kept] == [None, None]


def test_deadlines_share_a_timer_and_each_is_kept(ranks):
    first, second = ranks(2, op_timeout=1.3)
    began = time.monotonic()
    patient = first.barrier(key="patient", timeout=1000)
    late, early = first.allreduce(np.ones(1)), first.recv(1, out=np.ones(1), timeout=1)
    for future, seconds in (early, 1), (late, 1.3):
        assert stays_on_fast_path(future)
        assert list(raised(future, aiocoll.CollectiveTimeout).ranks) == [1]
        assert time.monotonic() - began >= seconds
    raised(second.allreduce(np.ones(1)), aiocoll.WithdrawnError)
    results([patient, second.barrier(key="patient")])
    gone = weakref.ref(patient)
    del patient
    assert_usable([first, second])
    assert gone() is None


def test_many_deadlines_are_all_kept(ranks):
    first, _ = ranks(2)
    futures = [first.barrier(key=key, timeout=0.05) for key in range(1000)]
    for future in futures:
        raised(future, aiocoll.CollectiveTimeout)


def test_a_tuple_survives_being_awaited_by_hand(ranks):
    (group,) = ranks(1)

    async def main():
        for _ in range(50):
            fused = (np.ones(1), np.ones(1))
            steps = group.allreduce(fused).__await__()
            with pytest.raises(StopIteration) as stop:
                while True:
                    next(steps)
            assert stop.value.value is fused

    asyncio.run(main())


def test_a_tight_loop_yields(ranks):
    (group,) = ranks(1)

    async def main():
        turns = []
        for _ in range(3):
            asyncio.get_running_loop().call_soon(turns.append, None)
            while not turns:
                await group.barrier()
            turns.clear()
        return group.stats().operations["barrier"]

    # A call takes well over 0.1 us, so this bounds each turn however fast the machine is.
    assert asyncio.run(main()) < 3 * 10_000


def test_a_cancelled_receive_loses_no_message(ranks):
    first, second = ranks(2)

    out = np.zeros(1)
    cancelled = second.recv(0, out=out)
    cancel_waits([cancelled])
    raised(cancelled, aiocoll.WithdrawnError)
    assert stays_on_fast_path(cancelled)

    # A message that a receive gives back must reach one that was made in the meantime.
    async def give_back():
        giver = second.recv(0)
        task = asyncio.ensure_future(giver)
        await asyncio.sleep(0.01)
        first.send(np.ones(1), 1).wait(PATIENCE)
        taker = second.recv(0, out=out)
        task.cancel()
        return await asyncio.wait_for(taker, PATIENCE)

    assert asyncio.run(give_back()).tolist() == [1]


@pytest.mark.parametrize("options", [{}, PLANNED], ids=["fast path", "plan"])
def test_an_end_during_a_garbage_collection_is_not_lost(ranks, options):
    first, second = ranks(2)
    for _ in range(40):  # Python then has no room left for new attributes beside an instance.
        results(group.barrier(**options) for group in (first, second))
    future = first.allreduce(np.ones(1), **options)
    time.sleep(0.05)
    partners = [second]

    def end_it(*_):
        if partners:
            partners.pop().allreduce(np.ones(1)).wait(PATIENCE)
            time.sleep(0.05)  # for another thread to report it

    threshold = gc.get_threshold()
    hoard = [{} for _ in range(200)]  # Spare dicts are handed out with no collection.
    gc.callbacks.append(end_it)
    gc.set_threshold(1)
    try:
        future.one = future.two = hoard
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(end_it)
    end_it()
    assert future.wait(5) == [2]
