"""Grad modes, orders, bad input and lost ranks."""

import asyncio
import inspect
import logging
import queue
from pathlib import Path

import pytest

from aiocoll.testing import Ranks

torch = pytest.importorskip("torch")

from differentiable_helpers import close, in_thread, leaf, on_each, values  # noqa: E402

import aiocoll  # noqa: E402
import aiocoll.torch as at  # noqa: E402
from aiocoll.testing import local_groups  # noqa: E402

ONES = torch.ones(2, dtype=torch.float64)


@pytest.fixture
def pair():
    with local_groups(2, "rules") as groups:
        yield groups


def still_works(pair):
    futures = [at.allreduce(ONES, group=group) for group in pair]
    close([future.wait(10) for future in futures], [2 * ONES] * 2)


def test_the_default_group_from_a_coroutine():
    async def main():
        async with aiocoll.join():
            x = leaf(0, 2)
            future = at.allreduce(x)
            assert isinstance(future, aiocoll.Future)
            y = await future
            assert y is await future
            (y * 3).sum().backward()
            return x.grad

    close(asyncio.run(main()), 3 * ONES)


def test_the_future_times_out_calls_back_and_withdraws(pair):
    first, called = at.allreduce(ONES, group=pair[0]), queue.SimpleQueue()
    first.add_done_callback(called.put)
    with pytest.raises(TimeoutError, match="goes on"):
        first.wait(0.01)
    with pytest.raises(RuntimeError, match="not done"):
        first.result()
    second = at.allreduce(ONES, group=pair[1])
    assert called.get(timeout=10) is first
    close([first.result(), second.wait(10)], [2 * ONES] * 2)

    lonely = at.allreduce(ONES, group=pair[0], key="lonely")
    lonely.withdraw()
    with pytest.raises(aiocoll.WithdrawnError):
        lonely.wait(10)


def test_a_cancelled_receive_loses_no_message(pair):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(at.recv(0, group=pair[1]), 0.01)
        sent, came = at.send(ONES, 1, group=pair[0]), at.recv(None, group=pair[1])
        got, _ = await asyncio.wait_for(asyncio.gather(came, sent), 10)
        return got, came.source

    close(asyncio.run(main()), (ONES, 0))


def test_passes_run_backward_in_different_orders_and_twice(pair):
    def rank(group):
        xs = [leaf(i, 2) for i in range(4)]
        keys = ["a", "a", None, None]
        ys = [at.allreduce(x, group=group, key=k).wait() for x, k in zip(xs, keys, strict=True)]

        def twice(i):
            for weight in (i, 10):
                ys[i].backward(weight * ONES, retain_graph=True)

        for each in [in_thread(twice, i) for i in range(4)[:: 1 if group.rank else -1]]:
            each.result(20)
        return [x.grad for x in xs]

    close(on_each(pair, rank), [[2 * (i + 10) * ONES for i in range(4)]] * 2)


def test_grad_mode_is_that_of_the_call(pair):
    tracked = [at.allreduce(leaf(0, 2), "max", group=group) for group in pair]
    with torch.no_grad():
        untracked = [at.allreduce(leaf(0, 2), "max", group=group) for group in pair]
        assert tracked[0].wait(10).requires_grad
    with torch.inference_mode():
        assert tracked[1].wait(10).requires_grad
    assert not any(future.wait(10).requires_grad for future in untracked)
    constant = [at.allreduce(ONES, group=group) for group in pair]
    assert not any(future.wait(10).requires_grad for future in constant)


def test_a_rank_whose_input_needs_no_gradient_still_contributes(pair):
    def rank(group):
        x = values(0, 2).requires_grad_(group.rank == 0)
        share = at.scatter(None if group.rank else x, group=group).wait()
        (at.allreduce(x, group=group).wait() * (group.rank + 1) + share).sum().backward()
        return x.grad

    close(on_each(pair, rank), [5 * ONES, None])


def test_inputs_and_results_may_be_changed_in_place(pair):
    xs = [leaf(rank, 2) for rank in range(2)]
    futures = []
    for group, x in zip(pair, xs, strict=True):
        hidden = x * 1
        futures.append(at.allgather(hidden, group=group))
        hidden.mul_(100)
    close(futures[0].wait(10), torch.stack(xs))
    on_each(pair, lambda group: futures[group.rank].wait().mul_(3).sum().backward())
    close([x.grad for x in xs], [6 * ONES] * 2)


def test_ranks_that_differ_in_grad_mode_or_op_all_get_an_error(pair):
    futures = [at.allreduce(leaf(0, 2), group=pair[0])]
    with torch.no_grad():
        futures.append(at.allreduce(leaf(0, 2), group=pair[1]))
    for future in futures:
        with pytest.raises(aiocoll.MismatchError, match=r"ranks \[1\] are under no_grad"):
            future.wait(10)
    for future in [at.allreduce(ONES, ["min", "max"][g.rank], group=g) for g in pair]:
        with pytest.raises(aiocoll.MismatchError, match="another operation or op"):
            future.wait(10)
    still_works(pair)


