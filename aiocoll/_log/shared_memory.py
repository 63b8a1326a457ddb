"""Gives every rank the same memory.

It is an anonymous file, handed over an abstract socket. Neither has a name in any file system, so
nothing outlives the ranks, and the size of /dev/shm does not matter.
"""

import os
import secrets
import select
import socket
import struct
import threading
from contextlib import suppress

from aiocoll import _native
from aiocoll._core.cpus import count_cores
from aiocoll.backend import Context

_HANDOVER_SECONDS = 60


class SharedMemory:
    """The memory of a group on one host. All its ranks make this together, and may block."""

    def __init__(self, context: Context) -> None:
        self.cores = count_cores(context.exchange)
        fd, self.salt = _share(context, _native.segment_bytes(context.world_size))
        self.file = os.fdopen(fd, "rb", buffering=0)

    def close(self) -> None:
        self.file.close()


def _share(context: Context, size: int) -> tuple[int, int]:
    """Return a descriptor of ``size`` zeroed bytes, and a random number, both common to all."""
    if context.rank == 0:
        fd = _native.anonymous_file()
        try:
            # Backed now, so that running out of memory is an error here and not a SIGBUS later.
            os.posix_fallocate(fd, 0, size)
            name = _offer(context, fd)
        except BaseException:
            os.close(fd)
            raise
    else:
        name, password = context.exchange(b"")[0].split(b" ")
        fd = _fetch(name, password)
        try:
            context.exchange(b"")
        except BaseException:
            os.close(fd)
            raise
    return fd, int(name[-16:], 16)


def _offer(context: Context, fd: int) -> bytes:
    name = b"\0aiocoll-" + secrets.token_hex(16).encode()
    if context.world_size == 1:
        return name
    # Any user can see the name, and some versions of gVisor take every caller for this user.
    password = secrets.token_hex(16).encode()
    # Shutting the listener down would wake its thread on Linux, but fails under gVisor.
    stop, stopped = socket.socketpair()
    with stop, stopped, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name)
        listener.listen(context.world_size)
        server = threading.Thread(
            target=_serve, args=(listener, stopped, fd, password), daemon=True
        )
        server.start()
        try:
            context.exchange(name + b" " + password)
            context.exchange(b"")
        finally:
            stop.send(b"s")
            server.join()
    return name


def _serve(listener: socket.socket, stopped: socket.socket, fd: int, password: bytes) -> None:
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    poller.register(stopped, select.POLLIN)
    while stopped.fileno() not in dict(poller.poll()):
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        with connection, suppress(OSError):
            connection.settimeout(_HANDOVER_SECONDS)
            if _is_same_user(connection) and secrets.compare_digest(connection.recv(64), password):
                socket.send_fds(connection, [b"m"], [fd])


def _fetch(name: bytes, password: bytes) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(name)
        connection.settimeout(_HANDOVER_SECONDS)
        if not _is_same_user(connection):
            raise PermissionError("rank 0 runs as another user")
        connection.sendall(password)
        _, fds, _, _ = socket.recv_fds(connection, 1, 1)
    if not fds:
        raise ConnectionError("rank 0 did not hand over the shared memory")
    return fds[0]


def _is_same_user(connection: socket.socket) -> bool:
    layout = struct.Struct("iII")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    _, uid, _ = layout.unpack(credentials)
    return bool(uid == os.geteuid())
