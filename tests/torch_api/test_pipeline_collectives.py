"""Stages that communicate: two pipelines of two stages, with each stage split between them."""

import os
import random
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.distributed as dist
from components import require
from pipeline_helpers import finish, squared_error

import aiocoll
import aiocoll.torch
from aiocoll.lowlevel import unscoped
from aiocoll.testing import Ranks, local_groups
from aiocoll.torch import Pipeline, StageError

torch.set_num_threads(1)
PATIENCE = 60
ONES = [torch.ones(2)]


def weights(stage):
    """Of a stage's two halves."""
    generator = torch.Generator().manual_seed(stage)
    return [torch.randn(4, 4, generator=generator).double().requires_grad_() for _ in range(2)]


def request(key):
    """Its microbatches. All requests look alike to a collective."""
    generator = torch.Generator().manual_seed(100 + key)
    return list(torch.randn(2 + key % 2, 3, 4, generator=generator).double())


def reference(keys):
    """Each request's outputs, and for each stage and half the gradient from all of them."""
    model, outputs = [weights(0), weights(1)], {}
    for key in keys:
        x = torch.stack(request(key))
        for halves in model:
            x = sum(x @ half for half in halves).tanh()
        squared_error(x, 0).backward()
        outputs[key] = list(x.detach())
    return outputs, [[half.grad for half in halves] for halves in model]


class Summed(torch.autograd.Function):
    """The sum over the halves, by ``total``, in both directions."""

    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return total(x.clone())

    @staticmethod
    def backward(ctx, gradient):
        return ctx.total(gradient.clone()), None


def in_two_parts(group, x):
    """Keyed collectives, which the ranks start in opposite orders."""
    parts = [("head", x[:1]), ("rest", x[1:])][:: -1 if group.rank else 1]
    for future in [group.allreduce(part, key=key) for key, part in parts]:
        future.wait()
    return x


def by_messages(group, x):
    sent, received = group.send(x, 1 - group.rank), group.recv(1 - group.rank, out=x.clone())
    sent.wait()
    return x + received.wait()


def by_torch(group, x):
    dist.all_reduce(x, group=group)
    return x


def by_torch_messages(group, x):
    other, received = 1 - group.rank(), x.clone()
    sent = dist.isend(x, group=group, group_dst=other)
    dist.recv(received, group=group, group_src=other)
    sent.wait()
    return x + received


def by_shorter_messages(group, x):
    """A receive into a larger buffer takes a second try."""
    other, received = 1 - group.rank(), x.new_zeros(x.numel() + 1)
    sent = dist.isend(x, group=group, group_dst=other)
    dist.recv(received, group=group, group_src=other)
    sent.wait()
    return x + received[:-1].view_as(x)


def summed(total):
    return lambda group, x: Summed.apply(x, partial(total, group))


SUMS = {
    "unkeyed": summed(lambda group, x: group.allreduce(x).wait()),
    "one key": summed(lambda group, x: group.allreduce(x, key="sum").wait()),
    "two keys": summed(in_two_parts),
    "messages": summed(by_messages),
    "differentiable": lambda group, x: aiocoll.torch.allreduce(x, group=group).wait(),
}


def layers_of(line):
    return range(2) if line.world_size == 1 else [line.rank]


def make_pipeline(line, total, name="default", **options):
    """This rank's pipeline and weights. ``total`` sums over the halves."""
    own = [weights(layer)[int(line.name[-1])] for layer in layers_of(line)]

    def stage(x):
        for weight in own:
            x = total(x @ weight).tanh()
        return x

    return Pipeline(stage, line, loss=half_error, name=name, **options), own


def half_error(output, target):
    return squared_error(output, target) / 2  # Both pipelines compute it.


def start_shuffled(pipeline, keys, seed):
    """A call of each method for each key. Those of one key must keep their order."""
    calls = {}
    for key in random.Random(seed).sample(keys, len(keys)):
        trained = pipeline.train(request(key), [0] * len(request(key)), key=key)
        calls[key] = trained, pipeline.forward(request(key), key=key)
    return calls


def check(calls, line, own):
    expected, gradients = reference(sorted(calls))
    for key, futures in calls.items():
        losses, outputs = (future.wait(PATIENCE) for future in futures)
        if line.rank == line.world_size - 1:
            torch.testing.assert_close(outputs, expected[key])
            torch.testing.assert_close(losses, [half_error(each, 0) for each in expected[key]])
    for layer, weight in zip(layers_of(line), own, strict=True):
        torch.testing.assert_close(weight.grad, gradients[layer][int(line.name[-1])])


