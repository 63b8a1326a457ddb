"""The futures that integrations make: `Promise` and `derive`."""

import gc
import threading

import anyio
import numpy as np
import pytest

import aiocoll
from aiocoll.lowlevel import Promise, derive
from aiocoll.testing import local_groups


def test_a_promise_ends_once():
    promise = Promise()
    with pytest.raises(TypeError, match="must be an exception"):
        promise.set_exception("late")
    threading.Timer(0.01, promise.set_result, [7]).start()
    assert promise.wait(30) == 7
    with pytest.raises(RuntimeError, match="already"):
        promise.set_exception(ValueError())
    assert promise.result() == 7


def test_withdrawing_reaches_the_parts_that_have_not_ended():
    seen = []
    ended, pending = Promise(lambda: seen.append("ended")), Promise(lambda: seen.append("pending"))
    ended.set_result(None)
    derive([ended, pending], list).withdraw()
    assert seen == ["pending"]


@pytest.mark.parametrize("expected", [False, True])
def test_an_unread_failure_is_logged_once_unless_it_is_expected(caplog, expected):
    promise = Promise()
    derived = derive([promise], list)
    promise.set_exception(ValueError("unread"), expected=expected)
    assert derived.done()
    del promise, derived
    gc.collect()
    assert caplog.text.count("ValueError: unread") == (not expected)


def test_a_derived_result_is_computed_once_by_its_reader():
    parts, threads = [Promise(), Promise()], []
    derived = derive(parts, lambda got: threads.append(threading.current_thread()) or sum(got))
    parts[1].set_result(2)
    with pytest.raises(TimeoutError):
        derived.wait(0)
    threading.Timer(0.01, parts[0].set_result, [1]).start()
    assert derived.wait(30) == derived.result() == 3
    assert threads == [threading.current_thread()]


def test_a_derived_future_fails_with_its_first_part_once_all_have_ended():
    parts = [Promise(), Promise()]
    derived = derive(parts, list)
    parts[1].set_exception(KeyError())
    assert not derived.done()
    parts[0].set_exception(ValueError())
    assert isinstance(derived.exception(), ValueError)
    assert isinstance(derive([], lambda _: 1 / 0).exception(), ZeroDivisionError)


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_cancelling_the_wait_for_a_derived_receive_loses_no_message(loop):
    async def main():
        async with local_groups(2, op_timeout=30) as (first, second):
            with anyio.move_on_after(0.01):
                await derive([second.recv(0)], list)
            sent = first.send(np.ones(1), 1)
            assert await derive([second.recv(0), sent], lambda got: got[0]) == 1

    anyio.run(main, backend=loop)


def test_a_done_callback_may_read_any_future_but_wait_for_none():
    torch = pytest.importorskip("torch")
    from aiocoll.torch import Pipeline, allreduce, broadcast_parameters

    seen = []

    def callback(done):
        seen.append(done.wait())
        for future in pending:
            with pytest.raises(RuntimeError, match="could deadlock"):
                future.wait(5)
            seen.append("refused")

    with local_groups(2) as groups:
        group, model = groups[0], torch.nn.Linear(1, 1)
        pending = [
            group.barrier(),
            allreduce(torch.ones(1), group=group),
            broadcast_parameters(model, group=group),
            Pipeline(model, group).forward([]),
        ]
        promise = Promise()
        promise.add_done_callback(callback)
        promise.set_result(7)
        groups.abort()
        for future in pending:
            with pytest.raises(aiocoll.CollectiveError):
                future.wait(30)
    assert seen == [7, *["refused"] * 4]
