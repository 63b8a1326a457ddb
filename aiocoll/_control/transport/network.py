"""Facts about this host, and the one place that decides where it may listen."""

import asyncio
import contextlib
import fcntl
import functools
import hashlib
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable

from aiocoll._core.errors import RendezvousError
from aiocoll._core.limits import MAX_RANKS
from aiocoll._core.threads import run_alone

LOOPBACK = "127.0.0.1"
ANYWHERE = "0.0.0.0"
BACKLOG = 4096
_SIOCGIFADDR = 0x8915


class UnreachableError(RendezvousError):
    """A host name does not resolve, or there is no route to its address. That may change."""


def host_identity() -> bytes:
    """Equal in two processes exactly when one can reach the other's abstract Unix sockets."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            machine = f"{file.read()} {os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        machine = socket.gethostname()
    return hashlib.blake2b(f"{machine} {os.geteuid()}".encode(), digest_size=8).digest()


@functools.lru_cache(maxsize=64)
def needs_lookup(host: str) -> bool:
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return False
    return host != "localhost"


async def resolve(host: str) -> str:
    """Return the IP address of a host; IPv4 if it has one, so that all ranks pick the same."""
    if not needs_lookup(host):
        return LOOPBACK if host == "localhost" else host
    # Not the loop's executor, whose threads would hold up the exit behind a slow resolver.
    lookup = run_alone(
        lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM), "aiocoll-resolver"
    )
    try:
        entries = await asyncio.wrap_future(lookup)
    except (OSError, UnicodeError) as error:
        raise UnreachableError(f"the host name {host!r} does not resolve ({error})") from None
    return str(min(entries, key=lambda e: (e[0] != socket.AF_INET, e[4]))[4][0])


def plain(ip: str) -> str:
    """Return the IPv4 address that an IPv6 one stands for, if it stands for one."""
    return ip.removeprefix("::ffff:") if "." in ip else ip


@functools.lru_cache(maxsize=MAX_RANKS)  # Each join asks about every address in its roster.
def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(plain(ip)).is_loopback


def is_wildcard(ip: str) -> bool:
    return ip in (ANYWHERE, "::")


def first_outward(ips: Iterable[str]) -> str:
    """Return the first of these that other hosts could call, or an empty string."""
    return next((ip for ip in ips if ip and not is_wildcard(ip) and not is_loopback(ip)), "")


def names_a_host(host: str) -> bool:
    """Whether this is a name that other hosts may resolve differently."""
    if not needs_lookup(host):
        return False
    labels = host.rstrip(".").split(".")
    return "localhost" not in (labels[0], labels[-1]) and not host.startswith("ip6-")


def outward_ips() -> list[str]:
    """Return this host's IPv4 addresses beyond loopback, that of the default route first."""
    if sys.platform != "linux":
        return []
    default: set[str] = set()
    with contextlib.suppress(OSError), open("/proc/net/route") as routes:
        default = {row[0] for row in map(str.split, routes) if row[1] == "00000000"}
    ips = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for _, name in sorted(socket.if_nameindex(), key=lambda each: each[1] not in default):
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                ips.append(socket.inet_ntoa(reply[20:24]))
    return [ip for ip in ips if not is_loopback(ip)]


def route_to(ip: str) -> str:
    """Return this host's address on the route to ``ip``. No packet is sent."""
    with socket.socket(family_of(ip), socket.SOCK_DGRAM) as sock:
        sock.connect((ip, 9))
        local: str = sock.getsockname()[0]
    return LOOPBACK if is_loopback(local) else plain(local)


def may_be_public(has_token: bool) -> bool:
    return has_token or os.environ.get("AIOCOLL_INSECURE", "").strip() == "1"


def check_private(ip: str, has_token: bool) -> None:
    """Refuse an address that other hosts could reach, unless there is a token or a waiver."""
    if not is_loopback(ip) and not may_be_public(has_token):
        raise RendezvousError(
            f"{ip} is not a loopback address, and without a token anyone who reaches it could "
            "join. Give every rank the same secret in AIOCOLL_TOKEN or token=, or set "
            "AIOCOLL_INSECURE=1 on a network that you trust"
        )


def listen_tcp(ip: str, port: int = 0) -> socket.socket:
    """Return a socket for a ``Listener``, which applies ``check_private`` to it."""
    both = ip == "::" and socket.has_dualstack_ipv6()
    sock = socket.create_server(
        (ip, port), family=family_of(ip), backlog=BACKLOG, dualstack_ipv6=both
    )
    sock.setblocking(False)
    return sock


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET
