"""torch's subgroups, which form in the background on the default group's connections."""

import os
import time
from datetime import timedelta

import pytest

from aiocoll.testing import Ranks

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

import aiocoll.torch  # noqa: E402, F401

pytestmark = pytest.mark.usefixtures("forked_with_torch")


def total(group):
    dist.all_reduce(t := torch.tensor([dist.get_rank() + 1]), group=group)
    return t.item()


def make_and_use(folder):
    rank = int(os.environ["AIOCOLL_RANK"])
    for world in range(2):  # The second must not lean on the first.
        dist.init_process_group("aiocoll", f"file://{folder}/{world}", None, 3, rank)
        before = len(os.listdir("/proc/self/fd"))
        members = [[0, 1], [1, 2], [0, 2], [0, 1, 2]] * 5
        groups = [dist.new_group(ranks) for ranks in members]
        for ranks, group in reversed(list(zip(members, groups, strict=True))):
            assert rank not in ranks or total(group) == sum(ranks) + len(ranks)
        # A connection to each rank and to the rendezvous, at five descriptors, is all that is new.
        assert len(os.listdir("/proc/self/fd")) - before < 30
        dist.new_group()  # It is never used.
        dist.destroy_process_group()


def test_many_subgroups_share_the_connections(tmp_path):
    Ranks.run(make_and_use, 3, str(tmp_path), timeout=100)


def miss_a_member(folder):
    rank = int(os.environ["AIOCOLL_RANK"])
    dist.init_process_group("aiocoll", f"file://{folder}/store", None, 2, rank)
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="rank 1 did not finish in time"):
            total(dist.new_group(timeout=timedelta(seconds=0.1)))
    assert total(None) == 3
    dist.destroy_process_group()


def test_the_first_use_names_a_member_that_never_came(tmp_path):
    Ranks.run(miss_a_member, 2, str(tmp_path), timeout=100)


def leave_early(folder):
    rank = int(os.environ["AIOCOLL_RANK"])
    dist.init_process_group("aiocoll", f"file://{folder}/store", None, 3, rank)
    if rank == 2:
        time.sleep(0.3)
    group, t = dist.new_group(), torch.tensor([rank])
    if rank:
        dist.send(t, 2, group) if rank == 1 else dist.recv(t, 1, group)
    return t.item()


def test_a_member_that_exits_without_using_it_leaves_it_to_the_others(tmp_path):
    assert Ranks.run(leave_early, 3, str(tmp_path), timeout=100) == [0, 1, 1]
