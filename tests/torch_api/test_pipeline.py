import asyncio
import random
import threading
import time

import anyio
import pytest
import torch
from components import require
from pipeline_helpers import (
    check_training,
    finish,
    make_batch,
    make_pipelines,
    make_stages,
    start_forward,
    start_training,
)
from waiting import eventually

from aiocoll.testing import local_groups
from aiocoll.torch import Pipeline

torch.set_num_threads(1)
both_schedules = pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])


@pytest.fixture(scope="module")
def three():
    with local_groups(3, "pipeline") as groups:
        yield groups


@pytest.mark.parametrize(
    ("n", "backend"), [(1, "shm"), (2, "shm"), (3, "shm"), (3, "gloo"), (3, "ucc")]
)
def test_both_schedules_reach_the_weights_of_one_process(n, backend):
    if backend != "shm":
        require(backend)
    with local_groups(n, backend=backend) as groups:
        check_training(groups, "1f1b")
        check_training(groups, "gpipe")


@both_schedules
@pytest.mark.parametrize("sizes", [(4,), (1, 2), (2, 0, 3)])
def test_few_microbatches_and_the_least_in_flight(three, schedule, sizes):
    check_training(three, schedule, sizes, max_in_flight=1)


def test_no_microbatches(three):
    pipelines = make_pipelines(three, make_stages(3))
    assert finish(start_training(pipelines, [], [])) == []
    assert finish(start_forward(pipelines, [])) == []


def test_a_group_without_checks():
    with local_groups(2, check=False) as groups:
        check_training(groups, "1f1b")


def test_the_default_group_and_a_frozen_first_stage(three):
    with local_groups(1):
        assert Pipeline(torch.neg).forward([torch.ones(())]).wait(30) == [-1]
    stages = make_stages(3)
    stages[0].requires_grad_(False)
    finish(start_training(make_pipelines(three, stages), *make_batch()[2:]))
    graded = [{p.grad is not None for p in stage.parameters()} for stage in stages]
    assert graded == [{False}, {True}, {True}]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("1f1b", ["FFFBFBFBBB", "FFBFBFBFBB", "FBFBFBFBFB"]),
        ("gpipe", ["FFFFFBBBBB"] * 3),
    ],
)
def test_the_order_of_passes(three, schedule, expected):
    def noting(passes):
        def stage(x):
            passes.append("F")
            y = x * torch.ones((), requires_grad=True)
            y.register_hook(lambda _: passes.append("B"))
            return y

        return stage

    passes = [[], [], []]
    pipelines = make_pipelines(three, map(noting, passes), schedule=schedule)
    finish(start_training(pipelines, [torch.ones(2)] * 5, [0] * 5))
    assert ["".join(each) for each in passes] == expected


@pytest.mark.parametrize("depth", [1, 3])
def test_transfers_go_on_during_compute_up_to_the_bound(three, depth):
    go, seen = threading.Event(), [[], []]

    def counting(rank):
        return lambda x: seen[rank].append(x) or x

    stages = [counting(0), counting(1), lambda x: go.wait(30) and x]
    inputs = (torch.full((i + 1,), i) for i in range(30))
    futures = start_forward(make_pipelines(three, stages, max_in_flight=depth), inputs)
    # The last stage is busy with one. On each link, `depth` have arrived and `depth` wait to go.
    bound = [1 + 4 * depth, 1 + 2 * depth]
    assert eventually(lambda: len(seen[0]) >= bound[0])
    time.sleep(0.1)
    counts = [len(each) for each in seen]
    go.set()
    assert counts == bound
    assert [each.tolist() for each in finish(futures)] == [[i] * (i + 1) for i in range(30)]


def test_concurrent_requests_pair_by_key(three):
    pipelines = make_pipelines(three, make_stages(3))
    (whole,) = make_stages(1)
    keys = [*range(12), "1", "long" * 100]
    requests = {key: make_batch((1 + i, 2))[2] for i, key in enumerate(keys)}

    async def serve(rank):
        order = random.Random(rank).sample(keys, len(keys))
        calls = [pipelines[rank].forward(None if rank else requests[k], key=k) for k in order]
        return dict(zip(order, await asyncio.gather(*calls), strict=True))

    async def main():
        return await asyncio.gather(*map(serve, range(3)))

    answers = asyncio.run(main())[-1]
    for key, inputs in requests.items():
        torch.testing.assert_close(answers[key], [whole(*each) for each in inputs])
        assert not answers[key][0].requires_grad


def test_calls_with_one_key_pair_in_order_and_names_keep_pipelines_apart(three):
    a = make_pipelines(three, [torch.neg] * 3, name="a")
    b = make_pipelines(three, [torch.clone] * 3, name="b")
    early = b[0].forward([torch.tensor(7)])
    calls = [start_forward(a, [torch.tensor(i)] * i) for i in range(5)]
    assert [finish(each) for each in calls] == [[-i] * i for i in range(5)]
    assert finish([early, b[1].forward(), b[2].forward()]) == [7]


@pytest.mark.anyio
async def test_the_loop_runs_while_a_stage_computes(three):
    entered, go = threading.Event(), threading.Event()

    def slow(x):
        entered.set()
        assert go.wait(30)
        return x * torch.ones((), requires_grad=True)

    async def release():
        while not entered.is_set():
            await anyio.sleep(0.001)
        go.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(release)
        futures = start_training(make_pipelines(three, [slow] * 3), [torch.ones(2)], [4])
        assert [await future for future in futures] == [None, None, [18]]


def test_the_callers_autocast_applies(three):
    pipelines = make_pipelines(three, [torch.nn.Linear(2, 2)] * 3)
    with torch.autocast("cpu", torch.bfloat16):
        futures = start_forward(pipelines, [torch.ones(1, 2)])
    assert finish(futures)[0].dtype == torch.bfloat16
    assert finish(start_forward(pipelines, [torch.ones(1, 2)]))[0].dtype == torch.float32