@pytest.fixture
def layout():
    """Each rank's pipeline's group, and its stage's. Ranks 0 and 1 are the first pipeline."""
    with ExitStack() as stack:
        lines, stages = (
            [stack.enter_context(local_groups(2, f"{kind} {i}")) for i in range(2)]
            for kind in ("line", "stage")
        )
        yield [(lines[i][stage], stages[stage][i]) for i in range(2) for stage in range(2)]


@pytest.fixture
def pair():
    """The same for two pipelines of one stage."""
    with local_groups(2, "stage") as stage, local_groups(1, "a") as a, local_groups(1, "b") as b:
        yield [(a[0], stage[0]), (b[0], stage[1])]


@pytest.mark.parametrize("kind", SUMS)
def test_concurrent_calls_in_any_order_give_the_results_of_one_process(layout, kind, caplog):
    made = [make_pipeline(line, partial(SUMS[kind], stage)) for line, stage in layout]
    calls = [start_shuffled(each, range(8), seed) for seed, (each, _) in enumerate(made)]
    for own, (line, _), (_, weight) in zip(calls, layout, made, strict=True):
        check(own, line, weight)
    assert "nobody read" not in caplog.text


class Stateful(torch.nn.Module):
    """Gives what ``total`` does, unless another call passes through meanwhile."""

    def __init__(self, total):
        super().__init__()
        self.total = total

    def forward(self, x):
        self.kept = x
        return self.total(x) + (self.kept - x)


def test_with_a_stage_group_a_stage_may_keep_state(layout):
    made = [
        make_pipeline(line, Stateful(partial(SUMS["unkeyed"], stage)), stage_group=stage)
        for line, stage in layout
    ]
    calls = [start_shuffled(each, range(6), seed) for seed, (each, _) in enumerate(made)]
    for own, (line, _), (_, weight) in zip(calls, layout, made, strict=True):
        check(own, line, weight)


def start_crosswise(pipelines, start):
    """Each rank is inside the stage with a key of its own before it has the other's call."""
    calls = [start(each, key) for key, (each, _) in enumerate(pipelines)]
    assert all(entered.wait(PATIENCE) for _, entered in pipelines)
    return calls + [start(each, 1 - key) for key, (each, _) in enumerate(pipelines)]


def noting(entered, group, x):
    future = group.allreduce(x.clone())
    entered.set()
    return future.wait()


def with_buffer(total):
    buffer = torch.zeros(2)
    return lambda x: total(buffer.copy_(x)) + (buffer - x)


@pytest.mark.parametrize("make", [Stateful, with_buffer])
def test_without_one_calls_that_disturb_each_others_state_fail(pair, make):
    pipelines = []
    for line, group in pair:
        entered = threading.Event()
        pipelines.append((Pipeline(make(partial(noting, entered, group)), line), entered))
    calls = start_crosswise(pipelines, lambda p, key: p.forward([ONES[0] * key], key=key))
    errors = []
    for key, future in zip([0, 1, 1, 0], calls, strict=True):
        try:
            assert future.wait(PATIENCE)[0].tolist() == [2 * key] * 2
        except StageError as error:
            errors.append(str(error))
    assert any("stage_group=" in each for each in errors)


def test_a_pass_may_wait_for_what_an_earlier_one_started(pair):
    def stage(group, started, entered, key):
        if key not in started:
            started[key] = group.allreduce(torch.tensor(key))
            return None
        entered.set()
        return started[key].wait()

    pipelines = []
    for line, group in pair:
        entered = threading.Event()
        pipelines.append((Pipeline(partial(stage, group, {}, entered), line), entered))
    calls = start_crosswise(pipelines, lambda p, key: p.forward([key, key], key=key))
    assert [future.wait(PATIENCE)[1] for future in calls] == [0, 2, 2, 0]


def test_a_stage_group_outlasts_the_groups_of_a_pipeline_that_failed():
    with local_groups(2, "stage") as groups:
        for inputs in None, ONES:
            with local_groups(1, "a") as a, local_groups(1, "b") as b:
                calls = [
                    Pipeline(partial(SUMS["unkeyed"], group), line, stage_group=group).forward(own)
                    for line, group, own in zip([a[0], b[0]], groups, [inputs, ONES], strict=True)
                ]
                for future in calls:
                    if inputs:
                        assert future.wait(PATIENCE)[0].tolist() == [2, 2]
                    else:
                        with pytest.raises(StageError):
                            future.wait(PATIENCE)


