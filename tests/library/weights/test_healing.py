"""Parties in processes of their own, which die and freeze in mid-update."""

import logging
import os
import time
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from unittest import mock

import numpy as np
import psutil
import pytest
from components import require
from hosts import Hosts
from internals import FOR_GOOD
from internals.faults import before, die, freeze, on_call
from internals.limits import set_limits, small_buckets
from sync_rig import LARGE, check, state
from waiting import eventually

import aiocoll
from aiocoll.testing import Ranks
from aiocoll.weights import Publisher, Subscriber

pytestmark = pytest.mark.usefixtures("forked_ranks")


def wait_frozen(job, rank):
    deadline = time.monotonic() + 60
    while psutil.Process(job.processes[rank].pid).status() != psutil.STATUS_STOPPED:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def parties(size):
    """This process's party and its group. The job's ranks form parties of this size."""
    with aiocoll.join(label=f"p{os.environ['AIOCOLL_RANK']}", backend="zmq") as everyone:
        party = everyone.rank // size
        return party, everyone.split(party).wait()


@small_buckets()
def three_replicas_in_a_chain(address, backend, fault):
    """The second replica's second rank dies or freezes in version 2."""
    party, group = parties(2)
    options = {"address": address, "group": group, "backend": backend}
    if party == 0:
        with Publisher("policy", **options) as publisher:
            for count in 1, 2, 3:
                publisher.wait_subscribers(count).wait()
                Ranks.report(f"connected {count}")
            labels = []
            for version in 1, 2, 3:
                weights = state(version, LARGE, group.rank, 2)
                labels.append(publisher.publish(weights, version=version).wait())
                Ranks.report(f"published {version}")
                Ranks.hear(f"taken {version}")
            return labels
    Ranks.hear(f"start {party}")
    layout = LARGE, group.rank, 2, 1
    with Subscriber("policy", like=state(0, *layout), **options) as updates:
        for version in 1, 2, 3:
            try:
                update = next(updates)
            except aiocoll.PeerLostError as error:
                return error.ranks, str(error)
            assert check(update.version, update.state, *layout) == version
            if (party, group.rank, version) == (2, 1, 1):
                before(FOR_GOOD, "unpacking a bucket", on_call(3, fault))
            Ranks.report(f"has {version}")


def build_the_chain(job):
    for party in 1, 2, 3:
        job.tell(f"start {party}")
        job.expect(f"connected {party}", [0])
    job.expect("has 1", range(2, 8))


EVERYONE = [f"p{rank}" for rank in range(2, 8)]


def lose_the_middle_of_the_chain(job):
    job.tell("taken 1")
    job.expect("has 2", [2, 3, 6, 7])
    job.tell("taken 2")
    job.tell("taken 3")
    first, second, (ranks, message) = job.results([0, 1, 4])
    survivors = ["p2", "p3", "p6", "p7"]
    assert first == second == [EVERYONE, survivors, survivors]
    assert ranks == (1,) and "lost its rank 1 (p5)" in message
    job.results([2, 3, 6, 7])
    assert not any("nobody read" in job.stderr(rank) for rank in range(8))


