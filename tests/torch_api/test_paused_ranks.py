"""In the torch backend, a rank's silence counts against torch's timeout."""

import os
import time
from contextlib import ExitStack
from datetime import timedelta

import pytest
from hosts import Hosts
from internals.limits import hasten_heartbeats

from aiocoll import PeerLostError
from aiocoll.testing import Ranks

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

import aiocoll.torch  # noqa: E402, F401

FASTER = 40  # The default heartbeat timeout becomes 0.25 s.
PAUSE = 0.6


def reduce_through_pauses(folder):
    rank = int(os.environ["AIOCOLL_RANK"])
    with pytest.MonkeyPatch.context() as patch:
        asked = hasten_heartbeats(patch, FASTER)
        dist.init_process_group("aiocoll", f"file://{folder}/store", None, 2, rank)
    groups = [None, dist.new_group(timeout=timedelta(days=100))]
    for paused in range(2):
        Ranks.report(f"ready {paused}")
        Ranks.hear(f"stopped {paused}")
        tensors = [torch.ones(1), torch.ones(2**18)]
        works = [
            dist.all_reduce(t, group=g, async_op=True) for t, g in zip(tensors, groups, strict=True)
        ]
        for work, tensor in zip(works, tensors, strict=True):
            work.wait()
            assert tensor.eq(2).all()
    Ranks.report("survived")
    Ranks.hear("killed")
    for group in groups:  # A wait that depended on the timeout would outlast the job.
        with pytest.raises(PeerLostError):
            dist.all_reduce(torch.ones(1), group=group)
    dist.destroy_process_group()
    return asked[0]


@pytest.mark.parametrize("apart", [False, True], ids=["one host", "two hosts"])
@pytest.mark.usefixtures("forked_with_torch")
def test_a_stopped_rank_has_torchs_timeout_and_a_dead_one_has_none(tmp_path, apart):
    with ExitStack() as stack:
        if apart:
            hosts = stack.enter_context(Hosts(2))
            job = hosts.ranks(reduce_through_pauses, [0, 1], str(tmp_path), timeout=120)
        else:
            job = Ranks(reduce_through_pauses, 2, str(tmp_path), timeout=120)
        stack.enter_context(job)
        for paused in range(2):  # Rank 0 is the hub and the sequencer.
            job.expect(f"ready {paused}")
            job.stop(paused)
            job.tell(f"stopped {paused}")
            time.sleep(PAUSE)
            job.resume(paused)
        job.expect("survived")
        job.kill(0)
        job.tell("killed")
        assert job.results([1]) == [dist.constants.default_pg_timeout.total_seconds()]
        assert job.wait([1]) == [0]
