"""Finds Gloo's sockets, which it does not tell, and lets go of them in a forked child."""

import contextlib
import ctypes
import os
import resource
import socket
import stat
import sys
from collections.abc import Iterable

from aiocoll.backend import open_descriptors, socket_ends

_libc = ctypes.PyDLL(None)
_OF_A_LISTENER = (socket.SO_TYPE, socket.SOCK_STREAM), (socket.SO_ACCEPTCONN, 1)


def find_listener(sockaddr: bytes) -> int:
    ends = _ip_and_port(sockaddr), None
    for fd in open_descriptors():
        if socket_ends(fd) == ends and all(_may_have(fd, *each) for each in _OF_A_LISTENER):
            return fd
    raise RuntimeError("cannot find the socket that Gloo listens on")


def find_connections(sockaddrs: Iterable[bytes]) -> dict[int, int]:
    """The inodes, by descriptor, of this process's connections with an end at a rank's port."""
    known, found = set(map(_ip_and_port, sockaddrs)), {}
    for fd in open_descriptors():
        local, remote = socket_ends(fd)
        if remote and (local in known or remote in known):
            with contextlib.suppress(OSError):
                found[fd] = os.fstat(fd).st_ino
    return found


def has_descriptors_for(count: int) -> bool:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    with contextlib.suppress(OSError):
        return limit == resource.RLIM_INFINITY or len(open_descriptors()) + count < limit
    return False


def send_to(sockaddr: bytes, data: bytes) -> None:
    """Connect to a port of this host, send, and close. Nobody may be listening any more."""
    host, port = _ip_and_port(sockaddr)
    if ":" in host and (scope := int.from_bytes(sockaddr[24:28], sys.byteorder)):
        host += f"%{scope}"
    with contextlib.suppress(OSError), socket.create_connection((host, port), 1) as connection:
        connection.sendall(data)


def _ip_and_port(sockaddr: bytes) -> tuple[str, int]:
    """Gloo pads its ``sockaddr``. Some systems give the family one byte, and others two."""
    port = int.from_bytes(sockaddr[2:4])
    if socket.AF_INET in sockaddr[:2]:
        return socket.inet_ntop(socket.AF_INET, sockaddr[4:8]), port
    return socket.inet_ntop(socket.AF_INET6, sockaddr[8:24]), port


def _may_have(fd: int, option: int, wanted: int) -> bool:
    """True also if the system cannot tell, as macOS cannot of ``SO_ACCEPTCONN``."""
    value, size = ctypes.c_int(wanted), ctypes.c_uint32(4)
    _libc.getsockopt(fd, socket.SOL_SOCKET, option, ctypes.byref(value), ctypes.byref(size))
    return value.value == wanted


def let_go(sockets: dict[int, int]) -> None:
    """The numbers stay taken, so that nothing inherited can mistake a new file for its own."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd, inode in sockets.items():
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode) and status.st_ino == inode:
                os.dup2(null, fd, inheritable=False)
    os.close(null)
