import asyncio
import threading
import time

import pytest
import torch
from components import require
from pipeline_helpers import (
    check_training,
    finish,
    make_pipelines,
    start_forward,
    start_training,
)

import aiocoll
from aiocoll.testing import Ranks, local_groups
from aiocoll.torch import Pipeline, StageError

torch.set_num_threads(1)
INPUTS = [torch.full((2,), float(i)) for i in range(9)]
TARGETS = [0] * 9


@pytest.fixture(scope="module")
def three():
    with local_groups(3, "failing pipeline") as groups:
        yield groups


def identity(x):
    return x * torch.ones((), requires_grad=True)


def failing(where):
    """A stage that fails at the microbatch of twos."""

    def boom(*_):
        raise KeyError("boom")

    def stage(x):
        y = identity(x)
        if x[0] == 2:
            boom() if where == "forward" else y.register_hook(boom)
        return y

    return stage


def errors_of(futures, kind, match=None):
    errors = []
    for future in futures:
        with pytest.raises(kind, match=match) as caught:
            future.wait(30)
        errors.append(caught.value)
    return errors


def check_usable(pipelines):
    assert finish(start_training(pipelines, INPUTS[3:6], TARGETS[:3])) == [18, 32, 50]


def check_failure(groups, schedule, where, culprit):
    stages = [failing(where) if rank == culprit else identity for rank in range(3)]
    pipelines = make_pipelines(groups, stages, schedule=schedule)
    message = f"stage {culprit} failed in the {where} pass of microbatch 2: KeyError: 'boom'"
    errors = errors_of(start_training(pipelines, INPUTS, TARGETS), StageError, message)
    assert [error.stage for error in errors] == [culprit] * 3
    assert isinstance(errors[culprit].__cause__, KeyError)
    check_usable(pipelines)


@pytest.mark.parametrize("backend", ["shm", "gloo", "ucc"])
def test_an_exception_reaches_every_stage_and_leaves_the_pipeline_usable(backend, caplog):
    if backend != "shm":
        require(backend)
    with local_groups(3, backend=backend) as groups:
        for schedule in "1f1b", "gpipe":
            for where in "forward", "backward":
                for culprit in range(3):
                    check_failure(groups, schedule, where, culprit)
    assert "nobody read" not in caplog.text


def test_an_exception_does_not_wait_for_a_busy_stage(three):
    entered, go = threading.Event(), threading.Event()

    def inputs():
        yield INPUTS[0]
        assert entered.wait(30)
        raise OSError("no more data")

    def busy(x):
        entered.set()
        assert go.wait(60)
        return x

    pipelines = make_pipelines(three, [identity, busy, identity])
    first, middle, last = start_forward(pipelines, inputs())
    try:
        errors_of([first, last], StageError, "stage 0 .* no more data")
    finally:
        go.set()
    errors_of([middle], StageError, "stage 0 .* no more data")
    check_usable(pipelines)


def test_the_cause_arrives_even_if_each_stage_then_leaves():
    async def run(group, stage):
        try:
            await Pipeline(stage, group).forward(INPUTS)
        except aiocoll.CollectiveError as error:
            group.abort()
            return str(error)

    async def main():
        async with local_groups(3) as groups:
            return await asyncio.gather(*map(run, groups, [identity, identity, failing("forward")]))

    for message in asyncio.run(main()):
        assert "stage 2 failed" in message


def test_one_failed_request_spares_the_others(three):
    pipelines = make_pipelines(three, [identity, failing("forward"), identity])
    calls = [start_forward(pipelines, [x], key=i) for i, x in enumerate(INPUTS[:4])]
    errors_of(calls.pop(2), StageError, "with key 2")
    assert [finish(each)[0][0] for each in calls] == [0, 1, 3]


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        (None, TARGETS, "first stage needs inputs"),
        (torch.ones(9, 2), TARGETS, "first stage needs inputs .* not a tensor"),
        (INPUTS, None, "last stage needs targets"),
        (INPUTS, TARGETS[:4], "more microbatches than the 4 targets"),
        (INPUTS[:4], TARGETS, "more targets than the 4 microbatches"),
    ],
)
def test_bad_batches(three, inputs, targets, message):
    pipelines = make_pipelines(three, [identity] * 3)
    errors_of(start_training(pipelines, inputs, targets), StageError, message)
    check_usable(pipelines)