def exit_during_a_wait():
    group, entered = aiocoll.join(rank=0, world_size=1).wait(), threading.Event()

    @unscoped()  # So that no withdrawal ends it.
    def stage(x):
        try:
            future = group.recv(0)
            entered.set()
            future.wait()
        finally:
            time.sleep(0.1)
            print("ended", flush=True)

    Pipeline(stage, group).forward(ONES)
    entered.wait()


def test_the_exit_ends_a_stages_wait_and_lets_its_pass_end():
    code = f"import {__name__} as tests; tests.exit_during_a_wait()"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=180, env=env
    )
    assert (ended.returncode, ended.stdout) == (0, "ended\n"), ended.stderr


@pytest.mark.parametrize("key", [None, 7])
@pytest.mark.parametrize("kind", ["unkeyed", "two keys", "differentiable"])
def test_a_call_that_one_pipeline_gives_up_fails_in_the_other_and_spares_the_next(
    layout, kind, key
):
    def total(stage, x):
        if stage.rank == 0 and x.isnan().any():
            raise KeyError("boom")
        return SUMS[kind](stage, x)

    def run(inputs, pipelines, **options):
        return [each.forward(inputs, key=key, **options) for each in pipelines]

    pipelines = [make_pipeline(line, partial(total, stage))[0] for line, stage in layout]
    first, second = pipelines[:2], pipelines[2:]
    for number, way in enumerate(["raises", "times out", "withdraws"]):
        inputs = [*request(50), request(50)[0] * (torch.nan if way == "raises" else 1)]
        given_up = run(inputs, first, timeout=0.01 if way == "times out" else None)
        if way == "withdraws":
            given_up[0].withdraw()
        if way != "raises":  # Its partner has yet to make the call.
            for future in given_up:
                with pytest.raises((aiocoll.CollectiveTimeout, aiocoll.WithdrawnError, StageError)):
                    future.wait(PATIENCE)
        following = run(request(number), first)
        for future in run(inputs, second):
            with pytest.raises(StageError, match="WithdrawnError"):
                future.wait(PATIENCE)
        expected = reference([number])[0][number]
        torch.testing.assert_close(finish(run(request(number), second)), expected)
        torch.testing.assert_close(finish(following), expected)
        if way == "raises":  # The second stage may hear of it first through the other pipeline.
            for future, cause in zip(given_up, ["boom", "boom|WithdrawnError"], strict=True):
                with pytest.raises(StageError, match=cause):
                    future.wait(PATIENCE)


def test_a_group_without_checks():
    with local_groups(2, "stage", check=False) as groups, ExitStack() as stack:
        lines = [stack.enter_context(local_groups(1, name))[0] for name in "ab"]
        calls = []
        for line, group, keys in zip(lines, groups, ([1, 2], [2, 1]), strict=True):
            pipeline = Pipeline(partial(SUMS["unkeyed"], group), line)
            calls += [(key, pipeline.forward([torch.tensor([key])], key=key)) for key in keys]
        assert [future.wait(PATIENCE) for _, future in calls] == [[2 * key] for key, _ in calls]


@pytest.mark.parametrize("where", ["inputs", "stage", "collective"])
def test_a_timeout_ends_a_call_whatever_the_stage_is_doing(pair, where):
    (line, group), entered, go = pair[0], threading.Event(), threading.Event()

    def block(place):
        if place == where and not go.is_set():
            entered.set()
            group.barrier().wait() if where == "collective" else go.wait(PATIENCE)

    def inputs():
        block("inputs")
        yield from ONES

    def stage(x):
        block("stage")
        block("collective")
        return x

    pipeline = Pipeline(stage, line)
    try:
        while not entered.is_set():  # On a busy machine, it may time out before it has begun.
            for future in [pipeline.forward(inputs(), key=key, timeout=0.05) for key in (1, 1, 2)]:
                with pytest.raises(aiocoll.CollectiveTimeout, match="stage 0 timed out"):
                    future.wait(PATIENCE / 2)
    finally:
        go.set()
    torch.testing.assert_close(pipeline.forward(ONES, key=1).wait(PATIENCE), ONES)


def test_a_backward_pass_that_outlasts_its_call_adds_to_no_gradient(pair):
    weight, entered, go = torch.ones(2, requires_grad=True), threading.Event(), threading.Event()

    def stage(x):
        y = x * weight
        y.register_hook(lambda _: entered.set() or (go.wait(PATIENCE) and None))
        return y

    pipeline = Pipeline(stage, pair[0][0], loss=squared_error)
    try:
        while not entered.is_set():
            with pytest.raises(aiocoll.CollectiveTimeout):
                pipeline.train(ONES, [0], timeout=0.1).wait(PATIENCE / 2)
    finally:
        go.set()
    pipeline.train(ONES, [0]).wait(PATIENCE)
    assert weight.grad.tolist() == [2, 2]


