"""How a rendezvous is hosted at, and found through, each kind of address."""

import contextlib
import errno
import fcntl
import os
import socket
import stat
from collections.abc import Iterator, Sequence

from aiocoll._control.transport import network
from aiocoll._control.transport.address import Address, parse_address
from aiocoll._control.transport.messages import Column, Roster
from aiocoll._core import forking
from aiocoll._core.errors import RendezvousError, name_ranks


class Location:
    """A resolved address to connect to. At each kind below, a rendezvous can be hosted."""

    # Where a rank that meets here listens, once ``find`` has succeeded. On the host of a
    # rendezvous that listens on every interface it is a wildcard, until ``fill_in_ips``.
    local_ip = network.LOOPBACK
    elsewhere = False  # Whether ``bind`` found that the address is another host's.

    def __init__(self, address: Address, has_token: bool = False) -> None:
        self.address = address  # With any name resolved, so that two spellings of it are equal.
        self._has_token = has_token

    def bind(self, held: contextlib.ExitStack) -> socket.socket | None:
        """Return a listening socket, or ``None`` if someone else has the address.

        Closing ``held`` removes what it left in the file system.
        """
        raise NotImplementedError

    def find(self) -> Address | None:
        """Return where to connect, or ``None`` if that is not known yet."""
        return self.address


async def locate(address: Address, has_token: bool) -> Location:
    if address.scheme != "tcp":
        return (_IpcLocation if address.scheme == "ipc" else _FileLocation)(address, has_token)
    return _TcpLocation(address, has_token, network.plain(await network.resolve(address.host)))


def fill_in_ips(roster: Roster, reached_at: Sequence[str]) -> None:
    """Give the ranks that listen everywhere the address by which other hosts reached theirs."""
    outward = network.first_outward(reached_at)
    places = {
        network.ANYWHERE.encode(): (outward or network.LOOPBACK).encode(),
        b"::": (outward or "::1").encode(),
    }
    roster.ips = Column.pack(places.get(ip, ip) for ip in roster.ips.unpack())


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


class _TcpLocation(Location):
    """A port of the host that has this ``ip``."""

    def __init__(self, address: Address, has_token: bool, ip: str) -> None:
        network.check_private(ip, has_token)
        bound = ip
        # Debian, for one, gives a host's own name a loopback address; others know it by another.
        is_own_name = network.is_loopback(ip) and network.names_a_host(address.host)
        if is_own_name and network.may_be_public(has_token):
            bound = "::" if ":" in ip else network.ANYWHERE
        elif network.is_wildcard(ip):
            ip = "::1" if ":" in ip else network.LOOPBACK
        super().__init__(Address("tcp", bound, address.port), has_token)
        self._target = Address("tcp", ip, address.port)
        try:
            self.local_ip = bound if network.is_wildcard(bound) else network.route_to(ip)
        except OSError as error:
            message = f"there is no route to {ip} ({error.strerror})"
            raise network.UnreachableError(message) from None

    def bind(self, held: contextlib.ExitStack) -> socket.socket | None:
        try:
            return held.enter_context(network.listen_tcp(self.address.host, self.address.port))
        except OSError as error:
            self.elsewhere = error.errno == errno.EADDRNOTAVAIL
            if error.errno != errno.EADDRINUSE and not self.elsewhere:
                raise
            return None

    def find(self) -> Address:
        return self._target


class _IpcLocation(Location):
    """A Unix socket. It is bound here, because libzmq would take the path from a live owner."""

    def bind(self, held: contextlib.ExitStack) -> socket.socket | None:
        path = self.address.path
        # Under the lock, two hosts cannot both find the socket stale and replace each other's.
        with _lockable(os.path.dirname(path), os.O_RDONLY) as directory:
            if not _try_lock(directory, fcntl.LOCK_EX) or not self._clear():
                return None
            sock = held.enter_context(socket.socket(socket.AF_UNIX))
            sock.bind(path)
            held.callback(_remove, path, os.stat(path))
            os.chmod(path, 0o600)  # Nobody can connect before listen().
            sock.listen(network.BACKLOG)
        sock.setblocking(False)
        return sock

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


class _FileLocation(Location):
    """A file in which the host writes its addresses. It keeps it locked, or the file is stale.

    There is a line for each address, loopback first, then one that identifies the host.
    """

    _attempts = 0

    def bind(self, held: contextlib.ExitStack) -> socket.socket | None:
        path = self.address.path
        fd = held.enter_context(_lockable(path, os.O_RDWR | os.O_CREAT))
        # The last host may have removed the file between the open and the lock.
        if not _try_lock(fd, fcntl.LOCK_EX) or not _is_at(path, os.fstat(fd)):
            return None
        forking.descriptors.add(fd)
        held.callback(forking.descriptors.remove, fd)
        held.callback(_remove, path, os.fstat(fd))
        os.ftruncate(fd, 0)
        outward = network.outward_ips() if network.may_be_public(self._has_token) else []
        ip = network.ANYWHERE if outward else network.LOOPBACK
        sock = held.enter_context(network.listen_tcp(ip))
        port = sock.getsockname()[1]
        lines = [str(Address("tcp", ip, port)) for ip in (network.LOOPBACK, *outward)]
        os.write(fd, "\n".join([*lines, f"host {network.host_identity().hex()}\n"]).encode())
        if outward:
            os.fsync(fd)  # A network file system would keep it from the other hosts.
        return sock

    def find(self) -> Address | None:
        try:
            with _lockable(self.address.path, os.O_RDONLY | os.O_NONBLOCK) as fd:
                content = b"" if _try_lock(fd, fcntl.LOCK_SH) else os.read(fd, 65536)
            *lines, last, rest = content.decode().split("\n")
            inward, *outward = published = [parse_address(line) for line in lines]
            if rest or not last.startswith("host ") or not network.is_loopback(inward.host):
                return None
            if last != f"host {network.host_identity().hex()}":
                return self._choose(outward)
        except (FileNotFoundError, ValueError):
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


@contextlib.contextmanager
def _lockable(path: str, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o600)
    try:
        yield fd
    finally:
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
