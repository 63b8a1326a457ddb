"""Keeps a forked child from holding Gloo's ports and connections open."""

import contextlib
import ctypes
import os
import stat
from collections.abc import Sequence

_libc = ctypes.CDLL(None)
_SOCKADDR_SIZES = (16, 28)  # IPv4 and IPv6


def find_sockets(sockaddrs: Sequence[bytes]) -> dict[int, int]:
    """The inodes, by descriptor, of this process's sockets that have an end at a rank's port.

    Gloo does not tell its descriptors, but it does tell each rank's ``sockaddr``.
    """
    published, found = b"".join(sockaddrs), {}
    for fd in map(int, os.listdir("/proc/self/fd" if os.path.isdir("/proc/self") else "/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode) and _has_end_in(fd, published):
                found[fd] = status.st_ino
    return found


def _has_end_in(fd: int, published: bytes) -> bool:
    # Unlike socket.socket, this neither owns the descriptor nor can change its blocking mode.
    for ask in _libc.getsockname, _libc.getpeername:
        name, size = ctypes.create_string_buffer(128), ctypes.c_uint32(128)
        known = ask(fd, name, ctypes.byref(size)) == 0 and size.value in _SOCKADDR_SIZES
        if known and name.raw[: size.value] in published:
            return True
    return False


def let_go(sockets: dict[int, int]) -> None:
    """The numbers stay taken, so that nothing inherited can mistake a new file for its own."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd, inode in sockets.items():
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode) and status.st_ino == inode:
                os.dup2(null, fd, inheritable=False)
    os.close(null)
