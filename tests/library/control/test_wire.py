"""What the control plane's ports put up with: garbage, other versions, and callers with no keys."""

import asyncio
import contextlib
import dataclasses
import random
import socket
import time

import pytest
import zmq
from control_helpers import close, gather_ranks, join, on_reactor
from hypothesis import given, settings
from hypothesis import strategies as st
from ports import free_address
from test_tokens import OTHER, TOKEN, assert_forms, wait_until_hosted
from test_tokens import join as join_group
from zmq.utils import z85

from aiocoll import RendezvousError
from aiocoll._control import Address, JoinSpec, join_channel, parse_address
from aiocoll._control.transport import keys, messages, same_user
from aiocoll._core import forking, reactor
from aiocoll._launch.environment import discover

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("no_token")]


CLAIM = messages.encode(messages.Claim("g", 1, 2, messages.Member(b"127.0.0.1", 1, b"", b"")))


@contextlib.contextmanager
def caller(address, secrets):
    with zmq.Context() as context, context.socket(zmq.DEALER) as sock:
        sock.linger = 0
        if secrets is not None:
            sock.curve_serverkey = zmq.curve_public(z85.encode(secrets.server))
            sock.curve_publickey, sock.curve_secretkey = zmq.curve_keypair()
            sock.routing_id = secrets.new_name()
        sock.connect(str(parse_address(address)))
        yield sock


@contextlib.contextmanager
def raw_socket(kind):
    with zmq.Context() as context, context.socket(kind) as sock:
        sock.linger = 0
        yield sock


async def readable(sock):
    while not sock.poll(0):
        await asyncio.sleep(0.005)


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


def derive(token):
    return reactor.spawn(keys.derive(token)).result()


def test_the_servers_key_alone_admits_nobody():
    address = free_address()
    host = join_group(address, 0, TOKEN)
    wait_until_hosted(address, TOKEN)
    with caller(address, dataclasses.replace(derive(TOKEN), naming=b"guess")) as sock:
        sock.send(CLAIM)
        with caller(address, derive(TOKEN)) as control:
            control.send(b"aiocoll\xff")
            assert control.poll(20_000) and control.recv() == messages.HEADER
        assert not sock.poll(200)
        assert_forms(host, join_group(address, 1, TOKEN))


def pester(address, secrets):
    """Send bad input. The claims come in ZMTP 1.0 and 2.0, which have no handshake."""
    claim_v1 = b"\x01\x00" + bytes([len(CLAIM) + 1, 0]) + CLAIM
    signature = b"\xff" + bytes(8) + b"\x7f"
    claim_v2 = signature + b"\x01\x05\x00\x00" + bytes([0, len(CLAIM)]) + CLAIM
    greeting = signature + b"\x03\x01" + b"CURVE".ljust(52, b"\0")
    # Frames that are only announced, in place of a handshake.
    large, huge = (greeting + b"\x06" + size.to_bytes(8, "big") for size in (2**17, 2**40))
    noise = random.Random(0).randbytes(4096)
    for data in (b"GET / HTTP/1.1\r\n\r\n", noise, claim_v1, claim_v2, large, huge):
        with socket.create_connection(("127.0.0.1", parse_address(address).port), 5) as sock:
            sock.sendall(data)
            with contextlib.suppress(ConnectionError):
                while sock.recv(4096):  # Until it hangs up.
                    pass
    with caller(address, secrets) as sock:
        for frames in ([b""], [noise], [b"a", b"b"], [b"aiocoll\xff"], [bytes(2**21)]):
            sock.send_multipart(frames)
        time.sleep(0.05)


@pytest.mark.parametrize("token", [TOKEN, None], ids=["token", "none"])
def test_bad_input_on_any_port_leaves_the_group_working(token):
    address = free_address()
    before = set(forking.listening)

    def start(rank):
        spec = JoinSpec("g", rank, 2, parse_address(address), token, 30, 10)
        return reactor.spawn(join_channel(spec, b""))

    host = start(0)
    wait_until_hosted(address, token)
    secret = reactor.spawn(same_user.fetch(parse_address(address))).result()
    secrets = derive(token) or keys.from_secret(secret)
    pester(address, secrets)
    channels = [each.result() for each in (host, start(1))]
    listening = forking.listening.copy()
    ports = [Address("tcp", *listening[owner][0]) for owner in listening.keys() - before]
    assert len(ports) >= 2
    for place in ports:
        with caller(str(place), None) as sock:  # Nothing is open to one who has no keys.
            sock.send(messages.encode(messages.Query(channels[0].id, 0)))
            sock.send(messages.encode(messages.StatusQuery()))
            assert not sock.poll(50)
        pester(str(place), secrets)

    @on_reactor
    async def check():
        assert await gather_ranks(channels) == [[b"\0", b"\1"]] * 2
        await close(*channels)

    check()


def test_keys_are_not_shown_and_differ_between_tokens():
    ours, theirs = derive(TOKEN), derive(OTHER)
    assert len({*dataclasses.astuple(ours), *dataclasses.astuple(theirs)} - {b""}) == 6
    assert ours.made(ours.new_name()) and not ours.made(theirs.new_name()) and not ours.made(b"")
    assert repr(ours.server) not in repr(ours) and TOKEN not in repr(discover(token=TOKEN))


@settings(max_examples=300, deadline=None, database=None, derandomize=True)
@given(st.integers(0, len(CLAIM)), st.binary(), st.integers(0, len(CLAIM)))
def test_any_bytes_decode_or_are_rejected(keep, noise, resume):
    for frame in (noise, messages.HEADER + noise, CLAIM[:keep] + noise + CLAIM[resume:]):
        if message := messages.decode(frame):
            assert messages.decode(messages.encode(message)) == message