@pytest.mark.parametrize(
    ("stage", "loss", "message"),
    [
        (lambda x: {"x": x}, None, "stage 0 .* not dict"),
        (lambda x: (x, x.to_sparse(), x), None, "stage 0 failed in the forward"),
        (identity, torch.sub, "stage 2 .* one element"),
    ],
)
def test_bad_outputs(three, stage, loss, message):
    pipelines = make_pipelines(three, [stage, identity, identity])
    if loss:
        pipelines[2] = Pipeline(identity, three[2], loss=loss)
    errors_of(start_training(pipelines, INPUTS, TARGETS), StageError, message)
    check_training(three, "1f1b")


def test_stages_that_disagree(three):
    pipelines = make_pipelines(three, [identity] * 3)
    futures = [pipelines[0].train(INPUTS), pipelines[1].forward(), pipelines[2].forward()]
    errors_of(futures, StageError, r"called forward\(\), but stage 0 called train\(\)")
    check_usable(pipelines)
    pipelines[2:] = make_pipelines(three[2:], [identity], schedule="gpipe")
    errors_of(start_training(pipelines, INPUTS, TARGETS), StageError, "'gpipe', but .* '1f1b'")
    pipelines[2] = Pipeline(identity, three[2])
    errors_of(start_training(pipelines, INPUTS, TARGETS), StageError, "loss=")


def test_bad_arguments(three):
    for options in {"schedule": "fast"}, {"max_in_flight": 0}, {"loss": 1}, {"name": 1}:
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
            Pipeline(identity, three[0], **options)
    with pytest.raises(TypeError, match="key must be"):
        Pipeline(identity, three[0]).forward(INPUTS, key=1.5)


def test_a_cancelled_wait_holds_up_nobody(three):
    pipelines = make_pipelines(three, [identity] * 3)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pipelines[1].forward(), 0.02)
        return await asyncio.gather(pipelines[0].forward(INPUTS), pipelines[2].forward())

    torch.testing.assert_close(asyncio.run(main())[1], INPUTS)
    check_usable(pipelines)


@pytest.mark.parametrize("kind", [aiocoll.WithdrawnError, aiocoll.CollectiveTimeout])
def test_calls_that_are_given_up_end_on_the_stages_that_come_later(three, kind):
    pipelines = make_pipelines(three, [identity] * 3)
    timeout = 0.05 if kind is aiocoll.CollectiveTimeout else None
    for _ in range(2):  # The second waits behind the first.
        future = pipelines[0].forward(INPUTS, timeout=timeout)
        if timeout is None:
            future.withdraw()
        (error,) = errors_of([future], kind, "stage 0")
        assert error.ranks == ((1, 2) if timeout else (0,))
    for _ in range(2):
        errors_of([each.forward() for each in pipelines[1:]], kind, "stage 0")
    check_usable(pipelines)


def test_the_groups_timeout_applies():
    with local_groups(2, op_timeout=0.05) as groups:
        errors_of([Pipeline(identity, groups[1]).forward()], aiocoll.CollectiveTimeout)
        groups.abort()


def test_a_stage_that_closes_is_named():
    with local_groups(3) as groups:
        pipelines = make_pipelines(groups, [identity] * 3)
        futures = [pipelines[0].forward(INPUTS), pipelines[1].forward()]
        groups[2].close().wait(30)
        assert [e.ranks for e in errors_of(futures, aiocoll.PeerLostError)] == [(2,)] * 2


def train_until_killed():
    def stuck(x):
        y = identity(x)
        y.register_hook(lambda _: Ranks.report("in backward") or Ranks.hear("never"))
        return y

    with aiocoll.join() as group:
        (pipeline,) = make_pipelines([group], [stuck if group.rank else identity])
        try:
            pipeline.train(INPUTS, TARGETS).wait()
        except aiocoll.PeerLostError as error:
            return error.ranks


@pytest.mark.usefixtures("forked_with_torch")
def test_a_stage_that_dies_in_backward_is_named():
    with Ranks(train_until_killed, 2) as job:
        job.expect("in backward", [1])
        job.kill(1)
        assert job.results([0]) == [(1,)]


def test_an_unread_timeout_is_logged_while_the_other_stage_stays_away(caplog):
    with local_groups(2, "absent stage") as groups:
        Pipeline(identity, groups[0]).forward(INPUTS, timeout=0.01)
        deadline = time.monotonic() + 30
        while "nobody read this failure: CollectiveTimeout" not in caplog.text:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        groups.abort()


def test_a_stages_own_kind_of_lost_peer_reaches_the_other_stages(three):
    class ShardLost(aiocoll.PeerLostError):
        pass

    def stage(x):
        raise ShardLost("a shard is gone", [7])

    pipelines = make_pipelines(three, [identity, stage, identity], name="own error")
    errors = errors_of(start_forward(pipelines, INPUTS), aiocoll.PeerLostError, "a shard is gone")
    assert [error.ranks for error in errors] == [(7,)] * 3
