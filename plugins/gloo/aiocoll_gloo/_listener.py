"""Lets only the group's ranks reach Gloo's listener, and closes it once they have.

Gloo accepts anyone, takes a guessable sequence number for proof of a rank, and aborts the process
when it runs out of descriptors or reads nonsense. So the numbers start from a secret, and the
kernel drops what does not begin with one.
"""

import ctypes
import os
import secrets
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from aiocoll.backend import Context, filter_socket

from ._addresses import Address
from ._objects import MOST_WORDS, WORD, address_of, members, read
from ._sockets import find_listener, has_descriptors_for, send_to

_LOOK_SECONDS, _SPARE_DESCRIPTORS = 0.1, 64
_LISTENER = "4gloo9transport3tcp8Listener"


def with_secret(device: Any, address: Address) -> Address:
    """Have the device count on from a random number, if its counter is recognised."""
    mark = address.sockaddr + struct.pack("q", -1)
    for listener in members(address_of(device), _LISTENER) if address.layout == "tcp" else ():
        words = read(listener, MOST_WORDS)
        before, found, _ = struct.pack(f"{MOST_WORDS}P", *words).partition(mark)
        # Only an unlocked mutex, which is all zeros, lies between its address and its counter.
        at = next((i for i in range(len(before + found) // WORD, MOST_WORDS) if words[i]), None)
        if at is not None and words[at] == address.first:
            # Counting must not carry into the upper half, which is what the filter looks at.
            first = (1 + secrets.randbits(30)) << 32 | secrets.randbits(31)
            ctypes.c_int64.from_address(listener + at * WORD).value = first
            return replace(address, first=first)
    return address


@contextmanager
def for_ranks_only(address: Address) -> Iterator[None]:
    """Accept no stranger in the block, and nobody after it. The connections need `admit_all`."""
    if address.layout == "uv":  # Its systems have no filters, and its listener is used again.
        yield
        return
    listener = find_listener(address.sockaddr)
    if os.environ.get("GLOO_DEVICE_TRANSPORT") != "TCP_TLS":  # That has a handshake of its own.
        _filter(listener, address)
    try:
        yield
    finally:
        _close(listener)


def admit_all(connections: Iterable[int]) -> None:
    """Take off the filter that accepted connections inherit."""
    for fd in connections if sys.platform == "linux" else ():
        filter_socket(fd, None)


@contextmanager
def released_if_interrupted(address: Address, context: Context) -> Iterator[None]:
    """Gloo waits for minutes for a dead rank to connect. So connect in each rank's place."""
    ended = threading.Event()

    def watch() -> None:
        while not context.interrupted.is_set():
            if ended.wait(_LOOK_SECONDS):
                return
        # Gloo keeps a descriptor for each, also for the ranks that it does not wait for.
        if has_descriptors_for(context.world_size + _SPARE_DESCRIPTORS):
            for peer in range(context.world_size):
                if peer != context.rank and not ended.is_set():
                    send_to(address.sockaddr, address.number(context.rank, peer))

    threading.Thread(target=watch, name="aiocoll-gloo-open", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _filter(listener: int, address: Address) -> None:
    """Drop all but SYNs and the ranks' numbers, so that no other connection gets established."""
    upper = 4 if sys.byteorder == "little" else 0
    (secret,) = struct.unpack_from("!I", struct.pack("q", address.first), upper)
    program = [  # Classic BPF over a TCP segment: operation, skip if true, skip if false, operand.
        (0x30, 0, 0, 13),  # Load the flags,
        (0x45, 6, 0, 0x02),  # and pass a SYN.
        (0x30, 0, 0, 12),  # Load the header's length,
        (0x54, 0, 0, 0xF0),
        (0x74, 0, 0, 2),  # in bytes,
        (0x07, 0, 0, 0),  # as the index.
        (0x40, 0, 0, upper),  # Load the number's upper half. Without data, this drops the segment.
        (0x15, 0, 1, secret),
        (0x06, 0, 0, 2**32 - 1),  # Pass.
        (0x06, 0, 0, 0),  # Drop.
    ]
    filter_socket(listener, program)  # Some sandboxes have no filters, and Gloo works without.


def _close(listener: int) -> None:
    """Gloo aborts if an ``accept`` fails, so the descriptor becomes a listener with no name."""
    # Not under TMPDIR, which may be too long for a socket. A listener that stays keeps its filter.
    with (
        suppress(OSError),
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX) as unreachable,
    ):
        unreachable.bind(f"{folder}/socket")
        unreachable.listen()
        unreachable.setblocking(False)
        os.dup2(unreachable.fileno(), listener, inheritable=False)
