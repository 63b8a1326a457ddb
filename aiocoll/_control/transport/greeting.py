"""Finds out why a call to a rendezvous fails, which libzmq does not tell the caller."""

import asyncio
import os
import socket
from collections.abc import Callable

from aiocoll._control.transport import network, same_user
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.keys import Keys

# The start of a ZMTP 3 greeting. It makes the other side name its security mechanism, and stops
# short of naming ours, at which that side might hang up first.
_OPENING = b"\xff" + bytes(8) + b"\x7f\x03"
_MECHANISM = slice(12, 32)
_TIMEOUT = 1.0
_ADVICE = (
    "Give every rank and the rendezvous the same AIOCOLL_TOKEN or token=, and give jobs with "
    "different tokens different addresses"
)


async def explain(address: Address, keys: Keys | None) -> str | None:
    """Say why a rendezvous will not admit this process; ``None`` if nothing shows that."""
    try:
        async with asyncio.timeout(_TIMEOUT):
            mechanism = await _mechanism(address)
            secret = await same_user.fetch(address) if mechanism == b"CURVE" else None
    except same_user.OtherUserError as error:
        return str(error)
    except OSError as error:
        if isinstance(error, PermissionError) and address.path:
            return "permission denied: the socket belongs to another user. Choose another path"
        return None
    if keys is not None and (mechanism == b"NULL" or secret):
        return f"this rank has a token, and the rendezvous has none. {_ADVICE}"
    if mechanism == b"NULL" and not network.may_be_public(has_token=False):
        return (
            "the rendezvous has no token, and does not show that it is this user's: it runs with "
            f"AIOCOLL_INSECURE=1, or is of an older version of aiocoll. {_ADVICE}"
        )
    if mechanism != b"CURVE" or secret:
        return None
    if keys is None:
        return f"the rendezvous requires a token, and this rank has none. {_ADVICE}"
    return f"the rendezvous has a different token from this rank's. {_ADVICE}"


async def describe_silence(address: Address) -> str:
    """Say what happens to a connection to an address at which no rendezvous has answered."""
    accepted = asyncio.Event()
    try:
        async with asyncio.timeout(_TIMEOUT):
            if await _mechanism(address, accepted.set):
                return f"{address} accepts connections, but its process did not answer in time"
            return f"another program listens at {address}"
    except OSError as error:
        if accepted.is_set() and not error.errno:
            return f"the process that listens at {address} says nothing, and may be frozen"
        what = os.strerror(error.errno).lower() if error.errno else "no reply"
        return f"{what} at {address}"


async def _mechanism(address: Address, on_accepted: Callable[[], None] = lambda: None) -> bytes:
    loop = asyncio.get_running_loop()
    family = socket.AF_UNIX if address.path else network.family_of(address.host)
    greeting = b""
    with socket.socket(family) as sock:
        sock.setblocking(False)
        await loop.sock_connect(sock, address.socket_name)
        on_accepted()
        await loop.sock_sendall(sock, _OPENING)
        while len(greeting) < _MECHANISM.stop and (more := await loop.sock_recv(sock, 64)):
            greeting += more
    return greeting[_MECHANISM].rstrip(b"\0") if greeting.startswith(_OPENING[:1]) else b""
