"""Addresses that no other job has, for a rendezvous that nobody gave an address."""

import hashlib
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aiocoll._control.transport import network
from aiocoll._control.transport.address import Address
from aiocoll._core.errors import RendezvousError
from aiocoll._core.folders import socket_root, user_folder


def job_socket(*identity: object) -> Address:
    """A path for this job alone. The rendezvous removes its socket when it stops."""
    name = hashlib.blake2b(repr(identity).encode(), digest_size=12).hexdigest()
    return Address("ipc", path=os.path.join(user_folder(), name))


def socket_scope() -> str:
    """A string that is equal in processes that can meet at ``reserve_address(None)``."""
    mounts = ""
    with suppress(OSError):
        mounts = os.readlink("/proc/self/ns/mnt")
    return f"{network.host_identity().hex()} {mounts} {socket_root()}"


@contextmanager
def reserve_address(host: str | None) -> Iterator[str]:
    """A context manager that gives an address for `join`, and keeps it from other jobs.

    Args:
        host: A name or address of this host, for a TCP port there. None gives a Unix socket, or a
            loopback port if the user's folder for sockets is unfit.
    """
    address = None
    if host is None:
        with suppress(RendezvousError):  # The user's folder is unfit, so loopback must do.
            address = job_socket(secrets.token_hex(16))
    if address is not None:
        yield str(address)
        return
    host = host or network.LOOPBACK
    # While it is bound, the kernel gives the port to nobody, yet the rendezvous can listen.
    with socket.socket(network.family_of(host)) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield str(Address("tcp", host, holder.getsockname()[1]))
