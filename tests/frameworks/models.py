"""A tiny regression, with sizes that do not divide evenly among the ranks."""

import torch
from torch import nn

FEATURES = 7
# The larger layers then take the path of large calls, and are still in flight as the code goes on.
WIDE = 50_002


def layers(width=12):
    # A Tanh after the wide layer would saturate, and make most gradients zero.
    return [
        nn.Linear(FEATURES, width),
        nn.Tanh(),
        nn.Linear(width, 5),
        nn.LeakyReLU(),
        nn.Linear(5, 1),
    ]


def network(width=12):
    return nn.Sequential(*layers(width))


def samples(count, seed=0):
    inputs = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs.sum(1, keepdim=True).sin()


def dataset(count, seed=0):
    return torch.utils.data.TensorDataset(*samples(count, seed))


def assert_trained_alike(weights):
    """Copies of ``network`` that saw different samples have changed, and are still equal."""
    torch.manual_seed(0)
    untrained = network(len(next(iter(weights[0].values()))))
    for before, after in zip(untrained.parameters(), weights[0].values(), strict=True):
        assert not torch.equal(before.to(after.dtype), after)
    torch.testing.assert_close(weights, [weights[0]] * len(weights), rtol=0, atol=0)
