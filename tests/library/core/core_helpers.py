import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from waiting import PATIENCE, eventually, results  # noqa: F401


def failure(future):
    """Wait for a future, and return its error or None."""
    try:
        future.wait(PATIENCE)
    except Exception as error:
        if not hasattr(future, "done") or future.done():
            return error
        raise
    return None


def assert_usable(groups):
    arrays = results(group.allreduce(np.full(3, group.rank + 1)) for group in groups)
    assert [each.tolist() for each in arrays] == [[sum(range(len(groups) + 1))] * 3] * len(groups)


def in_threads(function, items):
    items = list(items)
    pool = ThreadPoolExecutor(len(items))
    try:
        return list(pool.map(function, items, timeout=2 * PATIENCE))
    finally:
        pool.shutdown(wait=False)


def strided(value, size=200_000):
    """An array that is packed on a worker thread."""
    return np.full(2 * size, float(value))[::2]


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
