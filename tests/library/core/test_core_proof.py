"""A backend is taken only once its data has been seen to cross."""

import threading
import time
from contextlib import ExitStack

import pytest
from internals.limits import set_limits
from third_party import SOCKET, install
from waiting import assert_usable, failure

import aiocoll
from aiocoll.testing import local_groups


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """The example backend, installed as ``wire`` and preferred to shm, for a test to break."""
    install(monkeypatch, tmp_path, wire=SOCKET)
    from socket_backend import SocketBackend

    monkeypatch.setattr(SocketBackend, "priority", 1000)
    set_limits(monkeypatch, least_opening_seconds=0, first_opening_seconds=0.05)
    return SocketBackend


def between(plugin, monkeypatch, ranks, fault):
    """Make ``fault(call)`` take the place of every message between two ranks."""
    start = plugin.start

    def broken(self, call):
        fault(call) if {self.context.rank, call.peer} == ranks else start(self, call)

    monkeypatch.setattr(plugin, "start", broken)


def join_all(folder, size=4, **options):
    place = {"world_size": size, "address": f"file://{folder}/a", "join_timeout": 3}
    return [aiocoll.join(rank=rank, **place, **options) for rank in range(size)]


def engine_threads():
    deadline = time.monotonic() + 10
    while True:
        names = {each.name for each in threading.enumerate()}
        left = names & {"aiocoll-engine", "aiocoll-close", "socket-backend"}
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.01)


FAULTS = {
    "reported success, with wrong data": lambda call: call.finish(),
    "failed with OSError: no route": lambda call: call.finish(OSError("no route")),
    "failed with ZeroDivisionError": lambda call: 1 / 0,
    "did not end within 1 s": lambda call: None,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_pair_that_is_cut_off_fails_the_join_on_all(plugin, monkeypatch, tmp_path, fault):
    between(plugin, monkeypatch, {1, 3}, FAULTS[fault])
    began = time.monotonic()
    errors = list(map(failure, join_all(tmp_path, backend="wire")))
    assert time.monotonic() - began < 3
    assert {type(error) for error in errors} == {aiocoll.BackendError}
    (text,) = set(map(str, errors))
    assert fault in text and "rank 1" in text and "rank 3" in text
    assert "over the interface with address 127.0.0.1" in text
    assert not engine_threads()


@pytest.mark.parametrize("fault", list(FAULTS)[::3])
def test_auto_falls_back_on_all(plugin, monkeypatch, tmp_path, log, fault):
    between(plugin, monkeypatch, {1, 3}, FAULTS[fault])
    with ExitStack() as stack:
        groups = [stack.enter_context(each) for each in join_all(tmp_path)]
        assert [group.backends for group in groups] == [{"cpu": "shm"}] * 4
        assert_usable(groups)
    assert len(log.messages) == 4 and all(fault in each for each in log.messages)


def test_a_sum_that_adds_nothing_fails_the_join(plugin, monkeypatch, tmp_path):
    start = plugin.start
    monkeypatch.setattr(plugin, "operations", ("send", "recv", "allreduce"))
    monkeypatch.setattr(plugin, "reduces", classmethod(lambda cls, dtype, op: dtype == "float32"))
    monkeypatch.setattr(plugin, "start", lambda s, c: c.finish() if c.op else start(s, c))
    for error in map(failure, join_all(tmp_path, 2, backend="wire")):
        assert "a sum over all ranks reported success, with wrong data" in str(error)


def test_an_engine_that_never_connects_is_given_up(plugin, monkeypatch, tmp_path):
    release = threading.Event()

    def connect(self, context):
        time.sleep(1.7)  # Loading its libraries is not held against it.
        context.exchange(b"")
        if context.rank:
            release.wait(30)

    monkeypatch.setattr(plugin, "__init__", connect)
    monkeypatch.setattr(plugin, "close", lambda self: None)
    began = time.monotonic()
    for error in map(failure, join_all(tmp_path, 2, backend="wire")):
        assert "rank 1: over the interface with address 127.0.0.1, connecting did" in str(error)
    assert time.monotonic() - began > 3
    release.set()


@pytest.mark.parametrize("regroup", [lambda g: g.split(0), lambda g: g.shrink()])
def test_a_group_made_from_another_is_tested_too(plugin, monkeypatch, regroup):
    with local_groups(2, backend="wire") as groups:
        opened = plugin.__init__

        def open_broken(self, context):
            opened(self, context)
            self.start = lambda call: call.finish()

        monkeypatch.setattr(plugin, "__init__", open_broken)
        for error in map(failure, list(map(regroup, groups))):
            assert isinstance(error, aiocoll.BackendError) and "wrong data" in str(error)
