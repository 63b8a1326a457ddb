"""A signal handler may run, raise or wait between any two steps of the main thread."""

import contextlib
import itertools
import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest
from waiting import PATIENCE, assert_usable, eventually, failure

import aiocoll
from aiocoll._core import reactor
from aiocoll._core.locks import InterruptSafeEvent
from aiocoll._core.threads import _Pool, run_alone
from aiocoll._core.timers import Deadlines
from aiocoll._core.wakeups import _Waker
from aiocoll._runtime.operation import Operation
from aiocoll.lowlevel import derive, interrupt_safe_lock

CALLS = {
    "fast path": lambda group, t: group.allreduce(t),
    "one step": lambda group, t: group.allreduce(t[::2]),
    "two steps": lambda group, t: group.allgatherv(t[::2]),
    "two steps on the fast path": lambda group, t: group.allgatherv(t),
}


def ctrl_c():
    raise KeyboardInterrupt


def interrupt(work, step, handler):
    """Run ``handler`` at the given one of the places where Python handles signals."""
    left = step

    def profile(frame, event, argument):
        nonlocal left
        # Closing a generator expression counts as a call, but handles no signals.
        ours = frame.f_globals["__name__"].startswith("aiocoll.")
        if event in ("call", "c_return") and ours and frame.f_code.co_name != "<genexpr>":
            left -= 1
            if left < 0:
                sys.setprofile(None)
                handler()

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return left < 0


@pytest.mark.parametrize("backend", ["shm"], indirect=True)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ctrl_c_anywhere_leaves_no_future_and_no_array_stuck(make_groups, call):
    (group,) = make_groups(1)
    t, futures = np.ones(4), []

    def work():
        futures.append(call(group, t))
        futures[0].wait(PATIENCE)

    for step in itertools.count():
        futures.clear()
        try:
            interrupt(work, step, ctrl_c)
            break
        except KeyboardInterrupt:
            pass
        # Another thread ends what was interrupted, and may break the group in doing so.
        assert eventually(lambda group=group: not group._dispatcher.operations)
        errors = [failure(future) for future in (*futures, call(group, t))]
        assert all(each is None or isinstance(each, aiocoll.CollectiveError) for each in errors)
        if errors[-1]:
            group.abort()
            (group,) = make_groups(1)
    assert step > 5


@pytest.mark.parametrize("backend", ["shm"], indirect=True)
def test_ctrl_c_once_a_call_is_in_the_log_spares_the_thread_that_takes_it_on(pair, monkeypatch):
    launch, recoveries = Operation._launch, []

    def launch_and_interrupt(self, *arguments):
        launch(self, *arguments)
        raise KeyboardInterrupt

    def recover_and_advance(value):
        while recoveries:
            recoveries.pop()()
        Operation._advance(interrupted, value)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Operation, "_launch", launch_and_interrupt)
        patch.setattr("aiocoll._runtime.dispatcher.run_soon", recoveries.append)
        pair[0].allgatherv(np.ones(4)[::2])  # The fast path declines it.
    (interrupted,) = pair[0]._dispatcher.operations
    interrupted._advance = recover_and_advance
    assert failure(pair[1].allgatherv(np.ones(2))) is failure(interrupted) is None
    assert not recoveries
    assert_usable(pair)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("backend", ["shm"], indirect=True)
@pytest.mark.parametrize("leave", ["close", "abort"])
def test_a_group_still_ends_after_ctrl_c_anywhere_in_its_close(make_groups, leave):
    for step in itertools.count():
        (group,) = make_groups(1)
        pending = group.recv(0)
        reached = True
        with contextlib.suppress(KeyboardInterrupt):
            reached = interrupt(getattr(group, leave), step, ctrl_c)
        group.close().wait(PATIENCE)
        assert isinstance(failure(pending), aiocoll.GroupClosedError)
        if not reached:
            break
    assert step > 5


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_handler_can_wait_for_a_call_of_its_own_anywhere(pair, call):
    a, b = pair

    def handler():
        # Late, so that this thread sleeps and others must end its call. One needs the group's lock.
        threading.Timer(0.002, b.send_object, ["answer", 0]).start()
        assert a.recv_object(1, timeout=PATIENCE).wait(PATIENCE) == "answer"

    for step in itertools.count():
        theirs = call(b, np.ones(4))
        reached = interrupt(lambda: call(a, np.ones(4)).wait(PATIENCE), step, handler)
        theirs.wait(PATIENCE)
        if not reached:
            break
    assert step > 5


@pytest.mark.parametrize("backend", ["shm"], indirect=True)
def test_a_wait_runs_the_handler_of_a_signal_that_did_not_wake_it(pair):
    def signal_this_thread():
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, lambda *_: pair[1].barrier())
    try:
        future = pair[0].barrier(timeout=PATIENCE / 2)
        threading.Timer(0.05, signal_this_thread).start()
        assert future.wait() is None
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_ctrl_c_does_not_make_a_derived_future_finish_twice():
    total = np.array([8])

    def halve(_):
        total[0] //= 2
        ctrl_c()

    future = derive([], halve)
    with pytest.raises(KeyboardInterrupt):
        future.wait()
    assert "interrupted" in str(future.exception())
    assert total == 4


def use_a_deadline():
    deadlines = Deadlines()
    return lambda action: deadlines.set(0.001, action)


def use_a_worker():
    return _Pool().submit


def use_another_loop():
    return _Waker(reactor.loop()).call


@pytest.mark.parametrize("make", [use_a_deadline, use_a_worker, use_another_loop])
def test_ctrl_c_in_a_hand_over_to_another_thread_spares_later_ones(make, monkeypatch):
    monkeypatch.setattr("aiocoll._core.threads._IDLE_SECONDS", 0.001)
    for step in itertools.count():
        hand_over = make()
        with contextlib.suppress(KeyboardInterrupt):
            interrupt(partial(hand_over, lambda: None), step, ctrl_c)
            break
        for later in threading.Event(), threading.Event():
            hand_over(later.set)
            assert later.wait(PATIENCE)
            time.sleep(0.01)  # An idle worker ends.
    assert step > 2


def hold(lock):
    with lock:
        pass


@pytest.mark.parametrize(
    "make, use", [(interrupt_safe_lock, hold), (InterruptSafeEvent, InterruptSafeEvent.set)]
)
def test_a_real_signal_leaves_no_lock_held(make, use):
    shared = make()
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(30):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while True:
                    use(shared)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    run_alone(lambda: use(shared), "another").result(PATIENCE)
