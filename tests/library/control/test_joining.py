"""Addresses of each kind, and joins that are refused, time out or are cancelled."""

import asyncio
import math
import socket
import stat
import threading

import pytest
from async_joins import close, form, join, on_asyncio
from commands import status
from internals.limits import set_limits
from ports import assert_port_is_free, free_address, free_port, has_ipv6
from waiting import assert_usable, eventually

from aiocoll import RendezvousError


async def cancel(task):
    await asyncio.sleep(0)  # A task that has yet to start would not be awaiting its join.
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


IPV6 = pytest.param("[::1]:{port}", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6"))


@pytest.mark.parametrize("template", ["localhost:{port}", IPV6, "ipc://{dir}/s", "file://{dir}/f"])
@on_asyncio
async def test_ranks_meet_at_every_kind_of_address_with_rank_0_last(template, tmp_path):
    address = template.format(port=free_port(), dir=tmp_path)
    options = {"timeout": math.inf, "heartbeat_timeout": math.inf}
    early = [join(address, rank, 3, **options) for rank in (1, 2)]
    await asyncio.sleep(0.03)
    groups = await asyncio.gather(join(address, 0, 3, **options), *early)
    assert_usable(groups)
    assert [(group.rank, group.local_world_size) for group in groups] == [(0, 3), (1, 3), (2, 3)]
    assert all(stat.S_IMODE(path.stat().st_mode) == 0o600 for path in tmp_path.iterdir())
    await close(*groups)
    assert not list(tmp_path.iterdir())


@on_asyncio
async def test_a_slow_name_lookup_holds_up_no_other_join(monkeypatch):
    def look_up(host, *args, **kwargs):
        asked.set()
        assert answering.wait(30)
        if host != "known.test":
            raise socket.gaierror("unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", 0))]

    asked, answering = threading.Event(), threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    forming = asyncio.ensure_future(form(2, f"known.test:{free_port()}"))
    assert await asyncio.to_thread(asked.wait, 30)
    await close(*await form(2, name="by number"))
    answering.set()
    await close(*await forming)
    with pytest.raises(RendezvousError, match="does not resolve"):
        await join("unknown.test:1", 1, 2, timeout=0.3)


@on_asyncio
async def test_stale_files_do_no_harm_and_other_files_are_left_alone(tmp_path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(f"{tmp_path}/socket")
    await close(*await form(2, f"ipc://{tmp_path}/socket"))

    with socket.create_server(("127.0.0.1", 0)) as reused:
        (tmp_path / "file").write_text(f"tcp://127.0.0.1:{reused.getsockname()[1]}\n")
        early = join(f"file://{tmp_path}/file", 1, 2, timeout=3)
        await asyncio.sleep(0.03)
        await close(*await asyncio.gather(join(f"file://{tmp_path}/file", 0, 2), early))

    (tmp_path / "notes").write_text("keep")
    with pytest.raises(RendezvousError, match="not a socket"):
        await join(f"ipc://{tmp_path}/notes", 0, 2)
    assert (tmp_path / "notes").read_text() == "keep"


@on_asyncio
async def test_an_address_held_by_another_program_is_reported_and_not_taken(tmp_path, monkeypatch):
    set_limits(monkeypatch, occupant_seconds=0.2)
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(f"{tmp_path}/s")
        unix.listen()
        inode = (tmp_path / "s").stat().st_ino
        addresses = [f"127.0.0.1:{tcp.getsockname()[1]}", f"ipc://{tmp_path}/s"]
        for task in [join(address, 0, 2) for address in addresses]:
            with pytest.raises(RendezvousError, match=r"group 'g'.*in use by another program"):
                await task
        assert (tmp_path / "s").stat().st_ino == inode


@pytest.mark.parametrize(
    ("address", "reason"),
    [("0.0.0.0:29500", "loopback"), ("localhost:0", "port 0"), ("file://{}/no/f", "No such")],
)
@on_asyncio
async def test_unusable_addresses_are_refused(address, reason, tmp_path):
    with pytest.raises(RendezvousError, match=reason):
        await join(address.format(tmp_path), 0, 2)


@on_asyncio
async def test_groups_share_an_address_which_is_freed_with_the_last():
    address = free_address()
    first, second = await asyncio.gather(form(2, address, name="a"), form(3, address, name="b"))
    await close(*first)
    with pytest.raises(OSError, match="in use"):
        assert_port_is_free(address)
    await close(*second)
    assert_port_is_free(address)


@on_asyncio
async def test_a_name_is_joined_again_while_a_peer_is_slow():
    address = free_address()
    old = await form(2, address)
    await old[0].close()
    again = join(address, 0, 2)
    await asyncio.sleep(0.03)
    await old[1].close()
    new = await asyncio.gather(again, join(address, 1, 2))
    assert_usable(new)
    await close(*new)


@on_asyncio
async def test_a_rank_claimed_twice_is_refused_and_the_first_claim_stands():
    address = free_address()
    first = join(address, 0, 2)
    assert eventually(lambda: (status(address) or {}).get("forming"))
    with pytest.raises(RendezvousError, match="rank 0 is claimed twice"):
        await join(address, 0, 2)
    await close(*await asyncio.gather(first, join(address, 1, 2)))


@on_asyncio
async def test_ranks_that_disagree_on_the_size_all_fail():
    address = free_address()
    for task in [join(address, 0, 2), join(address, 1, 3)]:
        with pytest.raises(RendezvousError, match="disagree on the world size"):
            await task
    assert_port_is_free(address)


@on_asyncio
async def test_a_time_out_names_the_missing_ranks_even_after_the_host_has_left():
    address = free_address()
    for task in [join(address, 0, 4, timeout=0.3), join(address, 2, 4, timeout=0.5)]:
        with pytest.raises(RendezvousError, match="ranks 1, 3 of 4 did not arrive"):
            await task
    with pytest.raises(RendezvousError, match=f"connection refused at tcp://{address}.*rank 0"):
        await join(address, 1, 2, timeout=0.2)


@on_asyncio
async def test_cancelling_at_any_moment_frees_the_port_and_the_claim():
    address = free_address()
    for delay in (0, 0.0005, 0.001, 0.002, 0.02):
        task = join(address, 0, 2)
        await asyncio.sleep(delay)
        await cancel(task)
        assert_port_is_free(address)
    host, quitter = join(address, 0, 3), join(address, 1, 3)
    await asyncio.sleep(0.05)
    await cancel(quitter)
    await close(*await asyncio.gather(host, join(address, 1, 3), join(address, 2, 3)))
