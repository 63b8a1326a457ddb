"""How a rendezvous is hosted at, and found through, each kind of address."""

import contextlib
import errno
import fcntl
import os
import socket
import stat
from collections.abc import Sequence
from typing import Protocol

from aiocoll._control.transport import forking, network
from aiocoll._control.transport.address import Address, parse_address
from aiocoll._control.transport.messages import Column, Roster
from aiocoll._core.errors import RendezvousError, name_ranks


class Endpoint(Protocol):
    """A resolved address, at which a rendezvous can be hosted or found."""

    address: Address  # With any name resolved, so that two spellings of it are equal.
    # Where a rank that meets here listens, once ``find`` has succeeded. On the host of a
    # rendezvous that listens on every interface it is a wildcard, which ``settle`` replaces.
    local_ip: str
    elsewhere: bool  # Whether ``bind`` found that the address is another host's.

    def bind(self) -> socket.socket | None:
        """Return a listening socket, or ``None`` if someone else has the address."""

    def unlink(self) -> None:
        """Remove what ``bind`` left in the file system."""

    def find(self) -> Address | None:
        """Return where to connect, or ``None`` if that is not known yet."""


async def locate(address: Address, has_token: bool) -> Endpoint:
    if address.scheme == "ipc":
        return _IpcEndpoint(address)
    if address.scheme == "file":
        return _FileEndpoint(address, has_token)
    ip = network.plain(await network.resolve(address.host))
    network.check_private(ip, has_token)
    bound = ip
    if network.is_wildcard(ip):
        ip = network.LOOPBACK if ip == network.ANYWHERE else "::1"
    elif network.is_loopback(ip) and network.names_a_host(address.host):
        # Debian, for one, gives a host's own name a loopback address; others know it by another.
        bound = (
            ("::" if ":" in ip else network.ANYWHERE) if network.may_be_public(has_token) else ip
        )
    try:
        return _TcpEndpoint(Address("tcp", bound, address.port), ip)
    except OSError as error:
        raise network.UnreachableError(f"there is no route to {ip} ({error.strerror})") from None


def settle(roster: Roster, reached_at: Sequence[str | None]) -> Roster:
    """Give the ranks that listen everywhere the address by which other hosts reached theirs."""
    outward = next((ip for ip in reached_at if ip and not network.is_loopback(ip)), None)
    places = {
        network.ANYWHERE.encode(): (outward or network.LOOPBACK).encode(),
        b"::": (outward or "::1").encode(),
    }
    roster.ips = Column.pack(places.get(ip, ip) for ip in roster.ips.unpack())
    return roster


def check_reachable(roster: Roster) -> None:
    """Refuse a group in which some ranks could never be called by the others."""
    try:
        private = [network.is_loopback(ip.decode()) for ip in roster.ips.values]
    except ValueError:
        raise RendezvousError("a rank gave something other than an IP address") from None
    if all(private) or not any(private):
        return
    places = list(zip(roster.ips.index, roster.hosts.index, strict=True))
    outside = {host for ip, host in places if not private[ip]}
    hidden = [r for r, (ip, host) in enumerate(places) if private[ip] and outside != {host}]
    if hidden:
        raise RendezvousError(
            f"{name_ranks(hidden)} joined through loopback, where ranks on other hosts cannot "
            "call. Give every rank an address of the rendezvous that all hosts can reach"
        )


class _TcpEndpoint:
    """A host and a port."""

    def __init__(self, address: Address, ip: str) -> None:
        self.address = address
        self.local_ip = address.host if network.is_wildcard(address.host) else network.route_to(ip)
        self.elsewhere = False
        self._target = Address("tcp", ip, address.port)

    def bind(self) -> socket.socket | None:
        try:
            return network.listen_tcp(self.address.host, self.address.port)
        except OSError as error:
            self.elsewhere = error.errno == errno.EADDRNOTAVAIL
            if error.errno != errno.EADDRINUSE and not self.elsewhere:
                raise
            return None

    def unlink(self) -> None:
        """A port leaves nothing behind."""

    def find(self) -> Address:
        return self._target


