import math
import os
import signal
import socket

import anyio
import numpy as np
import pytest
from ports import free_port, is_listening
from waiting import PATIENCE, assert_usable, eventually, failure, give_up, has_ended, results

import aiocoll
from aiocoll import BackendUnavailableError, GroupClosedError, RendezvousError
from aiocoll.testing import Ranks, local_groups

before_any_backend_opens = pytest.mark.parametrize("backend", ["shm"], indirect=True)


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def join(backend, port):
    """Joins at one address. Whatever is left is given up after the test."""
    joins = []

    def join(rank, world_size=2, name="default", **options):
        given = {"address": f"127.0.0.1:{port}", "backend": backend, **options}
        joins.append(aiocoll.join(name, rank=rank, world_size=world_size, **given))
        return joins[-1]

    yield join
    give_up(joins)
    results([each.wait().close(0) for each in joins if failure(each) is None])


@pytest.mark.anyio
async def test_await_and_async_with(join):
    other = join(1)
    async with join(0) as group:
        assert await other is await other
        assert_usable([group, await other])
        assert (group.name, group.rank, group.world_size) == ("default", 0, 2)
        assert (group.local_rank, group.local_world_size, group.parent_ranks) == (0, 2, None)
        assert not group.closed and "rank 0 of 2" in repr(group)
    assert group.closed


def test_wait_and_with(join, backend):
    first = join(0)
    with pytest.raises(TimeoutError):
        first.wait(0.01)
    with join(1) as group:
        assert_usable([first.wait(PATIENCE), group])
        assert group.backends == {"cpu": backend}
    assert group.closed


def test_with_nothing_to_go_on_the_group_has_one_rank():
    with aiocoll.join() as group:
        assert (group.rank, group.world_size) == (0, 1)
        assert_usable([group])
        assert results([group.send_object("me", 0), group.recv_object(0)]) == [None, "me"]


@pytest.mark.parametrize("address", [" localhost:{} ", "[::1]:{}", "tcp://127.0.0.1:{}", None])
def test_variables_as_people_type_them(monkeypatch, backend, port, address):
    if address and "::1" in address:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("no IPv6 loopback")
    prefix = "AIOCOLL_" if address else ""
    monkeypatch.setenv("AIOCOLL_BACKEND", f" {backend.upper()} ")
    monkeypatch.setenv(f"{prefix}WORLD_SIZE", " 2 ")
    if address:
        monkeypatch.setenv("AIOCOLL_ADDRESS", address.format(port))
    else:
        monkeypatch.setenv("MASTER_ADDR", "localhost ")
        monkeypatch.setenv("MASTER_PORT", f" {port}")
    joins = []
    for rank in range(2):
        monkeypatch.setenv(f"{prefix}RANK", f"{rank} ")
        joins.append(aiocoll.join(join_timeout=PATIENCE))
    with joins[0] as a, joins[1] as b:
        assert a.backends == {"cpu": backend}
        assert_usable([a, b])


def test_a_partial_set_of_variables_names_what_is_missing(monkeypatch):
    monkeypatch.setenv("AIOCOLL_RANK", "0")
    with pytest.raises(RendezvousError, match=r"AIOCOLL_WORLD_SIZE.*AIOCOLL_ADDRESS"):
        aiocoll.join().wait(PATIENCE)


def test_an_unknown_backend_lists_the_known(join, backend):
    error = failure(join(0, backend="carrier-pigeon"))
    assert isinstance(error, BackendUnavailableError)
    assert "carrier-pigeon" in str(error) and backend in str(error)


def test_a_rank_claimed_twice(join):
    first, twins = join(0, 3), [join(1, 3), join(1, 3)]
    assert eventually(lambda: any(map(has_ended, twins)))
    loser, winner = twins if has_ended(twins[0]) else twins[::-1]
    assert isinstance(failure(loser), RendezvousError) and "rank 1" in str(failure(loser))
    assert_usable(results([first, winner, join(2, 3)]))


def test_ranks_that_disagree_on_the_world_size(join):
    joins = [join(0, 2), join(1, 3)]
    assert eventually(lambda: any(map(has_ended, joins)))
    error = failure(next(filter(has_ended, joins)))
    assert isinstance(error, RendezvousError) and "world" in str(error)


def test_ranks_that_disagree_on_check(join):
    for error in map(failure, [join(0), join(1, check=False)]):
        assert isinstance(error, RendezvousError) and "rank 1 passed check=False" in str(error)


@before_any_backend_opens
def test_a_port_held_by_another_program(join, port):
    with socket.create_server(("127.0.0.1", port)):
        error = failure(join(0))
    assert isinstance(error, RendezvousError)
    assert "another program" in str(error) and str(port) in str(error)


