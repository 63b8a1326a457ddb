"""A tiny regression, with sizes that do not divide evenly among the ranks."""

import torch
from torch import nn

FEATURES = 7


def layers():
    return [nn.Linear(FEATURES, 12), nn.Tanh(), nn.Linear(12, 5), nn.Tanh(), nn.Linear(5, 1)]


def network():
    return nn.Sequential(*layers())


def samples(count, seed=0):
    inputs = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs.sum(1, keepdim=True).sin()


def dataset(count, seed=0):
    return torch.utils.data.TensorDataset(*samples(count, seed))


def assert_trained_alike(weights):
    """Copies of ``network`` that saw different samples have changed, and are still equal."""
    torch.manual_seed(0)
    for before, after in zip(network().parameters(), weights[0].values(), strict=True):
        assert not torch.equal(before.to(after.dtype), after)
    torch.testing.assert_close(weights, [weights[0]] * len(weights), rtol=0, atol=0)
