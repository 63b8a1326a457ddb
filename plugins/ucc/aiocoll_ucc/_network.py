"""Which ways UCX may send, and a hold on its TCP connections."""

import contextlib
import fcntl
import ipaddress
import os
import secrets
import socket
import struct
import termios
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from aiocoll.backend import Context

from ._abi import ffi, libc

_SIOCGIFFLAGS, _SIOCGIFADDR = 0x8913, 0x8915
_IFF_RUNNING = 0x40
_RUNNING_SECONDS = 2


def machine() -> bytes:
    """UCX shares memory between any processes that are equal in this."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    except OSError:
        return b""


def routes(context: Context, machines: Sequence[bytes]) -> dict[str, str]:
    """UCX's settings, where the user has not chosen."""
    hosts = len(set(context.hosts))
    # Containers on one machine are hosts of their own, which UCX cannot tell.
    share = len(set(machines)) == hosts
    # The single-copy transports would let a peer use an array after its call has failed.
    chosen = {"UCX_TLS": "^cma,knem,xpmem,sysv" if share else "^sm"}
    if "UCX_NET_DEVICES" not in os.environ:
        chosen["UCX_NET_DEVICES"] = default_interface(context)
        chosen["UCX_TCP_BRIDGE_ENABLE"] = "y"
        if hosts > 1 and ":" in context.address:
            chosen["UCX_TCP_AF_PRIO"] = "inet6"
    return chosen


def default_interface(context: Context) -> str:
    return "lo" if len(set(context.hosts)) == 1 else _interface(context.address)


def wait_until_running(interface: str) -> None:
    """UCX ignores a link until the kernel marks it as running, up to a second after it works."""
    request = struct.pack("256s", os.fsencode(interface))
    deadline = time.monotonic() + _RUNNING_SECONDS
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        while time.monotonic() < deadline:
            (flags,) = struct.unpack_from("H", fcntl.ioctl(sock, _SIOCGIFFLAGS, request), 16)
            if flags & _IFF_RUNNING:
                return
            time.sleep(0.02)


def _interface(address: str) -> str:
    packed = ipaddress.ip_address(address).packed
    if len(packed) == 16:
        for row in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if row[0] == packed.hex():
                return row[-1]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                if reply[20:24] == packed:
                    return name
    raise RuntimeError(
        f"{address}, which leads to the rendezvous, is not the first address of any network "
        "interface. Name the interface to use in UCX_NET_DEVICES"
    )


class Connections:
    """The TCP sockets of one UCC context.

    UCC closes a connection by spinning until the peer answers, and an idle or frozen peer never
    does. Only a failed socket ends that. UCX does not hand its sockets out, so they are marked
    through its settings, with a random timeout of weeks that is too long to have any other effect.
    """

    def __init__(self) -> None:
        self._mark = 2**30 + secrets.randbelow(2**30 - 2)
        self.settings = {"UCX_TCP_USER_TIMEOUT": f"{self._mark}ms"}

    def have_unsent_data(self) -> bool:
        for sock in self._sockets():
            with contextlib.suppress(OSError):
                if any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4))):
                    return True
        return False

    def cut(self) -> None:
        for sock in self._sockets():
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _sockets(self) -> Iterator[socket.socket]:
        for name in os.listdir("/proc/self/fd"):
            if not self._is_marked(int(name)):
                continue
            # UCX may close the number meanwhile, so it is a duplicate that is checked and used.
            with contextlib.suppress(OSError):
                duplicate = os.dup(int(name))
                if not self._is_marked(duplicate):
                    os.close(duplicate)
                    continue
                with socket.socket(
                    type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=duplicate
                ) as sock:
                    yield sock

    def _is_marked(self, fd: int) -> bool:
        # Not through a socket object, which may change the mode of a socket that is not ours.
        value, size = ffi.new("unsigned *"), ffi.new("unsigned *", 4)
        failed = libc.getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, value, size)
        return not failed and abs(value[0] - self._mark) <= 1  # UCX rounds it.
