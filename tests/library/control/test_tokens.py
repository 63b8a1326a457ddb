"""Tokens on one host: who gets in, what the others are told, and what a port puts up with."""

import contextlib
import dataclasses
import logging
import random
import socket
import time

import pytest
from control_helpers import caller, close, free_address, gather_ranks, on_reactor
from hypothesis import given, settings
from hypothesis import strategies as st

import aiocoll
from aiocoll._control import Address, JoinSpec, join_channel, parse_address
from aiocoll._control.transport import keys, messages, same_user
from aiocoll._core import forking, reactor
from aiocoll.testing import Ranks

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("forked_ranks")]

TOKEN, OTHER = "0123456789abcdef" * 2, "fedcba9876543210" * 2
CLAIM = messages.encode(messages.Claim("g", 1, 2, messages.Member(b"127.0.0.1", 1, b"", b"")))


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv("AIOCOLL_TOKEN", raising=False)
    monkeypatch.delenv("AIOCOLL_INSECURE", raising=False)


def join(address, rank, token, name="g", timeout=30):
    options = {"address": address, "token": token, "join_timeout": timeout}
    return aiocoll.join(name, rank=rank, world_size=2, **options)


def assert_forms(*joins):
    groups = [each.wait() for each in joins]
    try:
        pending = [group.allgather_object(group.rank) for group in groups]
        assert [each.wait() for each in pending] == [[0, 1]] * 2
    finally:
        for closing in [group.close() for group in groups]:
            closing.wait()


def wait_until_hosted(address):
    while [parse_address(address).socket_name] not in list(forking.listening.values()):
        time.sleep(0.005)


@pytest.mark.parametrize("token", [TOKEN, "short", "pass phrase \u00e9\udcff"], ids=len)
def test_ranks_with_the_same_token_meet(token):
    address = free_address()
    assert_forms(join(address, 0, token), join(address, 1, token))


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
@pytest.mark.parametrize(
    ("ours", "theirs", "complaint"),
    [
        (TOKEN, OTHER, "different token"),
        (TOKEN, None, "requires a token"),
        (None, OTHER, "has none"),
    ],
    ids=["wrong", "missing", "unwanted"],
)
def test_another_token_is_told_so_and_takes_no_place(
    scheme, ours, theirs, complaint, tmp_path_factory, caplog
):
    caplog.set_level(logging.DEBUG)
    address = free_address() if scheme == "tcp" else f"ipc://{tmp_path_factory.mktemp('s')}/s"
    host = join(address, 0, ours)
    wait_until_hosted(address)
    shown = repr(host)
    # They would wait far longer than the test may run, were they not refused.
    places = [(1, "g"), (0, "g"), (0, "another")]
    for stranger in [join(address, rank, theirs, name, 3600) for rank, name in places]:
        with pytest.raises(aiocoll.RendezvousError, match=complaint) as caught:
            stranger.wait()
        shown += repr(caught.value)
    assert_forms(host, join(address, 1, ours))
    assert TOKEN not in shown + caplog.text and OTHER not in shown + caplog.text


def join_and_complain(address):
    with pytest.raises(aiocoll.RendezvousError) as caught:
        aiocoll.join(address=address, join_timeout=3600).wait()
    return str(caught.value)


def test_processes_with_another_token_are_told_so():
    address = free_address()
    host = join(address, 0, TOKEN)
    wait_until_hosted(address)
    with Ranks(join_and_complain, 2, address, env={"AIOCOLL_TOKEN": OTHER}) as job:
        assert all("different token" in message for message in job.results())
        assert job.stderr(0) == job.stderr(1) == ""
    assert_forms(host, join(address, 1, TOKEN))


def test_a_program_that_hangs_up_is_not_taken_for_a_wrong_token():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(0.02)
        joining = join(f"127.0.0.1:{server.getsockname()[1]}", 1, TOKEN, timeout=0.8)
        for _ in range(40):
            with contextlib.suppress(TimeoutError):
                server.accept()[0].close()
        with pytest.raises(aiocoll.RendezvousError, match="no rendezvous answers"):
            joining.wait()


def derive(token):
    return reactor.spawn(keys.derive(token)).result()


def test_the_servers_key_alone_admits_nobody():
    address = free_address()
    host = join(address, 0, TOKEN)
    wait_until_hosted(address)
    with caller(address, dataclasses.replace(derive(TOKEN), naming=b"guess")) as sock:
        sock.send(CLAIM)
        with caller(address, derive(TOKEN)) as control:
            control.send(b"aiocoll\xff")
            assert control.poll(20_000) and control.recv() == messages.HEADER
        assert not sock.poll(200)
        assert_forms(host, join(address, 1, TOKEN))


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
    wait_until_hosted(address)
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
    assert repr(ours.server) not in repr(ours)


@settings(max_examples=300, deadline=None, database=None, derandomize=True)
@given(st.integers(0, len(CLAIM)), st.binary(), st.integers(0, len(CLAIM)))
def test_any_bytes_decode_or_are_rejected(keep, noise, resume):
    for frame in (noise, messages.HEADER + noise, CLAIM[:keep] + noise + CLAIM[resume:]):
        if message := messages.decode(frame):
            assert messages.decode(messages.encode(message)) == message
