import asyncio
import contextlib
import math
import os
import socket
import stat
import time

import pytest
import zmq
from control_helpers import (
    assert_port_is_free,
    caller,
    close,
    form,
    free_address,
    gather_ranks,
    join,
    on_reactor,
)
from ports import free_port

from aiocoll._control import JoinSpec, join_channel, parse_address
from aiocoll._control.transport import keys, messages, same_user
from aiocoll._core.errors import RendezvousError


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@contextlib.contextmanager
def raw_socket(kind):
    with zmq.Context() as context, context.socket(kind) as sock:
        sock.linger = 0
        yield sock


async def readable(sock):
    while not sock.poll(0):
        await asyncio.sleep(0.005)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


IPV6 = pytest.param("[::1]:{port}", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6"))


@pytest.mark.parametrize("template", ["localhost:{port}", IPV6, "ipc://{dir}/s", "file://{dir}/f"])
@on_reactor
async def test_ranks_meet_at_every_kind_of_address_with_rank_0_last(template, tmp_path):
    address = template.format(port=free_port(), dir=tmp_path)
    options = {"timeout": math.inf, "heartbeat": math.inf}
    early = [join(address, rank, 3, offer=b"same", **options) for rank in (1, 2)]
    await asyncio.sleep(0.03)
    channels = await asyncio.gather(join(address, 0, 3, offer=b"own", **options), *early)
    assert await gather_ranks(channels) == [[b"\0", b"\1", b"\2"]] * 3
    assert len({channel.id for channel in channels}) == len(set(channels[1].hosts)) == 1
    assert channels[2].offers == (b"own", b"same", b"same")
    assert channels[2].local_address == "127.0.0.1"
    assert all(stat.S_IMODE(path.stat().st_mode) == 0o600 for path in tmp_path.iterdir())
    await close(*channels)
    assert not list(tmp_path.iterdir())


@on_reactor
async def test_a_slow_name_lookup_does_not_block_the_reactor(monkeypatch):
    def look_up(host, *args, **kwargs):
        time.sleep(0.3)
        if host != "known.test":
            raise socket.gaierror("unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    forming = asyncio.ensure_future(form(2, f"known.test:{free_port()}"))
    unknown = join("unknown.test:1", 1, 2, timeout=0.5)
    start = time.monotonic()
    await asyncio.sleep(0.02)
    assert time.monotonic() - start < 0.25
    await close(*await forming)
    with pytest.raises(RendezvousError, match="does not resolve"):
        await unknown


@on_reactor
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


@on_reactor
async def test_an_address_held_by_another_program_is_reported_and_not_taken(tmp_path):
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
@on_reactor
async def test_unusable_addresses_are_refused(address, reason, tmp_path):
    with pytest.raises(RendezvousError, match=reason):
        await join(address.format(tmp_path), 0, 2)


@on_reactor
async def test_groups_share_an_address_which_is_freed_with_the_last():
    address = free_address()
    first, second = await asyncio.gather(form(2, address, name="a"), form(3, address, name="b"))
    await close(*first)
    with pytest.raises(OSError, match="in use"):
        assert_port_is_free(address)
    await close(*second)
    assert_port_is_free(address)


@on_reactor
async def test_a_name_is_joined_again_while_a_peer_is_slow():
    address = free_address()
    old = await form(2, address)
    await old[0].close()
    again = join(address, 0, 2)
    await asyncio.sleep(0.03)
    await old[1].close()
    new = await asyncio.gather(again, join(address, 1, 2))
    assert new[0].id == new[1].id != old[0].id
    await close(*new)


@on_reactor
async def test_a_rank_claimed_twice_is_refused_and_the_first_claim_stands():
    address = free_address()
    first = join(address, 0, 2)
    await asyncio.sleep(0.1)
    with pytest.raises(RendezvousError, match="rank 0 is claimed twice"):
        await join(address, 0, 2)
    await close(*await asyncio.gather(first, join(address, 1, 2)))


@on_reactor
async def test_ranks_that_disagree_on_the_size_all_fail():
    address = free_address()
    for task in [join(address, 0, 2), join(address, 1, 3)]:
        with pytest.raises(RendezvousError, match="disagree on the world size"):
            await task
    assert_port_is_free(address)


@on_reactor
async def test_a_time_out_names_the_missing_ranks_even_after_the_host_has_left():
    address = free_address()
    for task in [join(address, 0, 4, timeout=0.3), join(address, 2, 4, timeout=0.5)]:
        with pytest.raises(RendezvousError, match="ranks 1, 3 of 4 did not arrive"):
            await task
    with pytest.raises(RendezvousError, match=f"connection refused at tcp://{address}.*rank 0"):
        await join(address, 1, 2, timeout=0.05)


@on_reactor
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


@on_reactor
async def test_garbage_and_other_versions_do_not_disturb_a_forming_group():
    address = free_address()
    host = join(address, 0, 2)
    await asyncio.sleep(0.02)
    secrets = keys.from_secret(await same_user.fetch(parse_address(address)))
    huge = messages.Claim("g", 1, 2, messages.Member(b"127.0.0.1", 1, b"", bytes(2**20)))
    with caller(address, secrets) as sock:
        for frames in ([b""], [b"junk"], [b"a", b"b"], [messages.HEADER + b"\xc1"]):
            sock.send_multipart(frames)
        sock.send(b"aiocoll\xff from the future")
        await readable(sock)
        assert sock.recv() == messages.HEADER
        whole = messages.encode(huge)
        sock.send_multipart([whole[at : at + 2**16] for at in range(0, len(whole), 2**16)])
        await asyncio.sleep(0.1)
    channels = await asyncio.gather(host, join(address, 1, 2))
    assert channels[0].offers == (b"", b"")
    await close(*channels)


@on_reactor
async def test_a_rendezvous_of_another_version_or_of_no_known_user_gives_a_clear_error(monkeypatch):
    with raw_socket(zmq.ROUTER) as sock:
        address = f"127.0.0.1:{sock.bind_to_random_port('tcp://127.0.0.1')}"
        with pytest.raises(RendezvousError, match=r"does not show that it is this user's.*older"):
            await join(address, 1, 2)
        assert not sock.poll(0)
        monkeypatch.setenv("AIOCOLL_INSECURE", "1")
        task = join(address, 1, 2)
        await readable(sock)
        sock.send_multipart([sock.recv_multipart()[0], b"aiocoll\xff"])
        with pytest.raises(RendezvousError, match="protocol version 255"):
            await task


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
@on_reactor
async def test_descriptors_are_all_returned_and_a_group_of_one_opens_none():
    async def descriptors():
        await asyncio.sleep(0.2)  # libzmq closes them on its own thread.
        return len(os.listdir("/proc/self/fd"))

    address = free_address()
    await close(*await form(3, address))
    before = await descriptors()
    for _ in range(20):
        await close(*await form(3, address))
    alone = await join_channel(JoinSpec("g", 0, 1, parse_address(address), None, 1, 1), b"offer")
    assert await alone.exchange("tag", b"x") == [b"x"]
    assert await descriptors() <= before
    await alone.close()
