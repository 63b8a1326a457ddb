"""`once` makes a thing one time, whoever asks and whenever."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from aiocoll.lowlevel import once
from aiocoll.testing import Ranks


def test_threads_that_ask_together_share_one_call():
    made, start = [], threading.Barrier(4)

    @once
    def make(key):
        made.append(thing := object())
        time.sleep(0.05)
        return thing

    def ask(_):
        start.wait(20)
        return make("key")

    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(ask, range(4)))
    assert got == [*made] * 4 and make("key") is made[0]


def test_other_arguments_do_not_wait():
    inside = threading.Barrier(2)
    make = once(lambda key: (inside.wait(20), key)[1])
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(make, "ab")) == ["a", "b"]


def test_an_error_is_not_cached():
    divisors = [1, 0]
    make = once(lambda: 1 / divisors.pop())
    with pytest.raises(ZeroDivisionError):
        make()
    assert [make(), make()] == [1, 1]


def fork_during_the_call():
    parent, inside, forked = os.getpid(), threading.Event(), threading.Event()

    @once
    def make():
        if os.getpid() == parent:
            inside.set()
            forked.wait()
        return 7

    threading.Thread(target=make).start()
    inside.wait()
    if not (child := os.fork()):
        os._exit(make())
    forked.set()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_does_not_wait_for_its_parents_thread():
    assert Ranks.run(fork_during_the_call, 1, timeout=30) == [7]
