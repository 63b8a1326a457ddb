"""Keeps a forked child from holding the parent's connections, ports and locks open.

libzmq opens and closes descriptors on its own thread, so a list of their numbers would always be
stale. The child recognises them by their addresses instead.
"""

import contextlib
import itertools
import os
import socket
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator

from aiocoll._core.descriptors import open_descriptors

SocketName = str | tuple[str, int]
"""The path of a Unix socket, or an IP address and a port."""

# Each is keyed by the owner of the sockets.
listening: dict[object, list[SocketName]] = {}
dialled: dict[object, list[SocketName]] = {}
descriptors: set[int] = set()
# libzmq closes a connection some time after its socket. These say when, and where it led.
_closing: deque[tuple[float, SocketName]] = deque(maxlen=64)
_CLOSING_SECONDS = 5.0


@contextlib.contextmanager
def closed_in_forks(addresses: Iterable[tuple[str, int]]) -> Iterator[None]:
    """A context manager. A child that is forked in it does not keep a backend's sockets open.

    Otherwise the other ranks would not see this one's connections end when it dies.

    Args:
        addresses: The IP address and the port at which each rank listens. Every non-blocking
            socket with an end at one of them counts as the backend's.
    """
    owner = object()
    listening[owner] = dialled[owner] = list(addresses)
    try:
        yield
    finally:
        dialled.pop(owner, None)
        listening.pop(owner, None)


def forget(sock: object) -> None:
    """The socket has been closed."""
    _closing.extend((time.monotonic(), name) for name in dialled.get(sock, ()))
    dialled.pop(sock, None)
    listening.pop(sock, None)


def _is_ours(fd: int, local: set[SocketName], remote: set[SocketName]) -> bool:
    # Wrapping a blocking socket could change its mode for the parent too; ours never block.
    if not stat.S_ISSOCK(os.fstat(fd).st_mode) or os.get_blocking(fd):
        return False
    sock = socket.socket(fileno=fd)
    try:
        if sock.family == socket.AF_UNIX:
            return sock.getsockname() in local or sock.getpeername() in remote
        if sock.family not in (socket.AF_INET, socket.AF_INET6):
            return False
        ip, port = sock.getsockname()[:2]
        # What was accepted on every interface has the address of one of them.
        anywhere = "::" if ":" in ip else "0.0.0.0"
        return (ip, port) in local or (anywhere, port) in local or sock.getpeername()[:2] in remote
    finally:
        sock.detach()


def _let_go() -> None:
    local, remote = (set(itertools.chain(*each.values())) for each in (listening, dialled))
    remote.update(name for at, name in _closing if time.monotonic() - at < _CLOSING_SECONDS)
    ours = list(descriptors)
    for table in (listening, dialled, descriptors, _closing):
        table.clear()
    if local or remote:
        for fd in open_descriptors():
            with contextlib.suppress(OSError):
                if _is_ours(fd, local, remote):
                    ours.append(fd)
    if ours:
        # The numbers stay taken, so nothing inherited can mistake a new file for its own.
        null = os.open(os.devnull, os.O_RDWR)
        for fd in ours:
            os.dup2(null, fd, inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_let_go)
