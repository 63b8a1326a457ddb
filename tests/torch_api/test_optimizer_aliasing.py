"""Autograd may give a parameter a view of another gradient, which averaging must not write to."""

import time

import pytest
import torch
from optimizer_helpers import assert_as_one_process, on_ranks
from torch import nn

from aiocoll.torch import DistributedOptimizer


def test_a_gradient_that_the_backward_pass_still_reads_is_not_averaged_in_place():
    def work(group):
        scale, offset = (nn.Parameter(torch.ones(4, dtype=torch.float64)) for _ in range(2))
        rows = torch.arange(8.0, dtype=torch.float64).view(2, 4)
        optimizer = torch.optim.SGD([scale, offset], 0.1)
        if group is not None:
            rows = rows[group.rank : group.rank + 1]
            optimizer = DistributedOptimizer(optimizer, group, bucket_bytes=1)
        hidden = rows * scale
        hidden.register_hook(lambda _: time.sleep(0.3))  # The offset's bucket ends meanwhile.
        (hidden + offset.unsqueeze(0)).square().mean().backward()
        optimizer.step()
        return scale.detach(), offset.detach()

    assert_as_one_process(work)


def test_gradients_that_autograd_has_saved_are_not_written():
    def work(group):
        weight = nn.Parameter(torch.ones(2))
        optimizer = DistributedOptimizer(torch.optim.SGD([weight], 0.1), group)
        (weight.exp() * (1 + 2 * group.rank)).sum().backward(create_graph=True)
        (second,) = torch.autograd.grad(weight.grad.sum(), weight)
        first = weight.grad.detach()
        optimizer.zero_grad()
        return first / torch.e, second / torch.e

    torch.set_warn_always(True)  # Otherwise only the first test in the process gets the warning.
    try:
        with pytest.warns(UserWarning, match="create_graph"):
            seen = on_ranks(work)
    finally:
        torch.set_warn_always(False)
    expected = [(torch.full((2,), 2.0), torch.full((2,), own)) for own in (1.0, 3.0)]
    torch.testing.assert_close(seen, expected)