@before_any_backend_opens
def test_a_time_out_names_the_missing_ranks(join, port):
    other = join(2, 4, join_timeout=2)
    error = failure(join(0, 4, join_timeout=1))
    assert isinstance(error, RendezvousError) and "ranks 1, 3" in str(error)
    assert isinstance(failure(other), RendezvousError)
    assert not is_listening(port)


@pytest.mark.anyio
async def test_a_cancelled_join_frees_its_port(join, port, log):
    joining = join(0)
    assert eventually(lambda: is_listening(port))
    with anyio.move_on_after(0.01) as scope:
        await joining
    assert scope.cancelled_caught and not is_listening(port)
    assert_usable(results([join(0), join(1)]))
    assert not log.records


@pytest.mark.anyio
async def test_a_join_cancelled_at_any_moment_leaves_no_group(backend, log):
    for step in range(15):
        with anyio.move_on_after(step * 0.002):
            async with local_groups(2, "fleeting", backend=backend):
                await anyio.sleep_forever()
        assert not aiocoll.is_initialized("fleeting")
    assert not log.records


def interrupted_join(port, library):
    async def main():
        await aiocoll.join(world_size=2, address=f"127.0.0.1:{port}")

    try:
        if library:
            anyio.run(main, backend=library)
        else:
            aiocoll.join(world_size=2, address=f"127.0.0.1:{port}").wait()
    except KeyboardInterrupt:
        Ranks.report("interrupted")
        Ranks.hear("go")


@pytest.mark.parametrize("library", [None, "asyncio", "trio"])
@pytest.mark.usefixtures("forked_ranks")
def test_ctrl_c_ends_a_join_and_frees_its_port(port, library):
    with Ranks(interrupted_join, 1, port, library) as job:
        assert eventually(lambda: is_listening(port))
        job.signal(0, signal.SIGINT)
        job.expect("interrupted")
        assert not is_listening(port)
        job.tell("go")
        assert job.results() == [None] and job.stderr(0) == ""


def test_a_name_is_joined_again_while_a_peer_is_slow(join):
    old = results([join(0), join(1)])
    old[0].close().wait(PATIENCE)
    new = results([join(0), join(1)])
    assert isinstance(failure(old[1].barrier()), aiocoll.PeerLostError)
    old[1].close().wait(PATIENCE)
    assert_usable(new)


def test_many_named_groups_share_an_address(join):
    names = [f"group {number}" for number in range(8)]
    ones = [join(1, name=name) for name in reversed(names)][::-1]
    zeros = results([join(0, name=name) for name in names])
    for name, zero, one in zip(names, zeros, results(ones), strict=True):
        assert results(g.allgather_object(g.name) for g in (zero, one))[0] == [name, name]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"name": "n" * 257}, ValueError),
        ({"name": ""}, ValueError),
        ({"name": 1}, TypeError),
        ({"rank": 0, "world_size": 4097, "address": "127.0.0.1:1"}, ValueError),
        ({"rank": 2, "world_size": 2, "address": "127.0.0.1:1"}, ValueError),
        ({"op_timeout": -1}, ValueError),
        ({"join_timeout": math.nan}, ValueError),
        ({"heartbeat_timeout": 0}, ValueError),
        ({"backend": 1}, TypeError),
    ],
)
def test_bad_arguments_are_refused_at_the_call(options, error):
    with pytest.raises(error):
        aiocoll.join(**options)


@pytest.mark.world_size(3, join=False)
@pytest.mark.usefixtures("forked_ranks")
async def test_processes_join(backend):
    async with aiocoll.join(backend=backend) as group:
        assert (await group.allreduce(np.array([group.rank + 1])))[0] == 6
        assert group.local_rank == int(os.environ["RANK"])


@pytest.mark.anyio
async def test_the_registry(make_groups):
    assert not aiocoll.is_initialized("many")
    with pytest.raises(GroupClosedError, match="'many'"):
        aiocoll.get_group("many")
    many, (alone,) = make_groups(2, name="many"), make_groups(1)
    assert aiocoll.get_group() is alone and aiocoll.get_group("many", 1) is many[1]
    with pytest.raises(ValueError, match="rank="):
        aiocoll.get_group("many")
    with pytest.raises(GroupClosedError, match="rank 2"):
        aiocoll.get_group("many", 2)
    await aiocoll.destroy_group("unknown")
    assert aiocoll.is_initialized("many")
    await aiocoll.destroy_group("many")
    assert all(group.closed for group in many) and not aiocoll.is_initialized("many")
    alone.abort()
    assert not aiocoll.is_initialized()
