"""Collectives that native code launches, and repeated ones that need no plan."""

import gc
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import simulator
from group_rig import failure, is_running, on, outcomes, ranks, read
from waiting import eventually, results

import aiocoll


def call(group, name, *arguments, **options):
    """As from a thread that has chosen the rank's device."""
    import cupy

    with cupy.cuda.Device(group.rank):
        return getattr(group, name)(*arguments, **options)


def sums(groups, **options):
    arrays = [on(group.rank, [group.rank + 1, 1]) for group in groups]
    return [call(g, "allreduce", a, **options) for g, a in zip(groups, arrays, strict=True)]


def is_repeat(future):
    return type(future).__name__ == "RepeatFuture"


@contextmanager
def warm(options):
    """Two ranks whose `sums` need no plan."""
    with ranks(2, **options) as groups:

        def learnt():
            futures = sums(groups)
            assert list(map(read, results(futures))) == [[3, 2]] * 2
            return all(map(is_repeat, futures))

        assert eventually(learnt)
        yield groups


@contextmanager
def never_in_python():
    from aiocoll._cuda.scheduler import Scheduler

    with mock.patch.object(Scheduler, "run", autospec=True, side_effect=Scheduler.run) as run:
        yield
    assert not run.called


def repeated_calls_never_reach_the_launch_thread(setup, options):
    with warm(options) as groups:
        before = groups[0].stats()
        with never_in_python():
            futures = [each for key in (None, 1, "k") for each in sums(groups, key=key, timeout=60)]
            assert list(map(read, results(futures))) == [[3, 2]] * 6
        assert all(map(is_repeat, futures))
        after = groups[0].stats()
        assert after.operations["allreduce"] - before.operations["allreduce"] == 3
        assert (after.bytes - before.bytes, after.pending) == (24, 0)


def direct_launches_are_in_the_history(setup, options):
    with warm(options) as groups:
        planned = next(groups[0]._dispatcher.recent())
        results(sums(groups, key="k"))
        late = call(groups[0], "allreduce", on(0, [1, 1]), key="late", timeout=0)
        assert is_repeat(late) and isinstance(failure(late), aiocoll.CollectiveTimeout)
        spans = [each for each in groups[0]._dispatcher.recent() if each.key]
        assert [(each.kind, each.key, each.signature, each.outcome) for each in spans] == [
            ("allreduce", b"sk", planned.signature, "ok"),
            ("allreduce", b"slate", planned.signature, "CollectiveTimeout"),
        ]
        assert planned.ended_ns < spans[0].began_ns < spans[0].ended_ns <= spans[1].began_ns


def other_collectives_are_launched_directly_too(setup, options):
    def run():
        gathered = results(call(g, "allgather", on(g.rank, [g.rank])) for g in groups)
        shares = results(call(g, "reduce_scatter", on(g.rank, [1, 2])) for g in groups)
        copies = results(call(g, "broadcast", on(g.rank, [g.rank] * 3), 1) for g in groups)
        assert list(map(read, gathered + shares)) == [[[0], [1]], [[0], [1]], [2], [4]]
        assert list(map(read, copies)) == [[1, 1, 1]] * 2

    with warm(options) as groups:
        run()
        with never_in_python():
            run()


def a_repeat_behind_another_kind_of_call_is_launched_by_the_scheduler(setup, options):
    with warm(options) as groups:
        for size in range(3, 8):
            new = [call(g, "allreduce", on(g.rank, [1] * size)) for g in groups]
            sent = [groups[0].send(on(0, [size]), 1), groups[1].recv(0)]
            repeats = [each for _ in range(3) for each in sums(groups)]
            assert list(map(read, results(repeats))) == [[3, 2]] * 6
            assert list(map(read, results(new))) == [[2] * size] * 2
            assert read(results(sent)[1]) == [size]


def more_calls_than_native_code_takes(setup, options):
    with warm(options) as groups:
        with simulator.held(device=1):
            futures = [each for _ in range(70) for each in sums(groups)]
            assert eventually(lambda: all(map(is_running, futures[-2:])))
        assert list(map(read, results(futures))) == [[3, 2]] * 140


