"""The TCP sockets of a UCX worker. UCX does not hand them out, so they are found by address."""

import ipaddress
import os
import re
import termios
import threading
import time
from collections.abc import Iterable
from typing import TypeAlias

from aiocoll.backend import filter_socket, open_descriptors, socket_ends

from ._abi import ffi, libc

Address: TypeAlias = tuple[str, int]

# In a worker's address: a device, which is an IP address or a mark for loopback; the checksum of
# "tcp"; attributes, in one of two formats; and a port. Random bytes come before it and may look
# like its start, so matches must be able to overlap. UCX 1.20 sets one more flag in the first byte.
_LISTENER = re.compile(
    rb"(?=(?:[\x00\x02](?:\x02(.{4})|\x0a(.{16}))|[\x01\x03]([\x02\x0a]).{8,16})"
    rb"\xcf\x19(?:.{16}|.{8})[\x02\x82](..))",
    re.DOTALL,
)
_LOOPBACK = {b"\x02": "127.0.0.1", b"\x0a": "::1"}

# Classic BPF, from <linux/filter.h>.
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000
_LAST_WORD_OF_SOURCE = {4: _IP_HEADER + 12, 6: _IP_HEADER + 20}
_ADMIT, _DROP = (_RETURN, 0, 0, 2**32 - 1), (_RETURN, 0, 0, 0)


def _possible_listeners(worker_address: bytes) -> set[Address]:
    return {
        (_LOOPBACK.get(loopback) or str(ipaddress.ip_address(v4 or v6)), int.from_bytes(port))
        for v4, v6, loopback, port in _LISTENER.findall(worker_address)
    }


class Listeners:
    """Keeps strangers from a worker's ports. At first, nobody is admitted.

    UCX accepts connections until the process has no descriptors left, and writes to any address
    that a connection names. So the kernel is told to drop their packets. A connection keeps the
    rule under which it was accepted.
    """

    def __init__(self, worker_address: bytes) -> None:
        addresses = _possible_listeners(worker_address)
        self._fds: dict[Address, int] = {}
        for fd in reversed(open_descriptors()):
            if len(self._fds) == len(addresses):
                break
            local, remote = socket_ends(fd)
            if local and local in addresses and remote is None:
                self._fds[local] = fd
        self.addresses = list(self._fds)
        self.admit(())

    def admit(self, ips: Iterable[str]) -> None:
        """From now on, only these hosts can connect."""
        sources = {ipaddress.ip_address(ip) for ip in ips}
        for address, fd in self._fds.items():
            if socket_ends(fd)[0] != address:
                continue  # UCX closes a listener whose `accept` fails.
            version = ipaddress.ip_address(address[0]).version
            rules = [(_LOAD_WORD, 0, 0, _LAST_WORD_OF_SOURCE[version])]
            for source in sources:
                rules += [(_JUMP_IF_EQUAL, 0, 1, int(source) % 2**32), _ADMIT]
            # The kernel refuses a filter for many hundreds of hosts, and then all must get in.
            if not filter_socket(fd, [*rules, _DROP]):
                filter_socket(fd, [_ADMIT])


class _ConnectionIndex:
    """The process's connections, by each of their ends. One listing serves many groups."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken = float("-inf")
        self._fds: dict[Address, list[int]] = {}

    def connections(self, ends: Iterable[Address], since: float) -> list[int]:
        with self._lock:
            if self._taken <= since:
                self._taken, self._fds = time.monotonic(), {}
                for fd in open_descriptors():
                    for end in _ends(fd):
                        self._fds.setdefault(end, []).append(fd)
            return [fd for end in ends for fd in self._fds.get(end, ())]


_index = _ConnectionIndex()
os.register_at_fork(after_in_child=lambda: _ConnectionIndex.__init__(_index))


def have_unsent_data(listeners: frozenset[Address], since: float) -> bool:
    """Whether a connection to one of a group's ``listeners`` has. None is newer than ``since``."""
    count = ffi.new("int *")
    return any(
        not libc.ioctl(fd, termios.TIOCOUTQ, count) and count[0] and listeners & _ends(fd)
        for fd in _index.connections(listeners, since)
    )


def _ends(fd: int) -> set[Address]:
    local, remote = socket_ends(fd)
    return {local, remote} if local and remote else set()
