"""Asking a rendezvous, or a rank, and waiting for its answers."""

import asyncio
import time
from functools import partial

from aiocoll._control.rendezvous.locations import Location
from aiocoll._control.rendezvous.server import HEARTBEAT_TIMEOUT
from aiocoll._control.transport import greeting, network, same_user
from aiocoll._control.transport import messages as msg
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.keys import Keys, from_secret
from aiocoll._control.transport.sockets import Dialer, Options
from aiocoll._core.errors import RendezvousError


class ClientConnection:
    """One connection, read as a stream. Without ``keys``, it first asks for those of this user."""

    def __init__(self, location: Location, keys: Keys | None) -> None:
        self.location = location
        self.keys = keys
        self.heartbeat_timeout = HEARTBEAT_TIMEOUT
        self.answered = False
        self.refusal: str | None = None  # Why the other end would not have this token or user.
        # Frames, and whether the connection has come up or gone down.
        self._inbox: asyncio.Queue[bytes | bool] = asyncio.Queue()
        self._dialer: Dialer | None = None
        self._fetch: asyncio.Task[bytes | None] | None = None

    async def connect(self, patience: float = HEARTBEAT_TIMEOUT) -> bool:
        """Say whether the other end was reached, and accepted the handshake."""
        if (address := self.location.find()) is None:
            return False
        token_keys = self.keys
        if token_keys is None and not await self._get_keys(address):
            return False
        # Without keys, it is called only by one who trusts whatever answers.
        if self.keys is not None or network.may_be_public(has_token=False):
            silent_at = time.monotonic() + 0.9 * patience
            put, options = self._inbox.put_nowait, Options(self.heartbeat_timeout, self.keys)
            on_down, on_up = partial(put, False), partial(put, True)
            self._dialer = Dialer(address, options, patience, put, on_down, on_up)
            if await self._inbox.get() is not False:
                return True
            if not self._dialer.reached or time.monotonic() >= silent_at:
                return False
        self.refusal = await greeting.explain(address, token_keys)
        return False

    def send(self, message: msg.Message) -> None:
        assert self._dialer is not None
        self._dialer.send(msg.encode(message))

    async def ask(self, message: msg.Message) -> msg.Message | None:
        """Connect if need be, send, and `receive`."""
        if self._dialer is None and not await self.connect():
            return None
        self.send(message)
        return await self.receive()

    async def receive(self) -> msg.Message | None:
        """Return the next message, or ``None`` if the other end has gone or talks nonsense."""
        if not isinstance(frame := await self._inbox.get(), bytes):
            return None
        if (version := msg.other_version(frame)) is not None:
            raise RendezvousError(
                f"the rendezvous speaks protocol version {version} and this rank speaks "
                f"{msg.VERSION}. Install the same version of aiocoll everywhere"
            )
        message = msg.decode(frame)
        self.answered |= message is not None
        return message

    async def ended(self) -> None:
        """Wait until either end has hung up, and ignore what comes until then."""
        while await self.receive():
            pass

    def hang_up(self) -> None:
        """Also wakes whoever waits for an answer."""
        if self._fetch is not None:
            self._fetch.cancel()
        if self._dialer is not None:
            self._dialer.close()
        self._inbox.put_nowait(False)

    async def _get_keys(self, address: Address) -> bool:
        """Take the secret of the rendezvous, if it hands one out. Say whether to go on."""
        self._fetch = asyncio.create_task(same_user.fetch(address))
        await asyncio.wait([self._fetch])
        if not self._inbox.empty():  # It was hung up on meanwhile.
            return False
        try:
            if secret := self._fetch.result():
                self.keys = from_secret(secret)
        except same_user.OtherUserError as error:
            self.refusal = str(error)
        return self.refusal is None
