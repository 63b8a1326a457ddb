"""An operation increments the version of each tensor that it writes, and of no other."""

import pytest
import torch
from waiting import results

# Each takes a tensor of four elements, and says on which ranks that is written.
CALLS = {
    "allreduce": (lambda g, t: g.allreduce(t), {0, 1}),
    "list": (lambda g, t: g.allreduce([torch.ones(1), t]), {0, 1}),
    "dict": (lambda g, t: g.broadcast({"t": t}, 1), {0}),
    "reduce": (lambda g, t: g.reduce(t, 1), {1}),
    "broadcast": (lambda g, t: g.broadcast(t, 0), {1}),
    "allgather from": (lambda g, t: g.allgather(t), set()),
    "allgather": (lambda g, t: g.allgather(torch.ones(2), out=t, concat=True), {0, 1}),
    "gather": (lambda g, t: g.gather(torch.ones(4), 0, out=[t, torch.ones(4)]), {0}),
    "reduce_scatter": (lambda g, t: g.reduce_scatter(torch.ones(8), out=t), {0, 1}),
    "scatter": (lambda g, t: g.scatter(torch.ones(8), out=t), {0, 1}),
    "alltoall": (lambda g, t: g.alltoall(torch.ones(4), out=t), {0, 1}),
    "alltoall list": (lambda g, t: g.alltoall([torch.ones(4)] * 2, out=[t, torch.ones(4)]), {0, 1}),
    "message": (lambda g, t: g.recv(0, out=t) if g.rank else g.send(t, 1), {1}),
}


@pytest.mark.parametrize("stride", [1, 2])
def test_autograd_refuses_exactly_the_saved_tensors_that_were_written(ranks, stride):
    groups = ranks(2)
    for name, (call, writers) in CALLS.items():
        tensors = [torch.ones(4 * stride)[::stride] for _ in groups]
        losses = [(torch.ones(4, requires_grad=True) * t).sum() for t in tensors]
        results(map(call, groups, tensors))
        refused = set()
        for rank, loss in enumerate(losses):
            try:
                loss.backward()
            except RuntimeError as error:
                assert "modified by an inplace operation" in str(error)
                refused.add(rank)
        assert refused == writers, name


@pytest.mark.parametrize("stride", [1, 2])
def test_a_tensor_from_inference_mode_has_no_version_and_is_still_written(ranks, stride):
    with torch.inference_mode():
        tensors = [torch.ones(2 * stride)[::stride] for _ in range(2)]
    results(group.allreduce(t) for group, t in zip(ranks(2), tensors, strict=True))
    assert [t.tolist() for t in tensors] == [[2, 2]] * 2
