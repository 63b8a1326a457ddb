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
