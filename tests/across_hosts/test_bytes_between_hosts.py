"""Each byte crosses between hosts once, and what stays on a host does not cross."""

import os

import numpy as np
import pytest
from components import require
from crossing import PATIENCE, count, counted, make, multiples_of_the_least
from hosts import Hosts

import aiocoll
from aiocoll.testing import Ranks

NBYTES = 12 * 2**20
# TCP sends a little twice on a busy machine. One copy too many would make it 1.5 or more.
MOST = 1.25

pytestmark = [pytest.mark.timeout(330), pytest.mark.usefixtures("forked_ranks")]


@pytest.mark.parametrize(
    ("placement", "backends"), [([0, 0, 1, 0, 1], ["zmq", "ucc"]), ([0, 1, 1], ["gloo"])]
)
def test_collectives(placement, backends, request):
    require(backends[-1])
    if "gloo" in backends:
        request.getfixturevalue("forked_with_torch")
    for backend, multiples in multiples_of_the_least(placement, backends, NBYTES).items():
        assert all(0.99 < each < MOST for each in multiples.values()), (backend, multiples)


def exchange_within_host_1(group):
    array, medium = np.arange(NBYTES // 8), np.arange(5_000)
    if group.rank == 1:
        for each in array, *[medium] * 50:
            group.send(each, 3).wait(PATIENCE)
        group.send_object([array], 3).wait(PATIENCE)
    elif group.rank == 3:
        for each in array, *[medium] * 50:
            assert np.array_equal(group.recv(None).wait(PATIENCE), each)
        assert np.array_equal(group.recv_object(1).wait(PATIENCE)[0], array)


def share_an_object(group):
    ones = np.ones(NBYTES // 8)
    assert group.broadcast_object([ones] if group.rank == 2 else None, 2).wait(PATIENCE)[0].all()


def regroup():
    rank = int(os.environ["AIOCOLL_RANK"])
    if rank == 5:
        Ranks.hear("counted shrunk")
        group = aiocoll.join_running(backend="zmq").wait(PATIENCE)
    else:
        first = aiocoll.join(world_size=5, backend="zmq").wait(PATIENCE)
        counted("messages", exchange_within_host_1, first)
        counted("object", share_an_object, first)
        with first.split(0, -rank) as backwards:
            counted("split", make, backwards, "allreduce", NBYTES)
        if rank == 4:
            os._exit(0)
        with pytest.raises(aiocoll.PeerLostError):
            first.barrier().wait(PATIENCE)
        shrunk = first.shrink().wait(PATIENCE)
        counted("shrunk", make, shrunk, "allreduce", NBYTES)
        group = shrunk.grow().wait(PATIENCE)
    counted("grown", make, group, "allreduce", NBYTES)
    group.close().wait(PATIENCE)


def test_messages_objects_and_groups_that_are_made_from_others():
    first, last = range(5), [0, 1, 2, 3, 5]
    with (
        Hosts(2) as hosts,
        hosts.ranks(regroup, [0, 1, 0, 1, 0, 1], env=hosts.meeting(), timeout=300) as job,
    ):
        assert count(hosts, job, "messages", first) < 0.05 * NBYTES
        assert 1 < count(hosts, job, "object", first) / NBYTES < MOST
        for label, ranks in ("split", first), ("shrunk", range(4)), ("grown", last):
            assert 1 < count(hosts, job, label, ranks) / (2 * NBYTES) < MOST, label
        job.results(last)
