"""Keeps a forked child from holding the parent's connections, ports and locks open.

libzmq opens and closes descriptors on its own thread, so a list of their numbers would always be
stale. The child recognises them by their addresses instead.
"""

import contextlib
import os
import socket
import stat
import time
from collections import deque

from aiocoll._control.transport.address import Address

# Addresses are keyed by the socket that has them.
listening: dict[object, Address] = {}
dialled: dict[object, Address] = {}
descriptors: set[int] = set()
# libzmq closes a connection some time after its socket. These say when, and where it led.
_closing: deque[tuple[float, Address]] = deque(maxlen=64)
_CLOSING_SECONDS = 5.0


def forget(sock: object) -> None:
    """The socket has been closed."""
    if sock in dialled:
        _closing.append((time.monotonic(), dialled[sock]))
    dialled.pop(sock, None)
    listening.pop(sock, None)


def address_of(name: str | tuple[str, int]) -> Address:
    """Convert what ``getsockname`` or ``getpeername`` returns."""
    if isinstance(name, tuple):
        return Address("tcp", name[0], name[1])
    return Address("ipc", path=name)


def _is_ours(fd: int, local: set[Address], remote: set[Address]) -> bool:
    # Wrapping a blocking socket could change its mode for the parent too; ours never block.
    if not stat.S_ISSOCK(os.fstat(fd).st_mode) or os.get_blocking(fd):
        return False
    sock = socket.socket(fileno=fd)
    try:
        here = address_of(sock.getsockname())
        # What was accepted on every interface has the address of one of them.
        anywhere = Address("tcp", "::" if ":" in here.host else "0.0.0.0", here.port)
        return here in local or anywhere in local or address_of(sock.getpeername()) in remote
    finally:
        sock.detach()


def _let_go() -> None:
    local, remote = set(listening.values()), set(dialled.values())
    remote.update(address for at, address in _closing if time.monotonic() - at < _CLOSING_SECONDS)
    ours = list(descriptors)
    for table in (listening, dialled, descriptors, _closing):
        table.clear()
    if local or remote:
        for name in os.listdir("/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"):
            with contextlib.suppress(OSError):
                if _is_ours(int(name), local, remote):
                    ours.append(int(name))
    if ours:
        # The numbers stay taken, so nothing inherited can mistake a new file for its own.
        null = os.open(os.devnull, os.O_RDWR)
        for fd in ours:
            os.dup2(null, fd, inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_let_go)
