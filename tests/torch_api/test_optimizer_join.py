"""Ranks with different numbers of batches: an error without join(), and zeros within it."""

import time
from contextlib import nullcontext

import pytest
import torch
from internals.probes import open_join_blocks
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

import aiocoll
from aiocoll.testing import local_groups


@pytest.mark.parametrize("afterwards", ["allreduce", "allgather_object", "barrier", "close"])
def test_a_batch_more_on_one_rank_is_named(afterwards):
    def work(group):
        model = make_model()
        optimizer = wrap(model, group)
        arguments = [torch.ones(4, dtype=torch.int64)] * afterwards.startswith("all")
        named = pytest.raises(aiocoll.CollectiveError, match=r"batches.*optimizer\.join\(\)")
        with nullcontext() if (afterwards, group.rank) == ("close", 0) else named:
            train(model, optimizer, group, range(1 + group.rank))
            getattr(group, afterwards)(*arguments).wait()
        return None if afterwards == "close" else train(model, optimizer, group, [1, 2, 3])

    reached = on_ranks(work)
    if afterwards != "close":
        model = make_model()
        expected = train(model, wrap(model, None), None)
        torch.testing.assert_close(reached, [expected] * 2, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("passes", "declared"), [(1, 1), (2, 1), (2, 2), (2, 3)])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_ranks_that_have_run_out_contribute_zeros(passes, declared, set_to_none):
    def work(group):
        model = make_model()
        optimizer = wrap(model, group, "adam", backward_passes_per_step=declared)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for counts in [(1, 3, 2), (2, 0, 2), (1, 1, 1)]:  # By epoch and rank.
            with optimizer.join(scheduler) if group else nullcontext():
                for step in range(counts[group.rank] if group else max(counts)):
                    ranks = [group.rank] if group else [r for r in range(3) if step < counts[r]]
                    for part in range(passes):
                        losses = [loss_of(model, batch(step + part).chunk(3)[r]) for r in ranks]
                        (sum(losses) / (1 if group else 3)).backward()
                    if group and passes < declared:
                        optimizer.synchronize()
                    nn.utils.clip_grad_norm_(model.parameters(), 1)
                    optimizer.step()
                    scheduler.step()
                    model.zero_grad(set_to_none)
        return weights(model), optimizer.state_dict()["state"], scheduler.last_epoch

    assert_as_one_process(work, 3)


def test_one_block_covers_the_groups_other_optimizers_closures_and_buffers():
    def work(group):
        models = [make_model(0), make_model(1)]
        models[0].register_buffer("count", torch.zeros(()))
        optimizers = [wrap(model, group) for model in models]
        with optimizers[0].join(models[0]) if group else nullcontext():
            for step in range(0 if group and group.rank == 0 else 2):
                models[0].count += 1
                for model, optimizer in zip(models, optimizers, strict=True):

                    def closure(model=model, step=step):
                        model.zero_grad()
                        loss = loss_of(model, batch(step)) / (1 if group else 2)
                        loss.backward()
                        return loss

                    optimizer.step(closure)
        return [model.state_dict() for model in models]

    assert_as_one_process(work)


@pytest.mark.parametrize(
    ("mishap", "error"), [("raises", aiocoll.WithdrawnError), ("dies", aiocoll.PeerLostError)]
)
def test_a_rank_that_fails_in_the_block_is_named_to_those_that_train_or_wait(mishap, error):
    def work(group):
        model = make_model()
        optimizer = wrap(model, group)
        expected = (
            pytest.raises(KeyError) if group.rank == 1 else pytest.raises(error, match="rank 1")
        )
        with expected, optimizer.join():
            train(model, optimizer, group, range(group.rank))
            if group.rank == 1:
                if mishap == "dies":
                    group.abort()
                raise KeyError
        if mishap == "raises":
            assert group.allreduce(torch.ones(1)).wait() == 3

    on_ranks(work, 3)


def test_a_pass_that_meets_a_failed_one_is_refused():
    def work(group):
        model = make_model()
        optimizer = wrap(model, group)
        if group.rank == 0:
            # Both passes have started their buckets before either rank can know of the mismatch.
            pending = []
            hook = model[0].weight.register_hook(lambda _: late_call(group, pending))
            with pytest.raises(aiocoll.MismatchError, match="gradients are mixed"):
                train(model, optimizer, group, [0])
            hook.remove()
            assert isinstance(pending[0].exception(), aiocoll.MismatchError)
        else:
            for message in ("still training", "gradients are mixed"):
                with pytest.raises(aiocoll.MismatchError, match=message):
                    train(model, optimizer, group, [9])
        return train(model, optimizer, group)

    def late_call(group, pending):
        while group.stats().pending:
            time.sleep(0.001)
        pending.append(group.barrier())

    model = make_model()
    expected = train(model, wrap(model, None), None)
    torch.testing.assert_close(on_ranks(work), [expected] * 2, rtol=0, atol=1e-12)


def test_remove_hooks_inside_a_block_does_not_spoil_a_later_block():
    def work(group):
        if group:
            ended = wrap(make_model(), group)
            with pytest.raises(RuntimeError, match="remove_hooks"), ended.join():
                ended.remove_hooks()
            assert open_join_blocks(group) == 0
        model = make_model()
        optimizer = wrap(model, group)
        with optimizer.join() if group else nullcontext():
            train(model, optimizer, group)
        return weights(model)

    assert_as_one_process(work)


def test_an_open_block_moves_to_the_new_group():
    with local_groups(1, "before") as (before,), local_groups(1, "after") as (after,):
        optimizer = wrap(make_model(), before)
        with optimizer.join():
            optimizer.set_group(after)
            assert (open_join_blocks(before), open_join_blocks(after)) == (0, 1)
        assert open_join_blocks(after) == 0
