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
from aiocoll.testing._conformance.suite_rank import SuiteRank


def unreachable_peer(me: SuiteRank) -> None:
    _at_the_join(me)
    for count in 1, 100_000:
        _after_the_join(me, count)


def _at_the_join(me: SuiteRank) -> None:
    def refuse(*_: object) -> NoReturn:
        raise ConnectionError("the suite has made this rank unreachable")

    me.expecting(f"a join fails on every rank if no data gets to rank {me.last} or from it")
    plugin = discovery.load(me.backend)
    with ExitStack() as patches:
        ways: list[tuple[Any, str]] = [(plugin, "start"), (plugin, "launch")]
        if issubclass(plugin, SharedMemoryBackend):
            ways = [(shared_memory, "_fetch")]
        for owner, name in ways:
            if me.rank == me.last and hasattr(owner, name):
                patches.enter_context(mock.patch.object(owner, name, refuse))
        try:
            # For CUDA arrays, another backend may take over.
            with me.join() as group:
                assert me.arrays.device, "expected BackendError, got a group"
                me.usable(group)
        except BackendError as error:
            expect("the last rank is named", f"rank {me.last}" in str(error), True)
    me.meet()


def _after_the_join(me: SuiteRank, count: int) -> None:
    """An engine that uses no TCP, or connects again, is right to succeed."""
    me.expecting("a group joins")
    plugin, earlier = discovery.load(me.backend), set[int]()
    construct: Any = plugin.__init__

    def note_sockets(engine: object, context: Context) -> None:
        context.exchange(b"")  # After this the control plane has all its connections.
        if not earlier:
            earlier.update(_sockets())
        construct(engine, context)

    with mock.patch.object(plugin, "__init__", note_sockets), me.join() as group:
        me.usable(group)
        me.meet()
        if me.rank == me.last:
            for inode, fd in _sockets().items():
                if inode not in earlier:
                    _cut(fd)
        me.meet()
        me.expecting(
            f"a sum of {count} elements is right or raises, once rank {me.last}'s connections "
            "are cut"
        )
        with suppress(BackendError, PeerLostError):
            me.holds(group.allreduce(me.full(1, count)).wait(), me.n, count)
        me.meet()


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