def test_passes_that_do_not_communicate_never_overlap(pair):
    running, seen = [], set()

    def stage(x):
        running.append(x)
        time.sleep(0.002)
        seen.add((len(running), threading.get_ident()))
        return running.pop()

    pipeline = Pipeline(stage, pair[0][0])
    for future in [pipeline.forward(ONES * 3, key=key) for key in range(8)]:
        future.wait(PATIENCE)
    assert [count for count, _ in seen] == [1]


def test_a_buffer_that_concurrent_calls_share_is_refused(pair):
    (line, group), buffer = pair[0], torch.zeros(2)
    entered = threading.Event()

    def stage(x):
        future = group.allreduce(buffer.copy_(x))
        entered.set()
        return future.wait().clone()

    pipeline = Pipeline(stage, line)
    first = pipeline.forward(ONES, key=1)
    assert entered.wait(PATIENCE)
    with pytest.raises(StageError, match="arrays of its own"):
        pipeline.forward(ONES, key=2).wait(PATIENCE)
    with pytest.raises(StageError, match="WithdrawnError"):
        first.wait(PATIENCE)


def test_an_optimizer_averages_a_stage_with_a_rank_that_has_no_pass(pair):
    models = [torch.nn.Linear(2, 1, bias=False) for _ in pair]
    optimizers = [
        aiocoll.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0), group)
        for model, (_, group) in zip(models, pair, strict=True)
    ]
    trained = Pipeline(models[0], pair[0][0], loss=lambda y, _: y.sum()).train(ONES, [0])
    waiting = optimizers[1].synchronize_async()
    trained.wait(PATIENCE)
    optimizers[0].synchronize()
    waiting.wait(PATIENCE)
    assert [model.weight.grad.tolist() for model in models] == [[[0.5, 0.5]]] * 2


def by_sum(group, x):
    return group.allreduce(x).wait()


def serve_in_processes(folder):
    """Two pipelines of one stage, since each process takes seconds to import torch."""
    rank = int(os.environ["AIOCOLL_RANK"])
    dist.init_process_group("aiocoll", f"file://{folder}/store", world_size=2, rank=rank)
    world, gloo = aiocoll.join().wait(), dist.new_group(backend="gloo")
    line = world.split(rank).wait()
    for i, group in enumerate([dist.group.WORLD, gloo]):
        for total in by_torch, by_torch_messages, by_shorter_messages:
            pipeline, own = make_pipeline(
                line, partial(summed(total), group), f"{total.__name__}{i}"
            )
            check(start_shuffled(pipeline, range(4), rank), line, own)
        # This form passes through torch's operator, which aiocoll then intercepts for all groups.
        # Gloo's calls must still be put in order.
        dist.group.WORLD.allreduce(torch.ones(1)).wait()

    pipeline, own = make_pipeline(line, Stateful(partial(summed(by_torch), gloo)), stage_group=gloo)
    check(start_shuffled(pipeline, range(4), rank), line, own)

    # The first call fails in one pipeline, before anything shows which group the stage uses.
    for total, group in (by_torch, gloo), (by_sum, world):
        pipeline = make_pipeline(line, partial(total, group), total.__name__)[0]
        with pytest.raises(StageError, match="WithdrawnError" if rank else "needs inputs"):
            pipeline.forward(request(0) if rank else None).wait(PATIENCE)
        world.barrier().wait()
        outputs = pipeline.forward(request(1)).wait(PATIENCE)
        torch.testing.assert_close(outputs, reference([1])[0][1])

    futures = [] if rank else [pipeline.forward(request(key), key=key) for key in range(3)]
    Ranks.report("ready")
    Ranks.hear("killed")
    for future in futures:
        with pytest.raises(aiocoll.PeerLostError):
            future.wait(PATIENCE)


@pytest.mark.usefixtures("forked_with_torch")
def test_torchs_collectives_on_two_backends_and_a_rank_that_dies(tmp_path):
    require("gloo")
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    with Ranks(serve_in_processes, 2, str(tmp_path), timeout=180, env=env) as job:
        job.expect("ready")
        job.kill(1)
        job.tell("killed")
        assert job.wait([0]) == [0]
