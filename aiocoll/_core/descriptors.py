"""Finds and inspects this process's sockets, also those that a library does not hand out.

A socket object could change the mode of a socket that is not ours. And these calls keep the GIL,
since to win that back from a busy thread would take 5 ms each time.
"""

import ctypes
import functools
import os
import socket
import struct
from collections.abc import Sequence

_SO_ATTACH_FILTER, _SO_DETACH_FILTER = 26, 27
_IPV4_BYTES, _IPV6_BYTES = 16, 28  # Of sockaddr_in and sockaddr_in6.


def open_descriptors() -> list[int]:
    """The numbers of this process's open files. Other threads may open and close some meanwhile."""
    folder = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
    return [int(name) for name in os.listdir(folder)]


def socket_ends(fd: int) -> tuple[tuple[str, int] | None, tuple[str, int] | None]:
    """The IP address and port of a socket's own end, and those of its peer.

    Both are None unless it is an IP socket, and the second is None unless it is connected.

    Args:
        fd: Any descriptor, even one that has been closed.
    """
    if (own := ip_and_port(read_socket("getsockname", _IPV6_BYTES, fd))) is None:
        return None, None
    return own, ip_and_port(read_socket("getpeername", _IPV6_BYTES, fd))


def filter_socket(fd: int, program: Sequence[tuple[int, int, int, int]] | None) -> bool:
    """Have Linux drop some of the packets that come to a socket. Returns whether it agreed.

    A connection inherits the filter of the listener that accepted it.

    Args:
        fd: The socket's descriptor.
        program: Classic BPF, each step as its operation, its skips if true and if false, and its
            operand. None takes the filter off.
    """
    option, value = _SO_DETACH_FILTER, bytes(4)
    if program is not None:
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
        option, value = _SO_ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code))
    return not _libc().setsockopt(fd, socket.SOL_SOCKET, option, value, len(value))


def read_socket(call: str, size: int, *arguments: int) -> bytes:
    """Up to ``size`` bytes from a call such as ``getsockopt``, or none if that fails."""
    value, length = ctypes.create_string_buffer(size), ctypes.c_uint(size)
    failed = getattr(_libc(), call)(*arguments, value, ctypes.byref(length))
    return b"" if failed else value.raw[: length.value]


def ip_and_port(sockaddr: bytes) -> tuple[str, int] | None:
    """None for another family's. Some systems give the family one byte, and others two."""
    if len(sockaddr) == _IPV4_BYTES and socket.AF_INET in sockaddr[:2]:
        ip = socket.inet_ntop(socket.AF_INET, sockaddr[4:8])
    elif len(sockaddr) == _IPV6_BYTES and socket.AF_INET6 in sockaddr[:2]:
        ip = socket.inet_ntop(socket.AF_INET6, sockaddr[8:24])
    else:
        return None
    return ip, int.from_bytes(sockaddr[2:4])


@functools.cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)
