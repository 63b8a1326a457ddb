"""Tokens on one host: who gets in, and what the others are told."""

import contextlib
import logging
import socket

import pytest
from commands import status
from ports import free_address
from waiting import eventually

import aiocoll
from aiocoll.testing import Ranks

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("forked_ranks", "no_token")]

TOKEN, OTHER = "0123456789abcdef" * 2, "fedcba9876543210" * 2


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


def wait_until_hosted(address, token):
    assert eventually(lambda: status(address, token))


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
    wait_until_hosted(address, ours)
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
    wait_until_hosted(address, TOKEN)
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
