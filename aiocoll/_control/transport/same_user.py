"""Gives the secret of a rendezvous that has no token to processes of the same user.

It goes over a Unix socket, on which the kernel tells each side who the other is. On Linux that is
an abstract one, which needs no file system and can be reached from wherever loopback can.
"""

import asyncio
import contextlib
import errno
import hashlib
import os
import socket
import struct
import sys
from pathlib import Path

from aiocoll._control.transport import network
from aiocoll._control.transport.address import Address
from aiocoll._core import forking, reactor
from aiocoll._core.errors import RendezvousError
from aiocoll._core.folders import user_folder

# Elsewhere the socket lies in a folder that only this user can enter, which is check enough.
_ABSTRACT = sys.platform == "linux"
_REQUEST, _REFUSAL = b"aiocoll secret?", b"no"
_MAX_BYTES = 64
_REQUEST_TIMEOUT = 10.0
_BUSY_PAUSE = 0.01
_CREDENTIALS = struct.Struct("iII")
_UNMAPPED_UID = 65534


class OtherUserError(RendezvousError):
    """The rendezvous runs as another user."""


def serve(address: Address, secret: bytes, held: contextlib.ExitStack) -> None:
    """Hand out ``secret`` for the rendezvous at ``address``, until ``held`` is closed."""
    name, loop = _name(address), reactor.loop()
    answers: set[asyncio.Task[None]] = set()

    def accept() -> None:
        with contextlib.suppress(OSError):
            answers.add(answer := loop.create_task(_answer(sock.accept()[0], secret)))
            answer.add_done_callback(answers.remove)

    if not _ABSTRACT:
        Path(name).unlink(missing_ok=True)
        held.callback(Path(name).unlink, missing_ok=True)
    sock = socket.create_server(name, family=socket.AF_UNIX, backlog=network.BACKLOG)
    held.enter_context(sock).setblocking(False)
    forking.descriptors.add(sock.fileno())
    held.callback(forking.descriptors.remove, sock.fileno())
    loop.add_reader(sock, accept)
    held.callback(loop.remove_reader, sock)


async def _answer(sock: socket.socket, secret: bytes) -> None:
    with sock, contextlib.suppress(OSError):
        _prepare(sock)
        async with asyncio.timeout(_REQUEST_TIMEOUT):
            request, stranger = await _receive(sock)
        _send(sock, secret if request == _REQUEST and stranger is None else _REFUSAL)


async def fetch(address: Address) -> bytes | None:
    """Return the secret of the rendezvous at ``address``, or ``None`` if none is handed out.

    Raises:
        OtherUserError: The rendezvous is not this user's.
    """
    if address.host and not network.is_loopback(address.host):
        return None
    with socket.socket(socket.AF_UNIX) as sock:
        try:
            _prepare(sock)
            while (code := sock.connect_ex(_name(address))) == errno.EAGAIN:
                await asyncio.sleep(_BUSY_PAUSE)
            if code:
                return None
            _send(sock, _REQUEST)
            answer, stranger = await _receive(sock)
        except (FileNotFoundError, ConnectionError):
            return None
    if answer == _REFUSAL or (answer and stranger is not None):
        who = "" if stranger is None else f" (uid {stranger})"
        raise OtherUserError(
            f"the rendezvous belongs to another user{who}, and without a token only that user can "
            "join. Choose another address, or give every rank and the rendezvous the same "
            "AIOCOLL_TOKEN or token="
        )
    return answer or None


def _name(address: Address) -> str:
    identity: tuple[object, int] = (address.host, address.port)
    if address.path:
        # A socket can have several paths, and one path can mean different sockets in containers.
        found = os.stat(address.path)
        identity = (found.st_dev, found.st_ino)
    name = "secret-" + hashlib.blake2b(repr(identity).encode(), digest_size=12).hexdigest()
    return f"\0aiocoll-{name}" if _ABSTRACT else os.path.join(user_folder(), name)


def _prepare(sock: socket.socket) -> None:
    sock.setblocking(False)
    if _ABSTRACT:
        # Not SO_PEERCRED, to which some versions of gVisor reply with the asker's own credentials.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)


def _send(sock: socket.socket, data: bytes) -> None:
    own = _CREDENTIALS.pack(os.getpid(), os.geteuid(), os.getegid())
    sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_CREDENTIALS, own)] if _ABSTRACT else [])


async def _receive(sock: socket.socket) -> tuple[bytes, int | None]:
    """Return a message, and its sender's uid if that is another user."""
    readable = asyncio.Event()
    reactor.loop().add_reader(sock, readable.set)
    try:
        await readable.wait()
    finally:
        reactor.loop().remove_reader(sock)
    # There is room for the credentials alone, so no descriptor can be pushed on this process.
    room = socket.CMSG_SPACE(_CREDENTIALS.size) if _ABSTRACT else 0
    data, extras, _, _ = sock.recvmsg(_MAX_BYTES, room)
    if not _ABSTRACT:
        return data, None
    for _, kind, value in extras:
        if kind == socket.SCM_CREDENTIALS:
            pid, uid, _ = _CREDENTIALS.unpack(value)
            return data, None if _is_this_user(pid, uid) else uid
    return b"", None


def _is_this_user(pid: int, uid: int) -> bool:
    if uid != os.geteuid():
        return False
    if uid != _UNMAPPED_UID:
        return True
    # A user namespace shows all the users that it does not map as this one.
    with contextlib.suppress(OSError):
        if Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]:
            return True
    with contextlib.suppress(OSError):
        if pid:
            os.kill(pid, 0)  # Sends nothing, and fails for another user's process.
            return True
    return False
