"""TCP ports on loopback."""

import random
import socket
from contextlib import suppress
from pathlib import Path


def free_port():
    """Below the range that the kernel hands out, so that no other socket is given it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(20_000, 29_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def is_listening(port):
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def free_address():
    return f"127.0.0.1:{free_port()}"


def assert_port_is_free(address):
    socket.create_server(("127.0.0.1", int(address.rpartition(":")[2]))).close()


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True