@pytest.mark.parametrize("backend", ["zmq", "gloo"])
def test_a_replica_loses_a_rank_across_hosts(backend, request):
    if backend == "gloo":
        require(backend)
        request.getfixturevalue("forked_with_torch")
    with Hosts(4) as hosts:
        env = hosts.meeting()
        arguments = f"{hosts.ips[0]}:29501", backend, die
        placement = [rank // 2 for rank in range(8)]
        with hosts.ranks(
            three_replicas_in_a_chain, placement, *arguments, env=env, timeout=110
        ) as job:
            build_the_chain(job)
            lose_the_middle_of_the_chain(job)


def test_those_behind_a_frozen_replica_are_fed_from_further_up(tmp_path):
    with Ranks(three_replicas_in_a_chain, 8, f"file://{tmp_path}/a", "shm", freeze) as job:
        build_the_chain(job)
        job.tell("taken 1")
        wait_frozen(job, 5)
        job.expect("has 2", [2, 3, 6, 7])
        job.kill(5)
        lose_the_middle_of_the_chain(job)


@small_buckets()
def freeze_past_the_timeout(address):
    if os.environ["AIOCOLL_RANK"] == "1":
        before(FOR_GOOD, "unpacking a bucket", on_call(14, freeze))  # The last are on their way.
        with Subscriber("policy", address=address, like=state(0, LARGE), label="p1") as updates:
            update = next(updates)
            return check(update.version, update.state, LARGE)
    with Publisher("policy", address=address) as publisher:
        publisher.wait_subscribers().wait()
        weights, start = state(1, LARGE), time.monotonic()
        labels = publisher.publish(weights, version=1, timeout=1).wait()
        seconds = time.monotonic() - start
        for array in weights.values():
            array.fill(np.nan)
        Ranks.report("timed out", (labels, seconds))
        publisher.wait_subscribers().wait()
        return publisher.publish(state(2, LARGE), version=2).wait()


def test_a_frozen_subscriber_holds_publish_only_until_its_timeout_and_comes_back(tmp_path):
    with Ranks(freeze_past_the_timeout, 2, f"file://{tmp_path}/a") as job:
        ((labels, seconds),) = job.expect("timed out", [0])
        assert labels == [] and 1 <= seconds < 8  # After 10 s it would count as lost anyway.
        wait_frozen(job, 1)
        job.resume(1)
        assert job.results() == [["p1"], 2]
        assert "p1 did not get version 1: publish's timeout of 1 s" in job.stderr(0)


@small_buckets()
def lose_a_trainer(address):
    """The trainers' rank 0, which hosts the rendezvous, dies. The other starts anew, alone."""
    party, group = parties(2)
    if party == 1:
        layout = LARGE, group.rank, 2, 1
        with Subscriber("policy", address=address, like=state(0, *layout), group=group) as updates:
            first = next(updates)
            Ranks.report("has 1")
            return [check(it.version, it.state, *layout) for it in (first, next(updates))]
    with Publisher("policy", address=address, group=group) as publisher:
        publisher.wait_subscribers().wait()
        publisher.publish(state(1, LARGE, group.rank, 2), version=1).wait()
        Ranks.hear("die")
        if group.rank == 0:
            before(FOR_GOOD, "packing a bucket", on_call(4, die))
        with pytest.raises(aiocoll.PeerLostError, match=r"lost its rank 0 \(p0\)"):
            publisher.publish(state(2, LARGE, group.rank, 2), version=2).wait()
    with Publisher("policy", address=address) as publisher:
        publisher.wait_subscribers().wait()
        return publisher.publish(state(0, LARGE), version=0).wait()


def test_subscribers_outlive_a_publisher_that_dies_in_mid_update(tmp_path):
    with Ranks(lose_a_trainer, 4, f"ipc://{tmp_path}/a") as job:
        job.expect("has 1", [2, 3])
        job.tell("die")
        assert job.results([1, 2, 3]) == [["p2", "p3"], [1, 0], [1, 0]]


@contextmanager
def until_the_rendezvous_is_lost():
    """Leaving the block waits for a publisher's warning of it."""
    logger, log = logging.getLogger("aiocoll"), BufferingHandler(1000)
    with pytest.MonkeyPatch.context() as patch:
        set_limits(patch, claim_warning_seconds=0)
        # With a handler of its own, the logger no longer writes to stderr by itself.
        patch.setattr(logger, "handlers", [log, logging.lastResort])
        yield
        assert eventually(lambda: any("lost the rendezvous" in it.msg for it in log.buffer))


def be_cut_off_and_succeeded():
    """The rendezvous, the first publisher, a subscriber and the successor, with short timeouts."""
    set_limits(FOR_GOOD, rendezvous_heartbeat_seconds=1.5, full_group_seconds=0.2)
    set_limits(FOR_GOOD, claim_heartbeat_seconds=0.75, claim_forgotten_seconds=1.5)
    role, address = int(os.environ["AIOCOLL_RANK"]), os.environ["AIOCOLL_ADDRESS"]
    options = {"address": address, "backend": "zmq"}
    if role == 0:
        with aiocoll.join("host", rank="auto", world_size=1, backend="zmq"):
            return Ranks.hear("end")
    if role == 2:
        with Subscriber("policy", like=state(0), label="server", **options) as updates:
            versions = [next(updates).version]
            Ranks.report("served")
            return [*versions, next(updates).version]
    if role == 1:
        with Publisher("policy", **options) as publisher:
            publisher.wait_subscribers().wait()
            with until_the_rendezvous_is_lost():
                Ranks.report("ready")
            Ranks.report("published", publisher.publish(state(1), version=1).wait())
            with pytest.raises(aiocoll.RendezvousError, match="another live publisher"):
                publisher.wait_subscribers(2).wait()
        return None
    Ranks.hear("succeed")
    while True:
        with suppress(aiocoll.RendezvousError), Publisher("policy", **options) as publisher:
            Ranks.report("named")
            publisher.wait_subscribers().wait()
            labels = publisher.publish(state(2), version=2).wait()
            Ranks.hear("end")
            return labels


def test_a_publisher_that_is_cut_off_from_the_rendezvous_serves_until_a_successor_comes():
    with (
        Hosts(3) as hosts,
        hosts.ranks(be_cut_off_and_succeeded, [0, 1, 2, 2], env=hosts.meeting()) as job,
    ):
        job.expect("ready", [1])
        hosts.drop(1, 0)
        assert job.expect("published", [1]) == [["server"]]
        job.expect("served", [2])
        job.tell("succeed")
        assert job.results([1, 2]) == [None, [1, 2]]
        job.tell("end")
        assert job.results([3]) == [["server"]]
        assert "has lost the rendezvous" in job.stderr(1)


def test_both_sides_go_on_without_the_host_of_the_rendezvous_until_they_can_see_a_successor():
    with (
        Hosts(2) as hosts,
        hosts.ranks(be_cut_off_and_succeeded, [0, 1, 1, 0], env=hosts.meeting()) as job,
    ):
        job.expect("ready", [1])
        hosts.cut(0)
        job.tell("succeed")
        job.expect("named", [3])
        assert job.expect("published", [1]) == [["server"]]
        job.expect("served", [2])
        hosts.heal()
        assert job.results([1, 2]) == [None, [1, 2]]
        job.tell("end")
        assert job.results([3]) == [["server"]]


def test_a_publisher_keeps_its_subscribers_when_the_rendezvous_host_leaves(tmp_path):
    address = f"file://{tmp_path}/a"
    with Ranks(host_until_told, 1, address) as job:
        job.expect("ready")
        with (
            Publisher("policy", address=address) as publisher,
            Subscriber("policy", address=address, like=state(0), label="old"),
        ):
            publisher.wait_subscribers().wait(60)
            job.kill(0)
            with Subscriber("policy", address=address, like=state(0), label="new"):
                publisher.wait_subscribers(2).wait(60)
                assert publisher.publish(state(1), version=1).wait(60) == ["old", "new"]


def test_updates_go_on_while_the_rendezvous_is_frozen(tmp_path, monkeypatch):
    set_limits(monkeypatch, claim_heartbeat_seconds=0.5)
    address = f"ipc://{tmp_path}/a"
    with Ranks(host_until_told, 1, address) as job:
        job.expect("ready")
        with (
            Publisher("policy", address=address) as publisher,
            Subscriber("policy", address=address, like=state(0), label="a") as first,
            Subscriber("policy", address=address, like=state(0), label="b") as second,
        ):
            publisher.wait_subscribers(2).wait(60)
            with until_the_rendezvous_is_lost():
                job.stop(0)
            # The two have never been neighbours, and could not meet now.
            with monkeypatch.context() as patch:
                before(patch, "meeting a neighbour", mock.Mock(side_effect=AssertionError))
                assert sorted(publisher.publish(state(1), version=1).wait(60)) == ["a", "b"]
            assert check(1, next(first).state) and check(1, next(second).state)
            job.resume(0)
            with Subscriber("policy", address=address, like=state(0), label="c"):
                publisher.wait_subscribers(3).wait(60)
                assert sorted(publisher.publish(state(2), version=2).wait(60)) == ["a", "b", "c"]


def host_until_told(address):
    with Publisher("other", address=address):
        Ranks.report("ready")
        Ranks.hear("never")
