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
from contextlib import ExitStack, suppress

from aiocoll import _native
from aiocoll._core.cpus import count_cores
from aiocoll.backend import Context

_HANDOVER_SECONDS = 60
_NAME = b"\0aiocoll-"
_SECRET_BYTES = 32


class SharedMemory:
    """The memory of the ranks of one host. They all make this together, and may block.

    The lowest hands it out until `close`, which must wait until every rank has it.
    """

    def __init__(self, context: Context) -> None:
        # A name, which any user can see, and then a password: some versions of gVisor take every
        # caller for this user.
        secret = secrets.token_hex(_SECRET_BYTES).encode() if context.rank == 0 else b""

        def exchange(own: bytes) -> list[bytes]:
            nonlocal secret
            first, *others = context.exchange(secret + own)
            secret = first[: 2 * _SECRET_BYTES]
            return [first[len(secret) :], *others]

        with ExitStack() as undo:
            if context.rank == 0:
                self.fd = _native.anonymous_file()
                undo.callback(os.close, self.fd)
                # Backed now, so that running out of memory is an error here and not a SIGBUS later.
                os.posix_fallocate(self.fd, 0, _native.segment_bytes(context.world_size))
                if context.world_size > 1:
                    _hand_out(secret, self.fd, undo)
            self.cores = count_cores(exchange)
            if context.rank != 0:
                self.fd = _fetch(secret)
                undo.callback(os.close, self.fd)
            self.salt = int(secret[:16], 16)
            self._held = undo.pop_all()

    def close(self) -> None:
        self._held.close()


def _hand_out(secret: bytes, fd: int, until: ExitStack) -> None:
    # Shutting the listener down would wake its thread on Linux, but fails under gVisor.
    stop, stopped = map(until.enter_context, socket.socketpair())
    listener = until.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(_NAME + secret[:_SECRET_BYTES])
    listener.listen(socket.SOMAXCONN)
    server = threading.Thread(target=_serve, args=(listener, stopped, fd, secret), daemon=True)
    server.start()
    until.callback(server.join)
    until.callback(stop.send, b"s")


def _serve(listener: socket.socket, stopped: socket.socket, fd: int, secret: bytes) -> None:
    def is_ready(sock: socket.socket) -> bool:
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        poller.register(stopped, select.POLLIN)
        return stopped.fileno() not in dict(poller.poll())

    with suppress(OSError):
        while is_ready(listener):
            with listener.accept()[0] as caller, suppress(OSError):
                shown = caller.recv(len(secret)) if _is_ours(caller) and is_ready(caller) else b""
                if secrets.compare_digest(shown, secret):
                    socket.send_fds(caller, [b"m"], [fd])


def _fetch(secret: bytes) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_NAME + secret[:_SECRET_BYTES])
        connection.settimeout(_HANDOVER_SECONDS)
        if not _is_ours(connection):
            raise PermissionError("the host's lowest rank runs as another user")
        connection.sendall(secret)
        _, fds, _, _ = socket.recv_fds(connection, 1, 1)
    if not fds:
        raise ConnectionError("the host's lowest rank did not hand over the shared memory")
    return fds[0]


def _is_ours(connection: socket.socket) -> bool:
    """Whether its other end runs as this user."""
    layout = struct.Struct("iII")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    _, uid, _ = layout.unpack(credentials)
    return bool(uid == os.geteuid())
