import re
import signal
import socket

import pytest

pytestmark = pytest.mark.usefixtures("forked_programs")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_ranks_meet_at_the_printed_address_and_it_stops_cleanly(cli, stop):
    server = cli.start("rendezvous")
    address = server.stdout.readline().strip()
    assert re.fullmatch(r"tcp://127\.0\.0\.1:[1-9]\d*", address)

    script = cli.script("""
        import aiocoll
        print(aiocoll.join().wait().allgather_object(rank).wait())
    """)
    options = ["-n", 2, "--nodes", 2, "--address", address]
    nodes = [cli.start("run", *options, "--node-rank", node, script) for node in (1, 0)]
    lines = [line for node in nodes for line in node.communicate(timeout=60)[0].splitlines()]
    assert sorted(lines) == [f"[{rank}] [0, 1, 2, 3]" for rank in range(4)]

    server.send_signal(stop)
    assert server.communicate(timeout=60) == ("", "")
    assert server.returncode == 0


def test_a_port_in_use_is_one_line(cli):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        done = cli.run("rendezvous", f"127.0.0.1:{port}")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert str(port) in line


def test_a_malformed_address_is_one_line(cli):
    done = cli.run("rendezvous", "tcp://127.0.0.1:port")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: ")
