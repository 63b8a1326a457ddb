"""Rare orders of events among launches, each brought about on purpose."""

import gc
import threading
import time
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest
import simulator
from group_rig import assert_usable, failure, on, outcomes, ranks, read
from test_cuda_direct import call, sums, warm
from waiting import eventually, results

import aiocoll
from aiocoll._core.outcomes import Aborted
from aiocoll._cuda.device import Device


def scheduler_of(group):
    return group._dispatcher.scheduler.load()


def a_group_enters_while_another_waits_in_a_launch(setup, options):
    """That launch waits for rank 1, where it is behind the newcomer, which waits for rank 0."""
    from aiocoll._cuda.join_turn import JoinTurn

    take, futures = JoinTurn.take, []

    def late_on_rank_0(turn, context):
        if context.rank == 0:
            assert eventually(lambda: scheduler_of(first[1]).order._heap)
            futures.extend(call(g, "broadcast", on(g.rank, [g.rank]), 1) for g in first)
            assert eventually(lambda: scheduler_of(first[0])._running)
        take(turn, context)

    with (
        warm(options) as first,
        mock.patch.object(JoinTurn, "take", late_on_rank_0),
        ranks(2, "second", **options) as second,
    ):
        assert list(map(read, results(futures))) == [[1], [1]]
        assert_usable(second)


def a_newcomer_finds_the_stream_of_direct_launches(setup, options):
    with ranks(2, **options) as first:
        with ranks(2, "second", **options) as second:
            results(sums(first))
            assert_usable(second)
        assert eventually(lambda: all(len(scheduler_of(g).order.members) == 1 for g in first))
        for _ in range(3):
            results(sums(first))
            for scheduler in map(scheduler_of, first):
                assert scheduler.order.last_stream[0] is scheduler


def an_allocation_that_waits_for_the_gpu_holds_up_no_earlier_launch(setup, options):
    """torch frees its cache when memory is short, which waits for all kernels."""
    from aiocoll._cuda import placing as module

    scratch, answers = module.scratch, []

    def after_the_first(*arguments):
        assert eventually(first.done)
        return scratch(*arguments)

    with warm(options) as groups, mock.patch.object(module, "scratch", after_the_first):
        sender, receiver = map(scheduler_of, groups)
        receiver.order._clock += 100
        with mock.patch.object(receiver._agreements, "_submit", answers.append):
            first, second = groups[1].recv(0, out=on(1, [0]), tag=1), groups[1].recv(0, tag=2)
            sent = [groups[0].send(on(0, [1]), 1, tag=1)]
            assert eventually(lambda: len(sender.order._heap) == 1)
            sent.append(groups[0].send(on(0, [2]), 1, tag=2))
            assert eventually(lambda: len(sender.order._heap) == 2)
        for answer in answers:
            receiver._agreements._submit(answer)
        assert list(map(read, results([first, second]))) == [[1], [2]]
        results(sent)


def an_aborted_engine_is_left_alone_before_the_log_closes(setup, options):
    from aiocoll._cuda.direct import Direct

    close = Direct.close

    def slowly(direct):
        time.sleep(0.1)  # The abort has woken the native thread that sleeps on the kernel.
        close(direct)

    with warm(options) as groups, simulator.held(device=1):
        futures, scheduler = sums(groups), scheduler_of(groups[0])
        state = scheduler.direct.state
        assert eventually(lambda: state().oldest >= 0 and not state().launching)
        with mock.patch.object(Direct, "close", slowly):
            scheduler.end(Aborted())
            scheduler.released.result(20)
        assert (state().error, simulator.violations()) == (0, [])
    assert all(isinstance(failure(each), aiocoll.CollectiveError) for each in futures)


def nothing_is_launched_in_the_place_of_a_direct_launch_that_failed(setup, options):
    from aiocoll._cuda import launch_thread

    with mock.patch.object(launch_thread, "_CHECK_SECONDS", 1000), warm(options) as groups:
        before = simulator.calls("ncclBroadcast")
        simulator.fail("ncclAllReduce", 5)
        futures = sums(groups)
        assert eventually(lambda: any(scheduler_of(g).direct.state().error for g in groups))
        futures += [call(g, "broadcast", on(g.rank, [1]), 0) for g in groups]
        assert all(isinstance(failure(each), aiocoll.CollectiveError) for each in futures)
        assert simulator.calls("ncclBroadcast") - before <= 1


class SignalError(BaseException):
    pass


def interrupt_a_match(groups, calls, owner, name):
    """Raise once in that function, on this thread. Gives rank 0's future, and rank 1's if any."""
    function, raised = getattr(owner, name), []

    def once(*arguments):
        if threading.current_thread() is threading.main_thread() and not raised:
            raised.append(True)
            raise SignalError
        return function(*arguments)

    scheduler_of(groups[1]).direct.stop()
    while not raised:  # Another thread may see the match first.
        futures = [calls[0](groups[0])]
        with suppress(SignalError), mock.patch.object(owner, name, once):
            futures.append(calls[1](groups[1]))
            results(futures[1:])
        if not raised:
            results(futures)
    return futures


REPEAT = (lambda group: sums([group])[0],) * 2
MESSAGE = lambda group: group.send(on(0, [1]), 1), lambda group: group.recv(0)


def a_match_that_a_signal_handler_loses_breaks_the_group(setup, options):
    """All later launches would wait for it."""
    for calls in REPEAT, MESSAGE:
        with warm(options) as groups:
            futures = interrupt_a_match(groups, calls, scheduler_of(groups[1])._matches, "add")
            assert all(isinstance(failure(each), aiocoll.PeerLostError) for each in futures)
            assert eventually(lambda: not groups[1]._dispatcher.operations)


def a_signal_handler_cannot_lose_a_match_on_its_way_out_of_native_code(setup, options):
    with warm(options) as groups:
        # Only for the function that native code calls.
        names = SimpleNamespace(**vars(aiocoll._core.outcomes))
        with mock.patch("aiocoll._log.endpoint.outcomes", names):
            futures = interrupt_a_match(groups, REPEAT, names, "Done")
        assert list(map(read, results(futures))) == [[3, 2]] * len(futures)
        assert_usable(groups)


def nothing_is_left(setup, options):
    gc.collect()
    assert not (left := simulator.violations(leaks=True)), left


SCENARIOS = (
    a_group_enters_while_another_waits_in_a_launch,
    a_newcomer_finds_the_stream_of_direct_launches,
    an_allocation_that_waits_for_the_gpu_holds_up_no_earlier_launch,
    an_aborted_engine_is_left_alone_before_the_log_closes,
    nothing_is_launched_in_the_place_of_a_direct_launch_that_failed,
    a_match_that_a_signal_handler_loses_breaks_the_group,
    a_signal_handler_cannot_lose_a_match_on_its_way_out_of_native_code,
    nothing_is_left,
)


@pytest.mark.parametrize("name", [each.__name__ for each in SCENARIOS])
def test_races(name):
    problem = outcomes(SCENARIOS, "shm-nccl")[name]
    assert problem is None, problem


def first_receives_make_room_together():
    new_stream = Device.new_stream

    def slowly(device):
        time.sleep(0.05)
        return new_stream(device)

    with ranks(2) as (first, second), mock.patch.object(Device, "new_stream", slowly):
        sends = [first.send(on(0, [tag]), 1, tag=tag) for tag in range(3)]
        got = results([second.recv(0, tag=tag) for tag in range(3)])
        results(sends)
        return list(map(read, got))


def test_threads_that_first_allocate_together_leak_no_stream(simulate):
    assert simulate(first_receives_make_room_together, leaks=True) == [[[0], [1], [2]]]
