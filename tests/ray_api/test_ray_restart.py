"""The bookkeeping of an executor and of a join, with no cluster."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import aiocoll
from aiocoll import PeerLostError, WithdrawnError


@pytest.mark.parametrize("restarted", [False, True])
def test_a_failure_ends_only_the_workers_that_it_ran_on(monkeypatch, restarted):
    ray = pytest.importorskip("ray")
    from aiocoll.ray import RayExecutor, WorkerError, _executor

    executor, ended = RayExecutor(1), []

    def start(label):
        executor._workers = [Mock()]
        executor._held.callback(ended.append, label)

    def results(*_):
        if restarted:
            executor.shutdown()
            start("new")
        raise WorkerError("rank 0 died", 0)

    monkeypatch.setattr(ray, "put", Mock())
    monkeypatch.setattr(_executor, "results", results)
    start("old")
    with pytest.raises(WorkerError):
        executor.execute(print)
    assert ended == ["old"]
    assert bool(executor._workers) == restarted


@pytest.mark.parametrize(
    ("complaint", "blamed"),
    [
        (PeerLostError("lost", [1]), 1),
        (WithdrawnError("a bad call", [1]), 1),
        (ExceptionGroup("tasks", [PeerLostError("lost", [1])]), 1),
        (ExceptionGroup("tasks", [PeerLostError("lost", [1]), KeyError()]), 0),
        (KeyError(), 0),
    ],
)
def test_a_complaint_is_followed_to_the_rank_that_failed(monkeypatch, complaint, blamed):
    ray = pytest.importorskip("ray")
    from aiocoll.ray import WorkerError, _waiting

    def get(ref):
        error = ray.exceptions.RayError()
        error.cause = [complaint, ValueError()][ref]
        raise error

    monkeypatch.setattr(ray, "wait", lambda refs, timeout: (refs[:1], refs[1:]))
    monkeypatch.setattr(ray, "get", get)
    with pytest.raises(WorkerError) as caught:
        _waiting.results([0, 1], "default", _waiting.Deadline())
    assert caught.value.rank == blamed


def test_a_shutdown_ends_a_start_that_is_waiting(monkeypatch):
    ray = pytest.importorskip("ray")
    from aiocoll.ray import RayExecutor, _executor

    executor, waiting, freed = RayExecutor(1, start_timeout=20), threading.Event(), Mock()

    def place(count, needs, group, deadline):
        waiting.set()
        while deadline.has_time_left():
            time.sleep(0.005)
        raise aiocoll.RendezvousError("no room")

    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "remote", Mock())
    monkeypatch.setattr(executor, "_reserve", lambda held: held.callback(freed))
    monkeypatch.setattr(_executor, "place", place)
    with ThreadPoolExecutor(1) as thread:
        start = thread.submit(executor.start)
        assert waiting.wait(20)
        executor.shutdown()
        freed.assert_called_once()
        with pytest.raises(RuntimeError, match="shut down while it was starting"):
            start.result()


def test_a_join_that_fails_at_its_last_step_leaves_no_group(monkeypatch):
    ray = pytest.importorskip("ray")
    from aiocoll.ray import WorkerError, _actors, _inside, _waiting

    steps = []

    def call_here(step, *args):
        steps.append(step)
        return step(None, *args)

    def results(values, name, _):
        if steps[-1] is _inside.keep:
            assert aiocoll.is_initialized(name)
            raise WorkerError("rank 1 died", 1)
        return values

    monkeypatch.setattr(ray, "get_runtime_context", Mock())
    monkeypatch.setattr(ray, "wait", Mock())
    monkeypatch.setattr(_actors, "_caller", lambda _: call_here)
    monkeypatch.setattr(_actors, "results", results)
    with pytest.raises(WorkerError):
        _actors.form([object()], "last step", {}, _waiting.Deadline(20))
    assert not aiocoll.is_initialized("last step") and not _inside._attempts


def test_ranks_on_a_node_are_consecutive():
    pytest.importorskip("ray")
    from aiocoll.ray._placing import by_node

    places = by_node(5, {"CPU": 1}, [{"CPU": 2}] * 4, dict(enumerate("abab")))
    assert places == [(0, 0), (2, 1), (0, 2), (1, 0), (3, 1)]