def test_a_plain_call_in_its_place_is_a_mismatch(pair):
    for future in at.allreduce(ONES, group=pair[0], key=1), pair[1].allreduce(ONES.clone(), key=1):
        with pytest.raises(aiocoll.MismatchError):
            future.wait(10)


@pytest.mark.parametrize("read", [True, False])
def test_a_dropped_result_fails_the_other_backward_pass(pair, read):
    futures = [at.reduce(leaf(0, 2), group=group) for group in pair]
    y = futures[0].wait(10)
    if read:
        futures[1].wait(10)
    futures.clear()
    with pytest.raises(aiocoll.WithdrawnError, match="given up by rank 1"):
        in_thread(y.sum().backward).result(10)
    still_works(pair)


def test_a_receiver_under_no_grad_fails_the_senders_backward_pass(pair):
    sent = at.send(leaf(0, 2), 1, group=pair[0])
    with torch.no_grad():
        close(at.recv(0, group=pair[1]).wait(10), values(0, 2))
    with pytest.raises(aiocoll.WithdrawnError, match="given up by rank 1"):
        in_thread(sent.wait(10).backward).result(10)


def test_a_sender_that_drops_its_handle_leaves_the_receiver_free(pair):
    at.send(leaf(0, 2), 1, group=pair[0])
    weight = leaf(1, 2)
    in_thread((at.recv(0, group=pair[1]).wait(10) @ weight).backward).result(10)
    close(weight.grad, values(0, 2))


def test_forward_passes_alone_log_nothing(caplog):
    with caplog.at_level(logging.WARNING), local_groups(2, "forward") as groups:
        on_each(
            groups, lambda g: [at.allreduce(leaf(0, 2), group=g).wait().ndim for _ in range(50)]
        )
        still_works(groups)
    assert not [record for record in caplog.records if "'forward'" in record.getMessage()]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_messages_refuse_second_derivatives(pair):
    sent = at.send(leaf(0, 2), 1, group=pair[0])
    for y in at.recv(0, group=pair[1]).wait(10).sum(), sent.wait(10):
        with pytest.raises(RuntimeError, match="no second derivative"):
            y.backward(create_graph=True)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda g: at.allreduce(ONES.to_sparse(), group=g), TypeError, "sparse"),
        (lambda g: at.allreduce(ONES.numpy(), group=g), TypeError, "torch.Tensor"),
        (lambda g: at.allreduce(ONES, "median", group=g), ValueError, "median"),
        (lambda g: at.broadcast(ONES, 2, group=g), ValueError, "root=2"),
        (lambda g: at.alltoall(ONES, [1, 2], group=g), ValueError, "splits"),
        (lambda g: at.alltoall([ONES, ONES], [1, 1], group=g), ValueError, "splits"),
    ],
)
def test_a_bad_argument_fails_the_other_rank_too(pair, call, error, words):
    with pytest.raises(error, match=words):
        call(pair[0])
    with pytest.raises(aiocoll.WithdrawnError):
        at.allreduce(ONES, group=pair[1]).wait(10)
    still_works(pair)


def test_a_rank_lost_during_backward_is_named(pair):
    y = on_each(pair, lambda group: at.allreduce(leaf(0, 2), group=group).wait())
    running = in_thread(y[0].sum().backward)
    pair[1].abort()
    with pytest.raises(aiocoll.PeerLostError, match="rank 1") as caught:
        running.result(20)
    assert caught.value.ranks == (1,)


def test_backward_needs_a_group_that_takes_keys():
    with local_groups(2, "unchecked", check=False) as groups:
        ys = on_each(groups, lambda group: at.allreduce(leaf(0, 2), group=group).wait())
        close(ys[0], 2 * values(0, 2))
        with pytest.raises(ValueError, match="check=False"):
            ys[0].sum().backward()


def test_tensors_in_shared_memory_handed_to_spawned_processes():
    (printed,) = Ranks.run(Path(__file__).with_name("differentiable_spawning.py"), 1, timeout=100)
    assert (
        printed.strip()
        == "[[4.0, 6.0], [4.0, 6.0]] [[3.0, 3.0], [3.0, 3.0]] [[1.0, 2.0], [3.0, 4.0]]"
    )


@pytest.mark.parametrize(
    "name",
    [
        "allreduce",
        "reduce",
        "broadcast",
        "allgather",
        "gather",
        "scatter",
        "reduce_scatter",
        "alltoall",
    ],
)
def test_a_collective_shows_its_keywords_and_names_itself_for_a_wrong_one(pair, name):
    function = getattr(at, name)
    last = list(inspect.signature(function).parameters.values())[-3:]
    assert [(each.name, each.kind, each.default) for each in last] == [
        (keyword, inspect.Parameter.KEYWORD_ONLY, None) for keyword in ("group", "key", "timeout")
    ]
    for wrong in "timeuot", "name":
        with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected keyword .* '{wrong}'"):
            function(ONES, group=pair[0], **{wrong: 1})
    still_works(pair)
