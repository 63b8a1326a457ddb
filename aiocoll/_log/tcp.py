"""What the kernel can tell of the way to another host: by open connections, or by a probe."""

import contextlib
import errno
import re
import select
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from aiocoll._control.transport import network
from aiocoll._control.transport.silence import queue_allowance
from aiocoll._core.descriptors import ip_and_port, read_socket

# Of Linux's tcp_info: state, retransmits, probes, unacked, last_ack_recv, rtt, rttvar,
# bytes_acked, bytes_received and notsent_bytes.
_INFO = struct.Struct("=BxBB20xI28xI8xII44xQQ8xI")
_SYN_SENT, _CLOSE = 2, 7
_SO_PEERNAME = 28
_NAME_BYTES = 28  # Of sockaddr_in6.
# These say that this process could not try, and nothing about the path.
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EADDRINUSE)
_MOST_ATTEMPTS = 8
_LOWEST_PICKED_BY_DEFAULT = 32768

_probing: set[int] = set()


class Route(NamedTuple):
    """Two IP addresses. An empty ``source`` is the system's choice."""

    source: str
    target: str


class Connection(NamedTuple):
    route: Route
    state: int
    carried: int
    """The bytes that have arrived, in both directions."""
    waits: bool
    """Whether it has something that the other end has yet to acknowledge."""
    retries: int
    """How often in a row it has sent again, with no answer."""
    silence: float
    """Seconds since the last acknowledgement."""
    allowance: float
    """Seconds that an answer may take because of queues."""

    @property
    def opening(self) -> bool:
        return self.state == _SYN_SENT

    @property
    def failed(self) -> bool:
        """Whether it was reset, or has timed out."""
        return self.state == _CLOSE


def own_addresses() -> list[str]:
    """The addresses by which an engine on another host could call this one."""
    found = network.outward_ips()
    with contextlib.suppress(OSError):
        for row in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if row[3] == "00":  # Neither loopback nor link-local.
                found.append(socket.inet_ntop(socket.AF_INET6, bytes.fromhex(row[0])))
    return found


def connections() -> dict[int, Connection]:
    """This process's TCP connections that may be an engine's, by descriptor. Only Linux tells.

    The system picks both ports of those. One with a lower port is to or from some other service,
    whose troubles say nothing about the group.
    """
    lowest = _lowest_picked_port()
    return {fd: each for fd in _descriptors() if (each := _connection(fd, lowest)) is not None}


def _lowest_picked_port() -> int:
    with contextlib.suppress(OSError):
        here = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
        return min(here, _LOWEST_PICKED_BY_DEFAULT)  # Another host may have the default.
    return 0


def _descriptors() -> Iterator[int]:
    """Every number that may be open, since a listing would give the GIL up for each."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if size := re.search(rb"FDSize:\s*(\d+)", Path("/proc/self/status").read_bytes()):
                yield from (fd for fd in range(int(size[1])) if fd not in _probing)


def _connection(fd: int, lowest_port: int) -> Connection | None:
    info = read_socket("getsockopt", _INFO.size, fd, socket.IPPROTO_TCP, socket.TCP_INFO)
    if len(info) < _INFO.size:
        return None
    name = read_socket("getsockname", _NAME_BYTES, fd)
    # getpeername would not tell of a connection that is opening or has failed. This refuses a
    # buffer that is longer than the name.
    peer = read_socket("getsockopt", len(name), fd, socket.SOL_SOCKET, _SO_PEERNAME)
    here, there = ip_and_port(name), ip_and_port(peer)
    state, retransmits, probes, unacked, silence, rtt, spread, *counts = _INFO.unpack(info)
    acked, received, unsent = counts
    # Sandboxes such as gVisor leave the counts at zero.
    if here is None or there is None or not (acked or received or unacked):
        return None
    if min(here[1], there[1]) < lowest_port:
        return None
    return Connection(
        Route(network.plain(here[0]), network.plain(there[0])),
        state,
        carried=acked + received,
        waits=unacked + unsent > 0,
        retries=max(retransmits, probes),
        silence=silence / 1e3,
        allowance=queue_allowance(rtt, spread),
    )


class Probes:
    """Attempts to connect over one route. The other host's kernel answers, so no GIL is needed.

    An answer shows that the route works in both directions. The first attempts stay open until
    one comes, since the queue of a slow link may hold them for long.
    """

    def __init__(self, route: Route) -> None:
        self._route = route
        self._open: dict[int, socket.socket] = {}
        self._answers = {0}
        self._answered = False

    def send(self, port: int, listens: bool) -> None:
        """If something ``listens`` at the port, a refusal is a firewall's, and no answer."""
        source, target = self._route
        self._answers = {0} if listens else {0, errno.ECONNREFUSED}
        if len(self._open) == _MOST_ATTEMPTS:
            self._end(next(reversed(self._open)))
        try:
            with contextlib.ExitStack() as undo:
                sock = undo.enter_context(socket.socket(network.family_of(target)))
                sock.setblocking(False)
                if source:
                    sock.bind((source, 0))
                with contextlib.suppress(BlockingIOError):
                    sock.connect((target, port))
                undo.pop_all()
        except OSError as error:
            self._answered |= error.errno in (*self._answers, *_OUT_OF_RESOURCES)
        else:
            self._open[sock.fileno()] = sock
            _probing.add(sock.fileno())

    def answered(self) -> bool:
        """Whether any attempt has been answered since the last time that this said so."""
        poll = select.poll()
        for fd in self._open:
            poll.register(fd, select.POLLOUT)
        for fd, _ in poll.poll(0):
            code = self._open[fd].getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            # A reset can only follow a connection, which its listener did not like.
            self._answered |= code in (*self._answers, errno.ECONNRESET, errno.EPIPE)
            self._end(fd)
        answered, self._answered = self._answered, False
        if answered:
            self.close()
        return answered

    def close(self) -> None:
        for fd in list(self._open):
            self._end(fd)

    def _end(self, fd: int) -> None:
        _probing.discard(fd)
        self._open.pop(fd).close()
