"""Runs a rendezvous on a socket: inside a rank 0, or as a program of its own."""

import asyncio
import errno
import os
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

from aiocoll._control.rendezvous.locations import Location, fill_in_ips, locate
from aiocoll._control.rendezvous.state import Rendezvous
from aiocoll._control.rendezvous.waitlist import Reply
from aiocoll._control.transport import messages as msg
from aiocoll._control.transport import network, same_user
from aiocoll._control.transport.address import Address, parse_address
from aiocoll._control.transport.keys import Keys, derive, from_secret, new_secret
from aiocoll._control.transport.sockets import Listener, Options
from aiocoll._core import reactor
from aiocoll._core.errors import RendezvousError
from aiocoll._core.limits import MAX_RENDEZVOUS_MESSAGE_BYTES

HEARTBEAT_TIMEOUT = 10.0
_FLUSH_TIMEOUT = 0.5

_servers: dict[Address, "RendezvousServer"] = {}
os.register_at_fork(after_in_child=_servers.clear)


def host(location: Location, keys: Keys | None) -> "RendezvousServer | None":
    """Take a share in this process's rendezvous there; ``None`` if another has the address."""
    server = _servers.get(location.address)
    try:
        with ExitStack() as held:
            if server is None and (bound := location.bind(held)):
                server = RendezvousServer(location, bound, keys, held)
                _servers[server.address] = server
    except OSError as error:
        # A host that is dying may free its port before its socket for the secret.
        if error.errno != errno.EADDRINUSE:
            raise
    if server is None or server.keys != keys:
        return None
    server.shares += 1
    return server


class RendezvousServer:
    """A rendezvous and its socket, which serve for as long as anyone has a share in them."""

    def __init__(
        self, location: Location, bound: socket.socket, keys: Keys | None, held: ExitStack
    ) -> None:
        here, own = Address.of(bound), keys
        # Beyond loopback, a listener takes a token or AIOCOLL_INSECURE=1.
        if keys is None and (here.path or network.is_loopback(here.host)):
            own = from_secret(new_secret())
            same_user.serve(here, own.secret, held)
        self._listener = Listener(bound, Options(HEARTBEAT_TIMEOUT, own))
        self._held = held.pop_all()
        self.address = here if location.address.scheme == "tcp" else location.address
        self.keys = keys
        self.shares = 0
        self.location = location
        # An IP address is still the same host's after a reboot, which an identity is not.
        anywhere = network.is_wildcard(here.host)
        self._state = Rendezvous(network.host_identity() if anywhere else here.host.encode())
        # A peer hangs up once it has its last answer; until then that may still be in flight.
        self._answered: set[bytes] = set()
        self._flushed = asyncio.Event()
        self._flushed.set()
        self._listener.start(self._on_frame, self._on_down)

    async def release(self) -> None:
        """Give a share back. The last one frees the address."""
        try:
            if self.shares == 1:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_FLUSH_TIMEOUT):
                        await self._flushed.wait()
        finally:
            self.shares -= 1
            if not self.shares:
                del _servers[self.address]
                self._held.close()
                await self._listener.close()

    def _on_frame(self, peer: bytes, frame: bytes) -> None:
        if len(frame) > MAX_RENDEZVOUS_MESSAGE_BYTES:
            return
        if message := msg.decode(frame):
            self._send(self._state.receive(peer, message))
        elif msg.other_version(frame) is not None:
            self._listener.send(peer, msg.HEADER)

    def _send(self, replies: list[Reply]) -> None:
        for peers, reply in replies:
            if isinstance(reply, msg.Roster):
                fill_in_ips(reply, [self._outward(peers)])
            elif isinstance(reply, msg.Recruits):
                reply.outward = self._outward([*peers, *self._state.waitlist.reserved[peers[0]]])
            encoded = msg.encode(reply)
            reached = [each for each in peers if self._listener.send(each, encoded)]
            if reached and not isinstance(reply, msg.Waiting | msg.Joiners | msg.Recruits):
                self._answered.update(reached)
                self._flushed.clear()

    def _outward(self, peers: list[bytes]) -> str:
        """The address by which any of these called from another host; else an empty string."""
        own = self._listener.address.host
        ips = map(self._listener.reached_at, peers) if network.is_wildcard(own) else [own]
        return network.first_outward(ips)

    def _on_down(self, peer: bytes) -> None:
        self._send(self._state.disconnected(peer))
        self._answered.discard(peer)
        if not self._answered:
            self._flushed.set()


def serve_rendezvous(
    address: str, on_ready: Callable[[str], None], token: str | None = None
) -> None:
    """Run a rendezvous until ``KeyboardInterrupt``, which is raised once the address is free.

    ``on_ready`` is called on this thread with the address to give to ranks.
    """
    asked = parse_address(address)
    server = reactor.spawn(_start(asked, token)).result()
    try:
        where = server.address
        if network.is_wildcard(where.host):  # That means nothing on another host.
            names = network.outward_ips() if network.is_wildcard(asked.host) else [asked.host]
            where = Address("tcp", names[0], where.port) if names else where
        on_ready(str(where))
        threading.Event().wait()
    finally:
        reactor.spawn(server.release()).result()


async def _start(address: Address, token: str | None) -> RendezvousServer:
    try:
        keys = await derive(token)
        location = await locate(address, keys is not None)
        # A rank that looks for the rendezvous holds a file's lock for a moment.
        for _ in range(5):
            if (server := host(location, keys)) is not None:
                return server
            await asyncio.sleep(0.01)
        raise RendezvousError("it is in use. Stop the program that has it, or choose another")
    except (OSError, RendezvousError) as error:
        raise RendezvousError(f"cannot run a rendezvous at {address}: {error}") from None
