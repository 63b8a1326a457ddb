"""``rank="auto"``, with processes that start at the same instant."""

import os

import pytest
from commands import status
from internals import FOR_GOOD
from internals.limits import set_limits
from ports import free_port
from test_core_recovery import total
from waiting import PATIENCE, assert_usable, eventually, failure, results

import aiocoll
from aiocoll.testing import Ranks

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("forked_ranks")]


def join(size, address, **options):
    return aiocoll.join("auto", rank="auto", world_size=size, address=address, **options)


def missing(address):
    found = status(address)
    return found and [len(group["missing"]) for group in found["forming"]]


def work(addresses):
    # As under a launcher that started the workers' parent.
    os.environ.update(RANK="5", WORLD_SIZE="8", MASTER_ADDR="127.0.0.1", MASTER_PORT="x")
    set_limits(FOR_GOOD, full_group_seconds=1)
    outcomes = []
    with aiocoll.join("start") as everyone:
        everyone.barrier().wait()
        joins = [
            aiocoll.join(str(n), rank="auto", world_size=2, address=address)
            for n, address in enumerate(addresses)
        ]
        for each in joins:
            if error := failure(each):
                outcomes.append("full" if "than places" in str(error) else str(error))
            else:
                outcomes.append(f"{each.wait().rank} of {total(each.wait(), 1)}")
        everyone.barrier().wait()
    return outcomes


def test_workers_fill_the_places_once_and_the_rest_are_told(tmp_path_factory):
    folder = tmp_path_factory.mktemp("r")
    addresses = [f"127.0.0.1:{free_port()}", f"ipc://{folder}/a", f"file://{folder}/b"]
    for outcomes in zip(*Ranks.run(work, 4, addresses), strict=True):
        assert sorted(outcomes) == ["0 of 2", "1 of 2", "full", "full"]


def wait_for_a_place(address):
    join(3, address).wait()


@pytest.mark.parametrize("it_hosts", [True, False])
def test_a_waiting_process_that_dies_frees_its_place(it_hosts):
    address = f"127.0.0.1:{free_port()}"
    joins = [] if it_hosts else [join(3, address)]
    assert it_hosts or eventually(lambda: missing(address) == [2])
    with Ranks(wait_for_a_place, 1, address) as job:
        assert eventually(lambda: missing(address) == [2 - len(joins)])
        joins = joins or [join(3, address)]
        assert eventually(lambda: missing(address) == [1])
        job.kill(0)
        assert eventually(lambda: missing(address) == [2])
    groups = results([*joins, join(3, address), join(3, address)])
    assert sorted(group.rank for group in groups) == [0, 1, 2]
    assert_usable(groups)
    results([group.close() for group in groups])


def test_the_name_can_be_joined_again_and_ranks_can_be_mixed(monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("AIOCOLL_ADDRESS", f" {address}\n")
    first, second = sorted(results(join(2, None) for _ in range(2)), key=lambda it: it.rank)
    second.close().wait(PATIENCE)
    early = join(2, None)
    assert eventually(lambda: missing(address) == [1])
    first.close().wait(PATIENCE)
    groups = results([aiocoll.join("auto", rank=0, world_size=2), early])
    assert [group.rank for group in groups] == [0, 1]
    results([group.close() for group in groups])


def test_a_group_of_one_has_one_place(monkeypatch):
    set_limits(monkeypatch, full_group_seconds=0.05)
    address = f"127.0.0.1:{free_port()}"
    with join(1, address) as group:
        assert "world_size is 1, and the group already runs" in str(failure(join(1, address)))
        assert_usable([group])


def test_bad_arguments_name_what_is_missing(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="needs world_size="):
        aiocoll.join(rank="auto")
    with pytest.raises(aiocoll.RendezvousError, match="without address= or AIOCOLL_ADDRESS"):
        aiocoll.join(rank="auto", world_size=2)
    with pytest.raises(TypeError, match="an int or \"auto\", not the str '0'"):
        aiocoll.join(rank="0", world_size=2)
    error = failure(join(3, f"127.0.0.1:{free_port()}", join_timeout=0.1))
    assert "2 of 3 processes did not arrive" in str(error)
