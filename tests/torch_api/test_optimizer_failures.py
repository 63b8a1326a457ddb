"""Each mistake raises an error that names it, on every rank."""

import threading

import pytest
import torch
from optimizer_helpers import (
    assert_as_one_process,
    batch,
    loss_of,
    make_model,
    on_ranks,
    train,
    wrap,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import aiocoll
from aiocoll.torch import DistributedOptimizer, broadcast_optimizer_state, broadcast_parameters


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("width", r"'0.weight', which is float64\[8, 4\].* rank 0, but float64\[9, 4\]"),
        ("extra", r"'extra', which is missing on rank 0"),
        ("frozen", r"'2.bias'.*frozen\) on rank 1"),
        ("compression", r"compression, which is None on rank 0"),
    ],
)
def test_models_that_differ(difference, message):
    def work(group):
        mine = difference if group.rank else None
        model = make_model(width=9 if mine == "width" else 8)
        model[2].bias.requires_grad_(mine != "frozen")
        if mine == "extra":
            model[2].extra = nn.Parameter(torch.ones(1))
        names = {name.replace("2.extra", "extra"): p for name, p in model.named_parameters()}
        compression = torch.float16 if mine == "compression" else None
        optimizer = wrap(model, group, named_parameters=names, compression=compression)
        with pytest.raises(aiocoll.MismatchError, match=message):
            train(model, optimizer, group)

    on_ranks(work)


def test_bad_arguments():
    def work(group):
        model = make_model()
        twice = [*model.named_parameters(), *make_model().named_parameters()]
        for options, error, message in [
            ({"named_parameters": twice}, ValueError, "duplicate name '0.weight'"),
            ({"named_parameters": model.parameters()}, TypeError, "pairs"),
            ({"compression": "fp16"}, ValueError, "torch.float16"),
            ({"backward_passes_per_step": 0}, ValueError, "at least 1"),
        ]:
            with pytest.raises(error, match=message):
                wrap(model, group, **options)
        with pytest.raises(TypeError, match="only once"):
            DistributedOptimizer(wrap(model, group), group)
        with pytest.raises(ValueError, match="check=False"):
            train(model, wrap(model, group), group)

    on_ranks(work, 1, check=False)


def test_a_sparse_gradient_on_one_rank():
    def work(group):
        model = nn.Embedding(4, 2, sparse=group.rank == 1)
        optimizer = wrap(model, group)
        with pytest.raises(RuntimeError, match="'weight' has a sparse gradient"):
            model(torch.tensor([1])).sum().backward()
            optimizer.step()
        group.barrier().wait()

    on_ranks(work)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("raise", "out of memory|rank 1 gave up this step"),
        ("raise in a checkpoint", "out of memory|rank 1 gave up this step"),
        ("clip a short accumulation", r"call synchronize\(\) before"),
        ("skip", "Skip a step on every rank or on none"),
        ("order", "Step the same optimizers on every rank"),
    ],
)
def test_one_rank_errs_and_all_go_on(mistake, message):
    def fail(_):
        raise torch.OutOfMemoryError("out of memory")

    def work(group):
        model = make_model()
        optimizer = wrap(model, group, backward_passes_per_step=1 + mistake.startswith("clip"))
        other = wrap(make_model(), group)
        mine = mistake if group.rank else ""
        rows = batch(0, group).requires_grad_()
        hook = model[0].weight.register_hook(fail if mine.startswith("raise") else lambda _: None)
        with pytest.raises(RuntimeError, match=message):
            if "checkpoint" in mistake:
                checkpoint(model, rows, use_reentrant=True).sum().backward()
            else:
                loss_of(model, rows).backward()
            if mine.startswith("clip"):
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            elif mine == "skip":
                optimizer.zero_grad()
                loss_of(model, batch(1, group)).backward()
            (other if mine == "order" else optimizer).step()
        assert all(parameter.grad is None for parameter in model.parameters())
        hook.remove()
        assert group.allreduce(torch.ones(1)).wait() == 2
        return train(model, optimizer, group)

    model = make_model()
    expected = train(model, wrap(model, None), None)
    torch.testing.assert_close(on_ranks(work), [expected] * 2, rtol=0, atol=1e-12)


def test_a_rank_lost_during_backward_is_named_and_the_rest_go_on():
    all_stepped = threading.Barrier(3, timeout=30)

    def work(group):
        model = make_model()
        optimizer = wrap(model, group)
        train(model, optimizer, group, [0])
        all_stepped.wait()
        if group.rank == 1:
            model[0].weight.register_hook(lambda _: group.abort())
            with pytest.raises(aiocoll.GroupClosedError):
                train(model, optimizer, group, [1])
            return None
        with pytest.raises(aiocoll.PeerLostError, match="rank 1"):
            train(model, optimizer, group, [1])
        with group.shrink() as survivors:
            optimizer.set_group(survivors)
            broadcast_parameters(model.state_dict(), group=survivors).wait()
            broadcast_optimizer_state(optimizer, group=survivors).wait()
            return train(model, optimizer, survivors, [1, 2, 3])

    model = make_model()
    expected = train(model, wrap(model, None), None)
    torch.testing.assert_close(on_ranks(work, 3)[::2], [expected] * 2, rtol=0, atol=1e-12)


def test_a_backward_pass_that_raises_on_every_rank_leaves_nothing_under_way():
    class TwoInnerPasses(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, model):
            ctx.model = model
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                loss_of(ctx.model, batch(0)).backward()
            raise KeyError("between the two")

    def work(group):
        model = make_model()
        optimizer = wrap(model, group)
        loss = TwoInnerPasses.apply(torch.ones((), requires_grad=True), model)
        with pytest.raises(KeyError):
            loss.backward()
        return train(model, optimizer, group)

    assert_as_one_process(work)
