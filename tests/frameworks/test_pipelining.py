"""torch.distributed.pipelining."""

import pytest
import torch
import torch.distributed as dist
from jobs import TIMEOUT, assert_same_as_gloo
from models import FEATURES, samples
from torch import nn
from torch.distributed import pipelining
from torch.nn.functional import mse_loss

# The stages that each of three ranks holds.
ONE_EACH = [[0], [1], [2]]
SCHEDULES = {
    "ScheduleGPipe": ONE_EACH,
    "Schedule1F1B": ONE_EACH,
    "ScheduleInterleaved1F1B": [[0, 3], [1, 4], [2, 5]],
    "ScheduleZBVZeroBubble": [[0, 5], [1, 4], [2, 3]],
}


def with_schedule(backend, name):
    dist.init_process_group(backend, timeout=TIMEOUT)
    own = SCHEDULES[name][dist.get_rank()]
    count = 3 * len(own)
    widths = [FEATURES] * count + [1]
    blocks = [nn.Sequential(nn.Linear(*widths[i : i + 2]), nn.Tanh()) for i in range(count)]
    model = nn.ModuleList(blocks[i] for i in own)
    before = [each.detach().clone() for each in model.parameters()]
    stages = [pipelining.PipelineStage(blocks[i], i, count, torch.device("cpu")) for i in own]
    schedule = getattr(pipelining, name)(stages if len(own) > 1 else stages[0], 6, mse_loss)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for step in range(3):
        inputs, targets = samples(12, seed=step)
        found = []
        last = {"target": targets, "losses": found} if count - 1 in own else {}
        schedule.step(*([inputs] if 0 in own else []), **last)
        optimizer.step()
        optimizer.zero_grad()
        losses += [each.item() for each in found]
    assert not any(map(torch.equal, before, model.parameters()))
    return {"losses": losses, "weights": model.state_dict()}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule(name):
    ranks = assert_same_as_gloo(with_schedule, 3, name)
    assert sum(len(each["losses"]) for each in ranks) == 18