def a_forked_child_ends_the_repeats_that_the_scheduler_has(setup, options):
    with warm(options) as groups:
        with simulator.held(device=1):
            # More than native code takes.
            repeats = [each for _ in range(70) for each in sums(groups)]
            assert eventually(lambda: all(each._scheduled for each in repeats[-4:]))
            if (child := os.fork()) == 0:
                try:
                    errors = {type(each.exception()) for each in repeats}
                    closed = all(group.closed for group in groups)
                    os._exit(not (closed and errors == {aiocoll.GroupClosedError}))
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
        assert list(map(read, results(repeats))) == [[3, 2]] * 140


def calls_on_one_array_keep_their_order_and_wait_for_no_gpu(setup, options):
    import cupy

    with warm(options) as groups:
        arrays = [on(rank, [1, 1]) for rank in range(2)]
        with simulator.held(device=1):
            for key in range(3):
                futures = [call(g, "allreduce", arrays[g.rank], key=key) for g in groups]
            with cupy.cuda.Device(0):
                stream = cupy.cuda.Stream(non_blocking=True)
                assert futures[0].on_stream(stream).wait(20) is arrays[0]
                with stream:
                    copy = arrays[0] + 0
            assert not futures[0].done()
        stream.synchronize()
        assert read(copy) == [8, 8]
        results(futures)


def a_repeat_can_end_before_its_match(setup, options):
    with warm(options) as groups:
        (late,) = sums(groups[:1], timeout=0.01)
        assert is_repeat(late) and isinstance(failure(late), aiocoll.CollectiveTimeout)
        assert isinstance(failure(*sums(groups[1:])), aiocoll.WithdrawnError)
        unlike = [*sums(groups[:1]), call(groups[1], "allreduce", on(1, [1]))]
        assert all(isinstance(failure(each), aiocoll.MismatchError) for each in unlike)
        assert list(map(read, results(sums(groups)))) == [[3, 2]] * 2


def a_failure_waits_until_the_array_is_the_users_again(setup, options):
    for leaver in range(2):
        with warm(options) as groups:
            with simulator.held(device=1):
                futures = sums(groups)
                assert eventually(lambda: all(map(is_running, futures)))  # noqa: B023
                groups[leaver].abort()
                assert isinstance(failure(futures[0]), aiocoll.CollectiveError)
                assert eventually(lambda: groups[1]._dispatcher.log.closed)
                assert not futures[1].done()
            assert isinstance(failure(futures[1]), aiocoll.CollectiveError)
            assert all(map(simulator.idle, simulator.streams()))


def an_error_in_a_direct_launch_breaks_the_group(setup, options):
    for name, code in ("ncclAllReduce", 5), ("cuEventSynchronize", 700):
        with warm(options) as groups:
            simulator.fail(name, code)
            errors = list(map(failure, sums(groups)))
            assert all(isinstance(each, aiocoll.CollectiveError) for each in errors), errors
            assert any(f"error {code}" in str(each) for each in errors), errors


def nothing_is_left(setup, options):
    gc.collect()
    assert not (left := simulator.violations(leaks=True)), left


SCENARIOS = (
    repeated_calls_never_reach_the_launch_thread,
    direct_launches_are_in_the_history,
    other_collectives_are_launched_directly_too,
    a_repeat_behind_another_kind_of_call_is_launched_by_the_scheduler,
    more_calls_than_native_code_takes,
    a_forked_child_ends_the_repeats_that_the_scheduler_has,
    calls_on_one_array_keep_their_order_and_wait_for_no_gpu,
    a_repeat_can_end_before_its_match,
    a_failure_waits_until_the_array_is_the_users_again,
    an_error_in_a_direct_launch_breaks_the_group,
    nothing_is_left,
)


@pytest.mark.parametrize("name", [each.__name__ for each in SCENARIOS])
@pytest.mark.parametrize("setup", ["shm-nccl", "socket-nccl"])
def test_direct(setup, name):
    problem = outcomes(SCENARIOS, setup)[name]
    assert problem is None, problem
