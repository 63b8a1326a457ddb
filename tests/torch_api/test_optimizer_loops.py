"""However a loop makes, changes or uses gradients, it gets what one process would."""

import types

import pytest
import torch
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
from torch.utils.checkpoint import checkpoint

import aiocoll
from aiocoll.torch import DistributedOptimizer


class TwoPhase(torch.optim.Optimizer):
    """Has a method that moves the weights, and one that steps through another optimizer."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, 0.1)

    @torch.no_grad()
    def nudge(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad, alpha=0.01)

    def step(self, closure=None, *, times=1):
        for _ in range(times):
            self.base.step()
        return times


def distribute(optimizer, group, **options):
    return DistributedOptimizer(optimizer, group, **options) if group else optimizer


def by_backward(model, group):
    loss_of(model, batch(0, group)).backward()


def by_assignment(model, group):
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(loss_of(model, batch(1, group)), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def by_backward_then_adding(model, group):
    by_backward(model, group)
    model[0].weight.grad += batch(2, group).mean()


def by_backward_then_replacing(model, group):
    by_backward(model, group)
    model[0].weight.grad.data = batch(2, group).mean().repeat(8, 4)
    model[0].bias.grad = batch(3, group).mean().repeat(8)
    model[2].weight.grad.data.clamp_(-0.1, 0.1)


def by_more_passes_than_declared(model, group):
    for step in range(3):
        loss_of(model, batch(step, group)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def by_a_short_accumulation(model, group):
    by_backward(model, group)


@pytest.mark.parametrize(
    "make_gradients",
    [
        by_backward,
        by_assignment,
        by_backward_then_adding,
        by_backward_then_replacing,
        by_more_passes_than_declared,
        by_a_short_accumulation,
    ],
)
def test_every_way_of_making_gradients_with_every_way_of_stepping(make_gradients):
    def work(group):
        model = make_model()
        inner = TwoPhase(model.parameters())
        passes = 1 + (make_gradients is by_a_short_accumulation)
        optimizer = distribute(inner, group, backward_passes_per_step=passes, bucket_bytes=64)
        for set_to_none in (True, False):
            for step in (optimizer.step, optimizer.nudge, inner.step, inner.base.step):
                model.zero_grad(set_to_none)
                make_gradients(model, group)
                step()
        return weights(model)

    assert_as_one_process(work, 3)


@pytest.mark.parametrize("synchronize", [True, False])
@pytest.mark.parametrize("write", ["add", "negate"])
def test_a_write_on_one_rank_is_averaged_though_torch_does_not_see_it(write, synchronize):
    def work(group):
        model = make_model()
        optimizer = wrap(model, group)
        by_backward(model, group)
        if group and synchronize:
            optimizer.synchronize()
        gradient = model[0].weight.grad.data
        if write == "add":
            gradient[5, 1] += 2 * group.rank if group else 1
        else:
            gradient *= 1 - 2 * group.rank if group else 0
        optimizer.step()
        return weights(model)

    assert_as_one_process(work)


def test_gradients_of_any_layout_and_size():
    def work(group):
        gradients = [
            torch.ones(()),
            torch.ones(0),
            torch.ones(3).half(),
            torch.ones(5)[1:],
            torch.ones(4)[::4],
            torch.ones(2, 3, dtype=torch.complex64).t(),
        ]
        parameters = [nn.Parameter(torch.zeros_like(each)) for each in gradients]
        optimizer = distribute(torch.optim.SGD(parameters, 1), group)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        if group:
            optimizer.synchronize()
        for gradient in gradients:
            gradient.data.add_(2 * group.rank if group else 1)
        optimizer.step()
        return [parameter.detach() for parameter in parameters]

    assert_as_one_process(work)


def test_one_rank_calls_a_method_of_the_optimizer_between_steps():
    def work(group):
        model = make_model()
        # Its step writes to the gradients.
        inner = torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True)
        inner.describe = types.MethodType(repr, inner)
        optimizer = distribute(inner, group)
        for _ in range(2):
            optimizer.zero_grad()
            by_backward(model, group)
            optimizer.step()
            if group and group.rank == 0:
                optimizer.describe()
        return weights(model)

    assert_as_one_process(work)


@pytest.mark.filterwarnings("ignore:None of the inputs")  # A checkpoint inside a reentrant one.
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_that_nest_and_share_weights(reentrant):
    def work(group):
        first, shared = make_model(0), nn.Linear(2, 2).double()
        for parameter in shared.parameters():
            nn.init.constant_(parameter, 0.3)
        model = nn.ModuleList([first, shared])
        optimizer = wrap(model, group, bucket_bytes=1)

        def twice(x):
            return checkpoint(shared, shared(x).tanh(), use_reentrant=reentrant)

        for step in range(2):
            optimizer.zero_grad(set_to_none=False)
            x = checkpoint(first, batch(step, group).requires_grad_(), use_reentrant=reentrant)
            for _ in range(2):
                x = checkpoint(twice, x, use_reentrant=reentrant)
            x.square().mean().backward()
            for parameter in model.parameters():
                parameter.grad.data.clamp_(-0.2, 0.2)
            optimizer.step()
        return weights(model)

    assert_as_one_process(work)


def test_two_models_that_freeze_each_other_and_clear_their_own_gradients():
    def work(group):
        maker, judge = make_model(0), nn.Linear(2, 1).double()
        for parameter in judge.parameters():
            nn.init.constant_(parameter, 0.3)
        maker.requires_grad_(False)
        optimizers = {model: wrap(model, group) for model in (judge, maker)}
        for step in range(3):
            for model, optimizer in optimizers.items():
                maker.requires_grad_(model is maker)
                model.zero_grad()
                judge(maker(batch(step, group))).square().mean().backward()
                for parameter in model.parameters():
                    parameter.grad.data.clamp_(-0.2, 0.2)
                optimizer.step()
        return weights(maker), weights(judge)

    assert_as_one_process(work)


def test_steps_inside_the_backward_pass():
    def work(group):
        model = make_model()
        optimizers = {p: distribute(torch.optim.SGD([p], 0.1), group) for p in model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(step)
        for _ in range(2):
            by_backward(model, group)
        return weights(model)

    assert_as_one_process(work)


def test_two_optimizers_with_the_same_parameters():
    def work(group):
        model = make_model()
        optimizers = [wrap(model, group), wrap(model, group, "adam", bucket_bytes=1)]
        return [train(model, optimizer, group, [0, 1]) for optimizer in optimizers]

    assert_as_one_process(work)


@pytest.mark.parametrize("kind", ["outer wrapper", "fused", "short accumulation"])
def test_grad_scaler_skips_a_step_everywhere(kind):
    class Outer(torch.optim.Optimizer):
        def __init__(self, inner):
            self.param_groups, self.step = inner.param_groups, inner.step

    def work(group):
        model, scaler = make_model(dtype=torch.float32), torch.amp.GradScaler("cpu", init_scale=64)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=kind == "fused")
        passes = 1 + (kind == "short accumulation")
        optimizer = distribute(optimizer, group, backward_passes_per_step=passes)
        for step in range(3):
            model.zero_grad()
            factor = torch.inf if step == 1 and (not group or group.rank) else 1
            scaler.scale(loss_of(model, batch(step, group)) * factor).backward()
            scaler.step(Outer(optimizer) if kind == "outer wrapper" else optimizer)
            scaler.update()
        assert scaler.get_scale() == 32 and not hasattr(optimizer, "found_inf")
        return weights(model)

    assert_as_one_process(work, tolerance=1e-6)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("synchronize_late", [True, False])
def test_unscaling_gradients_that_are_not_yet_averaged_is_refused(fused, synchronize_late):
    def work(group):
        model, scaler = make_model(dtype=torch.float32), torch.amp.GradScaler("cpu", init_scale=64)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        optimizer = distribute(optimizer, group, backward_passes_per_step=2)
        with pytest.raises(aiocoll.CollectiveError, match=r"call synchronize\(\)"):
            for factor in (torch.inf if group.rank else 1, 1):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, batch(0, group)) * factor).backward()
                scaler.unscale_(optimizer)
                if synchronize_late:
                    optimizer.synchronize()
                scaler.step(optimizer)
                scaler.update()
        return weights(model)

    torch.testing.assert_close(on_ranks(work), [weights(make_model(dtype=torch.float32))] * 2)


def test_a_method_that_has_used_gradients_before_another_rank_changed_them_is_refused():
    def work(group):
        model = make_model()
        optimizer = distribute(TwoPhase(model.parameters()), group)
        by_backward(model, group)
        if group.rank:
            model[0].weight.grad += 1
        with pytest.raises(aiocoll.MismatchError, match=r"call synchronize\(\)"):
            optimizer.nudge()
            optimizer.step()

    on_ranks(work)


@pytest.mark.parametrize("declared", [1, 3])
@pytest.mark.parametrize("counts", [(1, 3), (0, 2), (0, 3), (2, 3)])
def test_ranks_with_different_numbers_of_passes(declared, counts):
    def work(group):
        model = make_model()
        optimizer = wrap(model, group, backward_passes_per_step=declared)
        for _ in range(2):
            optimizer.zero_grad()
            for rank in [group.rank] if group else [0, 1]:
                for part in range(counts[rank]):
                    (loss_of(model, batch(10 * rank + part)) / (1 if group else 2)).backward()
            if group:
                optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return weights(model)

    assert_as_one_process(work)


def test_a_rank_with_no_backward_pass_steps_with_what_the_others_have_clipped():
    def work(group):
        model = make_model()
        optimizer = wrap(model, group)
        if not group or group.rank:
            (loss_of(model, batch(0)) / (1 if group else 2)).backward()
            model[0].weight.grad.data.clamp_(-0.01, 0.01)
        optimizer.step()
        return weights(model)

    assert_as_one_process(work)


def test_gradients_travel_once_for_each_step():
    def work(group):
        model = make_model(width=1000)
        optimizer = wrap(model, group, backward_passes_per_step=3)
        for _ in range(3):
            checkpoint(model, batch(0, group).requires_grad_(), use_reentrant=True).sum().backward()
        optimizer.synchronize()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return group.stats().bytes / sum(parameter.nbytes for parameter in model.parameters())

    assert on_ranks(work) == pytest.approx([1, 1], abs=0.01)


def test_attributes_and_arguments_are_the_wrapped_optimizers():
    def work(group):
        inner = TwoPhase(make_model().parameters())
        optimizer = DistributedOptimizer(inner, group)
        optimizer.note, optimizer.defaults = "kept", {"lr": 1}
        assert (inner.note, inner.defaults) == ("kept", {"lr": 1})
        inner.note = "changed"
        assert optimizer.note == "changed"
        del optimizer.note
        assert not hasattr(inner, "note")
        steps = []
        optimizer.register_step_post_hook(lambda *_: steps.append(None))
        assert optimizer.step(times=2) == 2
        assert optimizer.step_async(None, times=3).wait() == 3
        assert len(steps) == 2

    on_ranks(work)
