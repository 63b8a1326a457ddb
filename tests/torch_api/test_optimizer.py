"""DistributedOptimizer reaches the weights that one process reaches on the whole batch."""

import asyncio

import pytest
import torch
import trio
from components import require
from optimizer_helpers import (
    assert_as_one_process,
    batch,
    loss_of,
    make_model,
    on_ranks,
    train,
    weights,
    wrap,
)
from torch import nn

from aiocoll.testing import local_groups
from aiocoll.torch import DistributedOptimizer


@pytest.mark.parametrize(("backend", "n"), [("shm", 1), ("shm", 3), ("gloo", 2), ("ucc", 2)])
def test_sgd_and_adam(backend, n):
    if backend != "shm":
        require(backend)

    def work(group):
        models = {"sgd": make_model(), "adam": make_model()}
        return [train(model, wrap(model, group, kind), group) for kind, model in models.items()]

    assert_as_one_process(work, n, backend=backend)


def test_buckets_travel_during_the_backward_pass_where_no_hook_can_see_them():
    def work(group):
        model, seen = make_model(), []
        optimizer = wrap(model, group, bucket_bytes=1)
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad is not None))
        if group:

            def look(_):
                assert model[2].weight.grad is None
                assert group.stats().operations["allreduce"] >= 2

            model[0].weight.register_hook(look)
        loss_of(model, batch(0, group)).backward()
        assert seen == [True] * 4
        gradients = [parameter.grad.clone() for parameter in model.parameters()]
        optimizer.step()
        return gradients

    assert_as_one_process(work)


def test_a_backward_pass_reaches_optimizers_in_different_orders_or_not_at_all():
    def work(group):
        models = [make_model(0), make_model(1)]
        optimizers = [wrap(model, group) for model in models]
        for used in [[[0, 1], [1, 0]], [[0], [0, 1]], [[1], [0]]]:  # By step and rank.
            ranks = [group.rank] if group else [0, 1]
            losses = [loss_of(models[i], batch(0).chunk(2)[r]) for r in ranks for i in used[r]]
            (sum(losses) / len(ranks)).backward()
            if group:
                for future in [optimizer.step_async() for optimizer in optimizers]:
                    future.wait()
            for optimizer in optimizers:
                if not group:
                    optimizer.step()
                optimizer.zero_grad()
        return list(map(weights, models))

    assert_as_one_process(work)


@pytest.mark.parametrize("passes", [2, 3])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_clipping_and_a_scheduler(passes, set_to_none):
    def work(group):
        model = make_model()
        optimizer = wrap(model, group, backward_passes_per_step=3)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=5)
        for step in range(3):
            optimizer.zero_grad(set_to_none)
            for part in range(passes):
                loss_of(model, batch(10 * step + part, group)).backward()
            if group:
                optimizer.synchronize()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            optimizer.step()
            scheduler.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return weights(model), optimizer.state_dict()["state"]

    assert_as_one_process(work)


@pytest.mark.parametrize("bucket_bytes", [1, 2**20])
def test_gradients_that_some_or_all_ranks_lack(bucket_bytes):
    users = [[[0], [1]], [[0, 1], []], [[], []], [[1], [1]]]  # By step and rank; nobody uses 2.

    def work(group):
        experts = nn.ModuleList(make_model(seed) for seed in range(3))
        optimizer = wrap(experts, group, "adam", bucket_bytes=bucket_bytes)
        for step, used in enumerate(users):
            optimizer.zero_grad()
            for rank in [group.rank] if group else [0, 1]:
                for index in used[rank]:
                    loss = loss_of(experts[index], batch(step).chunk(2)[rank])
                    (loss if group else loss / 2).backward()
            optimizer.step()
        assert all(p.grad is None and p not in optimizer.state for p in experts[2].parameters())
        return weights(experts)

    assert_as_one_process(work)


def test_freezing_thawing_and_adding_parameters():
    def work(group):
        model = make_model()
        model[0].bias.requires_grad_(False)
        optimizer = torch.optim.Adam(model[0].parameters(), 0.1)
        optimizer = DistributedOptimizer(optimizer, group, bucket_bytes=1) if group else optimizer
        reached = [train(model, optimizer, group)]
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.01})
        reached.append(train(model, optimizer, group))
        optimizer.zero_grad()
        model[0].bias.requires_grad_(True)
        model[0].weight.requires_grad_(False)
        loss_of(model, batch(9, group)).backward()
        optimizer.step()
        return [*reached, train(model, optimizer, group)]

    assert_as_one_process(work)


