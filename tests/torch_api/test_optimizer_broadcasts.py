from fractions import Fraction

import pytest
import torch
from optimizer_helpers import make_model, on_ranks, train, wrap
from torch import nn

import aiocoll
from aiocoll.torch import broadcast_optimizer_state, broadcast_parameters


@pytest.mark.parametrize("source", ["state_dict", "named_parameters"])
def test_parameters_buffers_and_tied_weights(source):
    def build(value):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        for index, tensor in enumerate(model.state_dict().values()):
            tensor.fill_(value + index)
        return model

    def work(group):
        model = build(100 * group.rank)
        broadcast_parameters(getattr(model, source)(), 1, group=group).wait()
        assert model[2].weight is model[0].weight
        return dict(getattr(model, source)())

    expected = dict(getattr(build(100), source)())
    torch.testing.assert_close(on_ranks(work), [expected] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("trained", [[], [0], [1], [0, 1]])
def test_optimizer_state_and_hyperparameters(trained):
    def build(rank):
        model = make_model(rank)
        optimizer = torch.optim.Adam(model.parameters(), 0.1 + rank, betas=(0.5 + rank / 4, 0.9))
        train(model, optimizer, None, range(2 + rank if rank in trained else 0))
        return model, optimizer

    def work(group):
        model, optimizer = build(group.rank)
        pending = broadcast_parameters(model.state_dict(), 1, group=group)
        broadcast_optimizer_state(optimizer, 1, group=group).wait()
        pending.wait()
        assert optimizer.param_groups[0]["betas"] == (0.75, 0.9)
        return train(model, optimizer, None)

    expected = train(*build(1), None)
    torch.testing.assert_close(on_ranks(work), [expected] * 2, rtol=0, atol=0)


def test_differences_are_named():
    def work(group):
        many = {f"layer{index}": torch.ones(1) for index in range(400)}
        many["layer99"] = torch.ones(1 + group.rank)
        with pytest.raises(aiocoll.MismatchError, match=r"'layer99', which is float32\[1\]"):
            broadcast_parameters(many, group=group).wait()
        with pytest.raises(aiocoll.MismatchError, match=r"parameter 0 of param_groups\[0\]"):
            optimizer = wrap(make_model(width=8 + group.rank), group)
            broadcast_optimizer_state(optimizer, group=group).wait()
        with pytest.raises(aiocoll.MismatchError, match="SGD on rank 0, but Adam on rank 1"):
            optimizer = wrap(make_model(), group, ["sgd", "adam"][group.rank])
            broadcast_optimizer_state(optimizer, group=group).wait()

    on_ranks(work)


class Odd(nn.Module):
    """Has every kind of entry that a state_dict can hold."""

    def __init__(self, value, extra):
        super().__init__()
        self.weight, self.extra = nn.Parameter(torch.full((2,), value + 0.5)), extra
        self.register_buffer("sparse", (torch.eye(2) * (value + 1)).to_sparse())
        self.register_buffer("empty", torch.ones(0))

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("source", ["module", "state_dict"])
def test_entries_that_are_not_plain_tensors(source):
    def build(rank):
        extras = [
            {"scale": torch.full((1,), rank + 0.0), "dtype": [torch.half, torch.int8][rank]},
            torch.ones(1 + rank, dtype=torch.uint8),
            [None, "text"][rank],
        ]
        return nn.ModuleList(Odd(rank, extra) for extra in extras)

    def work(group):
        model = build(group.rank)
        state = model.state_dict()
        broadcast_parameters(model if source == "module" else state, 1, group=group).wait()
        assert model[0].weight[0] == 1.5 and model[0].sparse.to_dense()[0, 0] == 2
        assert model[0].extra == {"scale": 1, "dtype": torch.int8}
        if source == "state_dict":
            model.load_state_dict(state)
        return model[1].extra.tolist(), model[2].extra

    assert on_ranks(work) == [([1, 1], "text")] * 2


def test_expanded_buffers_and_classes_of_the_users():
    def work(group):
        state = {
            "expanded": torch.full((1, 2), group.rank).expand(3, 2),
            "meta": torch.empty(2, device="meta"),
            "same": Fraction(1, 3),
        }
        broadcast_parameters(state, 1, group=group).wait()
        assert state["expanded"].tolist() == [[1, 1]] * 3
        differing = broadcast_parameters({"ratio": Fraction(group.rank)}, 1, group=group)
        if group.rank == 0:
            with pytest.raises(TypeError, match=r"'ratio' differs.*add_safe_globals"):
                differing.wait()
        group.barrier().wait()

    on_ranks(work)
