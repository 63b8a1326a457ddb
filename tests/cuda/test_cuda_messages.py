"""Messages of CUDA arrays use NCCL, share launches, and wait only for their own producers."""

import time
from types import SimpleNamespace
from unittest import mock

import pytest
import simulator
from group_rig import on, outcomes, ranks, read
from waiting import PATIENCE, eventually, results

import aiocoll.lowlevel
from aiocoll import _native


def launches_of(work):
    """For each NCCL group that it launches, the kinds of its calls."""
    before = len(simulator.kernels())
    work()
    launched = simulator.kernels()[before:]
    return sorted(sorted(call.partition("(")[0] for call in each) for each in launched)


def messages_alone_use_nccl_without_the_third_rank(setup, options):
    def exchange():
        assert read(results([first.send(on(0, [1, 2]), 2), third.recv(0)])[1]) == [1, 2]
        out = on(0, [0])
        results([first.recv(2, out=out), third.send(on(2, [3]), 0)])
        assert read(out) == [3]

    with ranks([None] * 3, **options) as (first, _, third):
        results([first.send(on(0, [0]), 2), third.recv(0, out=on(2, [0]))])
        assert launches_of(exchange) == [["recv"]] * 2 + [["send"]] * 2
        assert (simulator.pinned_bytes(), simulator.contexts()) == (0, [0, 2])


def a_batch_is_one_nccl_group_once_warm(setup, options):
    def exchange():
        arrays = [(on(g.rank, [g.rank]), on(g.rank, [-1])) for g in groups]
        for array, _ in arrays:
            read(array)  # Its producer has finished.
        futures = []
        for group, (mine, out) in zip(groups, arrays, strict=True):
            with aiocoll.lowlevel.batch():
                futures += [group.send(mine, 1 - group.rank), group.recv(1 - group.rank, out=out)]
        results(futures)
        assert [read(out) for _, out in arrays] == [[1], [0]]

    from aiocoll._cuda import launch_thread
    from aiocoll._cuda.device_order import DeviceOrder

    def late(*arguments, settle=DeviceOrder.settle):
        time.sleep(0.01)
        settle(*arguments)

    # A busy machine must not part them.
    patient = dict.fromkeys(["_UNMATCHED_SECONDS", "_MATCHED_SECONDS"], PATIENCE)
    for devices in ([0, 1], [None, None]):
        with mock.patch.multiple(launch_thread, **patient), ranks(devices, **options) as groups:
            exchange()
            with mock.patch.object(DeviceOrder, "settle", late):
                assert launches_of(exchange) == [["recv", "send"]] * 2


def a_slow_producer_holds_up_no_other_peers_message(setup, options):
    import cupy

    with cupy.cuda.Device(0):
        slow, quick = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with ranks(3, **options) as (first, second, third):
        for value in range(2):  # The first messages, and later ones.
            late = second.recv(0, out=on(1, [0]))
            with simulator.held(slow):
                with slow:
                    sent = first.send(on(0, [value + 5]), 1)
                with quick:
                    other = first.send(on(0, [value]), 2)
                assert read(results([other, third.recv(0)])[1]) == [value]
                assert read(results([third.send(on(2, [7]), 1), second.recv(2)])[1]) == [7]
                assert not (sent.done() or late.done())
            assert read(results([sent, late])[1]) == [value + 5]


def arrays_reach_a_rank_that_took_the_fast_path_for_lack_of_a_gpu(setup, options):
    def message(first, second):
        return second.recv(0), first.send(on(0, [1, 2]), 1)

    def message_given_back(first, second):
        giver, taker = second.recv(0), second.recv(0)
        sent = first.send(on(0, [1, 2]), 1)
        assert eventually(lambda: giver._seen)
        giver._wait_cancelled()
        return taker, sent

    def scatter(first, second):
        return second.scatter(), first.scatter(on(0, [0, 0, 1, 2]))

    def in_an_object(first, second):
        return second.broadcast_object(), first.broadcast_object(on(0, [1, 2]))

    for start in message, message_given_back, scatter, in_an_object:
        no_gpu_shown = mock.patch("aiocoll._arrays.binding._library_device", return_value=None)
        with no_gpu_shown, ranks([None] * 2, **options) as groups:
            futures = start(*groups)
            assert isinstance(futures[0], _native.FastFuture)
            assert read(results(futures)[0]) == [1, 2]
            assert eventually(lambda groups=groups: groups[1].stats().pending == 0)


SCENARIOS = (
    messages_alone_use_nccl_without_the_third_rank,
    a_batch_is_one_nccl_group_once_warm,
    a_slow_producer_holds_up_no_other_peers_message,
    arrays_reach_a_rank_that_took_the_fast_path_for_lack_of_a_gpu,
)


def test_every_batch_gets_its_own_time_to_complete(monkeypatch):
    from aiocoll._core.batches import Batch
    from aiocoll._cuda import launch_thread

    def waits_for(batch):
        return launch_thread.LaunchThread._waits_for_batch(thread, SimpleNamespace(batch=batch))

    thread = SimpleNamespace(_lingering=(None, 0.0))
    for now in range(20):
        monkeypatch.setattr(launch_thread, "monotonic", lambda now=now: now)
        assert waits_for(Batch())  # Each may lie where the last one did.
    assert waits_for(batch := Batch())
    monkeypatch.setattr(launch_thread, "monotonic", lambda: 20)
    assert not waits_for(batch)


@pytest.mark.parametrize("name", [each.__name__ for each in SCENARIOS])
def test_messages(name):
    problem = outcomes(SCENARIOS, "shm-nccl")[name]
    assert problem is None, problem
