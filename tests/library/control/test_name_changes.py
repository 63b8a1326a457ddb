"""A rendezvous whose host name appears late, or gets another IP address."""

import asyncio
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
from async_joins import close, form, join, on_asyncio
from ports import free_port
from waiting import assert_usable

import aiocoll
from aiocoll import CollectiveError, RendezvousError

OLD, NEW = "127.0.0.2", "127.0.0.3"


class Name:
    """Stands in for the resolver. Clearing ``answering`` makes lookups hang."""

    def __init__(self):
        self.ip = None
        self.port = free_port()
        self.address = f"job-0.test:{self.port}"
        self.lookups = 0
        self.answering = threading.Event()
        self.answering.set()

    def look_up(self, *args, **kwargs):
        self.lookups += 1
        self.answering.wait()
        if self.ip is None:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (self.ip, 0))]

    async def looked_up(self, times):
        enough = self.lookups + times
        while self.lookups < enough:
            await asyncio.sleep(0.01)


@pytest.fixture
def name(monkeypatch):
    made = Name()
    monkeypatch.setattr(socket, "getaddrinfo", made.look_up)
    yield made
    made.answering.set()


def apply(address, timeout=20):
    options = {"address": address, "backend": "shm", "join_timeout": timeout}
    return asyncio.ensure_future(aiocoll.join_running("g", **options))


async def grow(groups, newcomer):
    grown = await asyncio.gather(*(group.grow() for group in groups), newcomer)
    assert_usable(grown)
    return grown


@contextmanager
def rendezvous(address):
    command = [sys.executable, "-m", "aiocoll", "rendezvous", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline()
            yield
        finally:
            server.terminate()


@on_asyncio
async def test_ranks_wait_for_a_name_to_appear(name):
    forming = asyncio.ensure_future(form(3, name.address))
    await name.looked_up(6)
    name.ip = NEW
    await close(*await forming)


@on_asyncio
async def test_waiting_ranks_and_their_host_follow_the_name(name):
    name.ip = OLD
    early = [join(name.address, rank, 3) for rank in (0, 1)]
    await name.looked_up(6)
    name.ip = NEW
    groups = await asyncio.gather(*early, join(name.address, 2, 3))
    socket.create_server((OLD, name.port)).close()
    await close(*groups)


@on_asyncio
async def test_a_rank_leaves_an_old_address_that_never_answers(name):
    name.ip = OLD
    with socket.create_server((OLD, name.port)):
        early = join(name.address, 1, 2)
        await name.looked_up(2)
        name.ip = NEW
        await close(*await asyncio.gather(join(name.address, 0, 2), early))


@pytest.mark.parametrize("trouble", ["gone", "hanging"])
@on_asyncio
async def test_the_last_answer_stands_while_the_resolver_has_none(name, trouble):
    name.ip = OLD
    host = join(name.address, 0, 2)
    await name.looked_up(2)
    name.ip = None
    if trouble == "hanging":
        name.answering.clear()
    await name.looked_up(1)
    groups = await asyncio.gather(host, join(f"{OLD}:{name.port}", 1, 2))
    await close(*await grow(groups, apply(f"{OLD}:{name.port}")))


@pytest.mark.parametrize("lost", [0, 2])
@on_asyncio
async def test_survivors_admit_a_newcomer_at_the_names_new_address(name, lost):
    name.ip = OLD
    groups = await form(3, name.address)
    groups.pop(lost).abort()
    survivors = await asyncio.gather(*(group.shrink() for group in groups))
    waiting = asyncio.ensure_future(survivors[0].wait_joiners(20))
    await asyncio.sleep(0.05)
    name.ip = NEW
    newcomer = apply(name.address)
    assert await waiting == 1
    await close(*await grow(survivors, newcomer))


@pytest.mark.usefixtures("forked_programs")
@on_asyncio
async def test_a_group_grows_through_a_rendezvous_that_was_restarted_elsewhere(name):
    """The newcomer gets another secret than the members have."""
    name.ip = OLD
    with rendezvous(f"{NEW}:{name.port}"):
        with rendezvous(f"{OLD}:{name.port}"):
            groups = await form(2, name.address)
            name.ip = NEW
        grown = await grow(groups, apply(name.address))
        grown.pop(0).abort()
        halves = await asyncio.gather(*(group.shrink() for group in grown))
        parts = await asyncio.gather(*(group.split(0, -group.rank) for group in halves))
        assert_usable(parts)
        await close(*halves, *parts)


@on_asyncio
async def test_a_time_out_says_what_stood_in_the_way(name, tmp_path):
    async def reasons(address):
        joins = [join(address, 1, 2, timeout=0.2), apply(address, timeout=0.2)]
        errors = await asyncio.gather(*joins, return_exceptions=True)
        assert all(isinstance(each, RendezvousError) for each in errors)
        return [str(each) for each in errors]

    assert all("'job-0.test' does not resolve" in why for why in await reasons(name.address))
    name.ip = OLD
    refused = f"connection refused at tcp://{OLD}:{name.port}"
    assert all(refused in why for why in await reasons(name.address))
    assert all("no such file" in why for why in await reasons(f"ipc://{tmp_path}/s"))
    assert all("no running process" in why for why in await reasons(f"file://{tmp_path}/f"))
    name.answering.clear()
    began = time.monotonic()
    assert all("got no answer" in why for why in await reasons(name.address))
    assert time.monotonic() - began < 5


@on_asyncio
async def test_a_group_of_one_waits_for_its_name_and_can_close_meanwhile(name):
    alone = await join(name.address, 0, 1, timeout=1)
    with pytest.raises(RendezvousError, match="does not resolve"):
        await alone.grow()
    waiting = asyncio.ensure_future(alone.wait_joiners(3600))
    await name.looked_up(1)
    await alone.close()
    with pytest.raises(CollectiveError, match="closed"):
        await waiting
