import json
import socket
from pathlib import Path

import pytest

from aiocoll.backend import Context


def test_a_failed_opening_hangs_up_on_the_ranks_that_it_reached(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    from socket_backend import SocketBackend

    with socket.create_server(("127.0.0.1", 0)) as alive, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        peers = [json.dumps([*each.getsockname(), ""]).encode() for each in (alive, dead)]
        context = Context(
            rank=2,
            world_size=3,
            hosts=[b""] * 3,
            address="127.0.0.1",
            exchange=lambda mine: [*peers, mine],
        )
        # The error is kept, as the core's is, and with it the frames that made the sockets.
        with pytest.raises(ConnectionRefusedError) as _kept:
            SocketBackend(context)
        with alive.accept()[0] as reached:
            reached.settimeout(5)
            while reached.recv(100):
                pass
            assert reached.recv(1) == b""
