"""Keeps a forked child from holding the parent's port and connections open.

libzmq opens and closes descriptors on its own thread, so the child knows them by their addresses.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Collection

listeners: dict[object, Collection[tuple[str, int]]] = {}
"""For each open engine, where all its ranks listen. Each of its sockets has an end there."""


def _has_end_in(fd: int, addresses: set[tuple[str, int]]) -> bool:
    # Wrapping a blocking socket could change its mode for the parent too; these never block.
    if not stat.S_ISSOCK(os.fstat(fd).st_mode) or os.get_blocking(fd):
        return False
    sock = socket.socket(fileno=fd)
    try:
        return sock.getsockname()[:2] in addresses or sock.getpeername()[:2] in addresses
    finally:
        sock.detach()


def _let_go() -> None:
    addresses = {address for each in listeners.values() for address in each}
    listeners.clear()
    if not addresses:
        return
    folder = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
    with open(os.devnull) as null:
        for fd in map(int, os.listdir(folder)):
            with contextlib.suppress(OSError):
                if _has_end_in(fd, addresses):
                    # The number stays taken, so nothing inherited takes a new file for its own.
                    os.dup2(null.fileno(), fd, inheritable=False)


os.register_at_fork(after_in_child=_let_go)