def test_mixed_dtypes_layouts_and_gradients_that_share_a_tensor():
    def work(group):
        kinds = torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.complex64
        model = nn.ParameterList(torch.ones(3, 2, dtype=kind) for kind in kinds)
        model.append(torch.ones(2, 3).t())
        optimizer = torch.optim.SGD(model.parameters(), 0.25)
        if group:
            optimizer = DistributedOptimizer(optimizer, group, bucket_bytes=1)
        factor = torch.arange(6.0).view(3, 2) * (1 + 2 * group.rank if group else 2)
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            joined = (torch.cat([model[0], model[1]]) * factor.repeat(2, 1)).sum()
            (joined + sum((p * factor).sum().real for p in list(model)[2:])).backward()
            optimizer.step()
        return weights(model)

    assert_as_one_process(work)


def test_zero_grad_throws_away_a_backward_pass():
    def work(group):
        model = make_model()
        optimizer = wrap(model, group)
        for step in range(4):
            loss_of(model, batch(9, group)).backward()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            loss_of(model, batch(step, group)).backward()
            optimizer.step()
        return weights(model)

    assert_as_one_process(work)


def test_a_closure_with_a_line_search():
    def work(group):
        model = make_model()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        optimizer = DistributedOptimizer(optimizer, group) if group else optimizer

        def closure():
            model.zero_grad()
            loss = loss_of(model, batch(0, group))
            loss.backward()
            return loss

        return optimizer.step(closure).detach(), weights(model)

    assert_as_one_process(work, tolerance=1e-9)


@pytest.mark.parametrize("clip", [False, True])
def test_grad_scaler_skips_a_step_everywhere_when_one_rank_overflows(clip):
    def work(group):
        model = make_model(dtype=torch.float32)
        optimizer, scaler = wrap(model, group), torch.amp.GradScaler("cpu", init_scale=64)
        for step in range(4):
            optimizer.zero_grad()
            factor = torch.inf if step == 1 and (not group or group.rank) else 1
            scaler.scale(loss_of(model, batch(step, group)) * factor).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32
        return weights(model)

    assert_as_one_process(work, tolerance=1e-6)


@pytest.mark.parametrize("compression", [torch.float16, torch.bfloat16])
def test_compression_rounds_but_does_not_overflow(compression):
    values = [1.0001, 60_000.0, 1e6, 3.4e38 / 2]

    def work(group):
        model = nn.ParameterList(torch.zeros(3) for _ in values)
        optimizer = wrap(model, group, compression=compression, bucket_bytes=1)
        sum(p.sum() * value for p, value in zip(model, values, strict=True)).backward()
        optimizer.synchronize()
        return [p.grad[0].item() for p in model]

    first, second = on_ranks(work)
    assert first == second == pytest.approx(values, rel=2**-8)
    assert first[0] == 1


@pytest.mark.parametrize("library", [asyncio, trio])
def test_the_loop_runs_while_a_step_waits(library):
    async def main():
        async with local_groups(2) as groups:
            models = [make_model(), make_model()]
            optimizers = [wrap(*pair) for pair in zip(models, groups, strict=True)]
            for model, group in zip(models, groups, strict=True):
                parameters = list(model.parameters())
                gradients = torch.autograd.grad(loss_of(model, batch(0, group)), parameters)
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter.grad = gradient
            early = optimizers[0].step_async()
            await library.sleep(0.01)
            assert not early.done()
            with pytest.raises(RuntimeError, match="Await it first"):
                optimizers[0].zero_grad()
            await optimizers[1].synchronize_async()
            await optimizers[1].step_async()
            await early
            return list(map(weights, models))

    model = make_model()
    expected = train(model, wrap(model, None), None, [0])
    reached = trio.run(main) if library is trio else asyncio.run(main())
    torch.testing.assert_close(reached, [expected] * 2, rtol=0, atol=1e-12)


def test_an_optimizer_that_is_ended_or_dropped_leaves_the_model_alone():
    def work(group):
        model = make_model()
        wrap(model, group)
        optimizer = wrap(model, group)
        if group:
            optimizer.remove_hooks()
            with pytest.raises(RuntimeError, match="remove_hooks"):
                optimizer.step()
        return train(model, optimizer.optimizer if group else optimizer, None)

    assert_as_one_process(work)