class _IpcEndpoint:
    """A Unix socket. It is bound here, because libzmq would take the path from a live owner."""

    elsewhere = False

    def __init__(self, address: Address) -> None:
        self.address = address
        self.local_ip = network.LOOPBACK

    def bind(self) -> socket.socket | None:
        path = self.address.path
        # Under the lock, two hosts cannot both find the socket stale and replace each other's.
        directory = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            if not _try_lock(directory, fcntl.LOCK_EX) or not self._clear():
                return None
            with contextlib.ExitStack() as undo:
                sock = undo.enter_context(socket.socket(socket.AF_UNIX))
                sock.bind(path)
                os.chmod(path, 0o600)  # Nobody can connect before listen().
                sock.listen(network.BACKLOG)
                sock.setblocking(False)
                self._identity = os.stat(path)
                undo.pop_all()
            return sock
        finally:
            _unlock_and_close(directory)

    def unlink(self) -> None:
        _remove(self.address.path, self._identity)

    def find(self) -> Address:
        return self.address

    def _clear(self) -> bool:
        """Remove a stale socket, and say whether the path is free."""
        path = self.address.path
        with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            if not stat.S_ISSOCK(os.stat(path).st_mode):
                raise RendezvousError(f"{path} exists and is not a socket. Choose another path")
            probe.setblocking(False)
            if probe.connect_ex(path) not in (errno.ECONNREFUSED, errno.ENOENT):
                return False
            os.unlink(path)
        return True


class _FileEndpoint:
    """A file in which the host writes its addresses. It keeps it locked, or the file is stale.

    There is a line for each address, loopback first, then one that identifies the host.
    """

    elsewhere = False

    def __init__(self, address: Address, has_token: bool) -> None:
        self.address = address
        self.local_ip = network.LOOPBACK
        self._has_token = has_token
        self._attempts = 0

    def bind(self) -> socket.socket | None:
        path = self.address.path
        with contextlib.ExitStack() as undo:
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            undo.callback(_unlock_and_close, fd)
            # The last host may have removed the file between the open and the lock.
            if not _try_lock(fd, fcntl.LOCK_EX) or not _is_at(path, os.fstat(fd)):
                return None
            os.ftruncate(fd, 0)
            outward = network.outward_ips() if network.may_be_public(self._has_token) else []
            ip = network.ANYWHERE if outward else network.LOOPBACK
            sock = undo.enter_context(network.listen_tcp(ip))
            port = sock.getsockname()[1]
            lines = [str(Address("tcp", ip, port)) for ip in (network.LOOPBACK, *outward)]
            os.write(fd, "\n".join([*lines, f"host {network.host_identity().hex()}\n"]).encode())
            if outward:
                os.fsync(fd)  # A network file system would keep it from the other hosts.
            forking.descriptors[self] = fd
            undo.pop_all()
        return sock

    def unlink(self) -> None:
        fd = forking.descriptors.pop(self)
        _remove(self.address.path, os.fstat(fd))
        _unlock_and_close(fd)

    def find(self) -> Address | None:
        try:
            fd = os.open(self.address.path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            content = b"" if _try_lock(fd, fcntl.LOCK_SH) else os.read(fd, 65536)
        finally:
            _unlock_and_close(fd)
        try:
            *lines, last, rest = content.decode().split("\n")
            inward, *outward = published = [parse_address(line) for line in lines]
            if rest or not last.startswith("host ") or not network.is_loopback(inward.host):
                return None
            if last != f"host {network.host_identity().hex()}":
                return self._choose(outward)
        except ValueError:
            return None
        public = len(published) > 1 and network.may_be_public(self._has_token)
        self.local_ip = network.ANYWHERE if public else network.LOOPBACK
        return inward

    def _choose(self, published: list[Address]) -> Address | None:
        """Take the addresses of another host in turn, as only some may be reachable."""
        if not published:
            raise RendezvousError(
                "the rendezvous is on another host, or another user's, and listens on loopback "
                "only, because it has no token or no IPv4 address. Give every rank the same "
                "AIOCOLL_TOKEN"
            )
        network.check_private(published[0].host, self._has_token)
        # Container bridges have the same address on every host.
        own = network.outward_ips()
        candidates = [each for each in published if each.host not in own] or published
        address = candidates[self._attempts % len(candidates)]
        self._attempts += 1
        try:
            self.local_ip = network.route_to(address.host)
        except OSError:
            return None
        network.check_private(self.local_ip, self._has_token)
        return address


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _unlock_and_close(fd: int) -> None:
    # Closing alone would leave the lock with a child that was forked meanwhile.
    with contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_UN)
    os.close(fd)


def _is_at(path: str, identity: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), identity)
    except FileNotFoundError:
        return False


def _remove(path: str, identity: os.stat_result) -> None:
    with contextlib.suppress(OSError):
        if _is_at(path, identity):
            os.unlink(path)
