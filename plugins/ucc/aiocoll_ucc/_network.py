"""Which ways UCX may send."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
import time
from pathlib import Path

from aiocoll.backend import Context

from ._abi import ffi, libc

_SIOCGIFFLAGS, _SIOCGIFADDR = 0x8913, 0x8915
_IFF_RUNNING = 0x40
_RUNNING_SECONDS = 2
_RDMA_PORTS, _RDMA_FILES = Path("/sys/class/infiniband"), Path("/dev/infiniband")
_MOST_DEVICES = 64  # UCX aborts on a longer list.
# With the first three, a peer can write to an array after its call has failed. With posix, it
# opens our memory as /proc/PID/fd/N, which is some other file by the time that a frozen peer wakes.
_UNSAFE = ("cma", "knem", "xpmem", "posix")
# But cma saves a copy, and can be held to reading. A peer that reads an array too late gets no
# token from its owner, and so fails. That has been seen to hold from UCX 1.22.
_READING_PEERS = {
    "UCX_TLS": "^knem,xpmem,posix",
    "UCX_PROTO_ENABLE": "y",
    "UCX_RNDV_SCHEME": "get_zcopy",
    "UCX_CMA_MEMORY_INVALIDATE": "y",
}
_IPC_SET = 1


def routes(context: Context, ucx_version: tuple[int, int]) -> dict[str, str]:
    """UCX's settings. Those that the user has made are kept, as far as is safe."""
    hosts = len(set(context.hosts))
    # Between hosts, the core itself moves the data that stays within one.
    chosen = {"UCX_TLS": _safe(os.environ.get("UCX_TLS", "all" if hosts == 1 else "^sm"))}
    can_read = hosts == 1 and context.gpu is None and ucx_version >= (1, 22)
    if can_read and not any(name in os.environ for name in _READING_PEERS):
        chosen |= _READING_PEERS
    if "UCX_NET_DEVICES" not in os.environ:
        chosen["UCX_NET_DEVICES"] = ",".join(default_devices(context))
        chosen["UCX_TCP_BRIDGE_ENABLE"] = os.environ.get("UCX_TCP_BRIDGE_ENABLE", "y")
        if hosts > 1 and ":" in context.address:
            chosen["UCX_TCP_AF_PRIO"] = os.environ.get("UCX_TCP_AF_PRIO", "inet6")
    return chosen


def tuning(context: Context) -> dict[str, str]:
    """Defaults for large transfers over TCP."""
    if len(set(context.hosts)) == 1:
        return {}
    # One system call for each message of an allreduce, and not one for each 8 KiB.
    chosen = {"UCX_TCP_TX_SEG_SIZE": "528K", "UCX_TCP_RX_SEG_SIZE": "528K"}
    if any(name in os.environ for name in chosen):  # They must suit each other.
        chosen = {}
    if context.gpu is None and not rdma_devices():
        # Calls have been matched, so asking whether the receiver is ready only costs time.
        chosen["UCX_RNDV_THRESH"] = "1025K"
    return chosen


def _safe(transports: str) -> str:
    names = transports.removeprefix("^").split(",")
    if transports.startswith("^") or names == ["all"]:
        excluded = [name for name in names if name not in ("all", *_UNSAFE)]
        return "^" + ",".join([*excluded, *_UNSAFE])
    names = ["sysv" if name in ("sm", "shm", "mm", "posix") else name for name in names]
    return ",".join(dict.fromkeys(name for name in names if name not in _UNSAFE))


def make_segments_private() -> None:
    """UCX lets the whole of the user's group write to its shared memory."""
    with contextlib.suppress(OSError):
        for row in map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines()[1:]):
            # UCX's have no key, and are marked for removal.
            if row[0] == "0" and row[2] == "1660" and int(row[4]) == os.getpid():
                owner = {"uid": int(row[7]), "gid": int(row[8]), "mode": 0o600}
                libc.shmctl(int(row[1]), _IPC_SET, ffi.new("struct shm_owner *", owner))


def default_devices(context: Context) -> list[str]:
    """The one interface for TCP, and then those for RDMA, which UCX prefers where they connect."""
    if len(set(context.hosts)) == 1:
        return ["lo"]
    return [_interface(context.address), *rdma_devices()][:_MOST_DEVICES]


def rdma_devices() -> list[str]:
    """The active ports that this process can open. A container also sees those that it cannot."""
    found = []
    for port in sorted(_RDMA_PORTS.glob("*/ports/*")):
        device = port.parent.parent
        files = [_RDMA_FILES / each.name for each in device.glob("device/infiniband_verbs/*")]
        with contextlib.suppress(OSError):
            active = (port / "state").read_text().split()[-1] == "ACTIVE"
            if active and any(os.access(each, os.R_OK | os.W_OK) for each in files):
                found.append(f"{device.name}:{port.name}")
    return found


def wait_until_running(interface: str) -> None:
    """UCX ignores a link until the kernel marks it as running, up to a second after it works."""
    request = struct.pack("256s", os.fsencode(interface))
    deadline = time.monotonic() + _RUNNING_SECONDS
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        while time.monotonic() < deadline:
            (flags,) = struct.unpack_from("H", fcntl.ioctl(sock, _SIOCGIFFLAGS, request), 16)
            if flags & _IFF_RUNNING:
                return
            time.sleep(0.02)


def _interface(address: str) -> str:
    packed = ipaddress.ip_address(address).packed
    if len(packed) == 16:
        for row in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if row[0] == packed.hex():
                return row[-1]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                if reply[20:24] == packed:
                    return name
    raise RuntimeError(
        f"{address}, which leads to the rendezvous, is not the first address of any network "
        "interface. Name the interface to use in UCX_NET_DEVICES"
    )
