"""The feature about a peer that is alive and answers the control plane, but not the engine."""

import os
import socket
import stat
from contextlib import ExitStack, suppress
from typing import Any, NoReturn
from unittest import mock

from aiocoll._backends import discovery
from aiocoll._core.errors import BackendError, PeerLostError
from aiocoll._log import shared_memory
from aiocoll.backend import Context, SharedMemoryBackend
from aiocoll.testing._conformance.reference import expect
from aiocoll.testing._conformance.seat import Seat


def unreachable_peer(seat: Seat) -> None:
    _at_the_join(seat)
    for count in 1, 100_000:
        _after_the_join(seat, count)


def _at_the_join(seat: Seat) -> None:
    def refuse(*_: object) -> NoReturn:
        raise ConnectionError("the suite has made this rank unreachable")

    seat.expecting(f"a join fails on every rank if no data gets to rank {seat.last} or from it")
    plugin = discovery.load(seat.backend)
    with ExitStack() as patches:
        ways: list[tuple[Any, str]] = [(plugin, "start"), (plugin, "launch")]
        if issubclass(plugin, SharedMemoryBackend):
            ways = [(shared_memory, "_fetch")]
        for owner, name in ways:
            if seat.rank == seat.last and hasattr(owner, name):
                patches.enter_context(mock.patch.object(owner, name, refuse))
        try:
            # For CUDA arrays, another backend may take over.
            with seat.join() as group:
                assert seat.arrays.device, "expected BackendError, got a group"
                seat.usable(group)
        except BackendError as error:
            expect("the last rank is named", f"rank {seat.last}" in str(error), True)
    seat.meet()


def _after_the_join(seat: Seat, count: int) -> None:
    """An engine that uses no TCP, or connects again, is right to succeed."""
    seat.expecting("a group joins")
    plugin, earlier = discovery.load(seat.backend), set[int]()
    construct: Any = plugin.__init__

    def note_sockets(engine: object, context: Context) -> None:
        context.exchange(b"")  # After this the control plane has all its connections.
        if not earlier:
            earlier.update(_sockets())
        construct(engine, context)

    with mock.patch.object(plugin, "__init__", note_sockets), seat.join() as group:
        seat.usable(group)
        seat.meet()
        if seat.rank == seat.last:
            for inode, fd in _sockets().items():
                if inode not in earlier:
                    _cut(fd)
        seat.meet()
        seat.expecting(
            f"a sum of {count} elements is right or raises, once rank {seat.last}'s connections "
            "are cut"
        )
        with suppress(BackendError, PeerLostError):
            seat.holds(group.allreduce(seat.full(1, count)).wait(), seat.n, count)
        seat.meet()


def _sockets() -> dict[int, int]:
    """This process's sockets: a descriptor for each inode."""
    found = {}
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(fd)).st_mode):
                found[status.st_ino] = fd
    return found


def _cut(fd: int) -> None:
    """Shut the socket down if it is a TCP connection."""
    with suppress(OSError), socket.socket(fileno=os.dup(fd)) as sock:
        if sock.family in (socket.AF_INET, socket.AF_INET6) and sock.getpeername():
            sock.shutdown(socket.SHUT_RDWR)
