"""Measures how long TCP peers have been silent while this process was running.

libzmq sends and answers heartbeats without the GIL, but times them by the clock: when a process is
resumed, it ends every connection whose last heartbeat was unanswered. It does not show the answers
either. So where the kernel says when a connection last received data, that takes its timer's place.
"""

import contextlib
import functools
import math
import socket
import struct
import sys
from collections.abc import Callable

# Of Linux's tcp_info: last_data_recv in milliseconds, and rtt and rttvar in microseconds.
_INFO = struct.Struct("=52xI12xII")
# A round trip that is longer has been in a queue, as on a slow link that is full of large arrays.
_QUEUED_SECONDS = 0.25
_ROUND_TRIPS = 3


def queue_allowance(rtt: int, rttvar: int) -> float:
    """How many seconds an answer may take on a connection that has to queue. Otherwise zero."""
    return _ROUND_TRIPS * (rtt + 4 * rttvar) / 1e6 if rtt >= _QUEUED_SECONDS * 1e6 else 0.0


@functools.cache
def is_measurable() -> bool:
    if sys.platform != "linux":
        return False
    with socket.socket() as fresh:
        return _since_data(fresh.fileno()) > 0  # Sandboxes such as gVisor leave the field at zero.


def _since_data(fd: int, limit: float = math.inf) -> float:
    """Less the time by which queues call for a longer ``limit``."""
    with contextlib.suppress(OSError, struct.error):  # libzmq may have closed it.
        # The flag keeps Python from changing the descriptor's mode.
        sock = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, fd)
        try:
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO.size)
        finally:
            sock.detach()
        since, rtt, rttvar = _INFO.unpack(info)
        return max(float(since) / 1000 - max(queue_allowance(rtt, rttvar) - limit, 0), 0)
    return 0.0


class SilenceMeter:
    """The silence of each connection of one socket.

    ``is_current`` says whether ``seconds`` reflects every connection that libzmq has closed so far.
    """

    def __init__(self, is_current: Callable[[], bool]) -> None:
        self.seconds: dict[int, float] = {}  # By descriptor.
        self._is_current = is_current

    def by_the_clock(self) -> float:
        """The longest silence now, with any time for which this process did not run."""
        return max(map(_since_data, self.seconds), default=0.0)

    def advance(self, step: float, limit: float) -> bool:
        """Count ``step`` seconds of running. End what has reached ``limit``, and say if any has."""
        ended = False
        for fd, before in list(self.seconds.items()):
            self.seconds[fd] = min(before + step, _since_data(fd, limit))
            if self.seconds[fd] >= limit:
                ended |= self._end(fd)
        return ended

    def _end(self, fd: int) -> bool:
        with (
            contextlib.suppress(OSError),
            socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as copy,
        ):
            # Asked after the copy is made, since the number may have gone to another socket.
            if self._is_current():
                del self.seconds[fd]
                copy.shutdown(socket.SHUT_RDWR)  # libzmq then reports it like any other end.
        return fd not in self.seconds
