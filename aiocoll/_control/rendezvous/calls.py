"""Asking a rendezvous, or a rank, and waiting for its answers."""

import asyncio
import time
from typing import Literal

from aiocoll._control.rendezvous import server
from aiocoll._control.transport import greeting, network, same_user
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.keys import Keys, from_secret
from aiocoll._control.transport.messages import (
    VERSION,
    Message,
    ProtocolError,
    VersionError,
    decode,
    encode,
)
from aiocoll._control.transport.sockets import Dialer, Options
from aiocoll._core.errors import RendezvousError


class Call:
    """One connection to a listener, read as a stream. ``connect`` opens it."""

    def __init__(self, address: Address, patience: float, keys: Keys | None) -> None:
        self.address = address
        self.keys = keys
        self._patience = patience
        self._inbox: asyncio.Queue[bytes | Literal["up", "down"]] = asyncio.Queue()
        self._dialer: Dialer | None = None
        self._rebuffed = False

    async def connect(self) -> bool:
        """Say whether the listener was reached, and accepted the handshake."""
        silent_at = time.monotonic() + 0.9 * self._patience
        put = self._inbox.put_nowait
        options = Options(server.HEARTBEAT_TIMEOUT, keys=self.keys)
        self._dialer = Dialer(
            self.address, options, self._patience, put, lambda: put("down"), lambda: put("up")
        )
        if await self._inbox.get() != "down":
            return True
        self._rebuffed = self._dialer.reached and time.monotonic() < silent_at
        return False

    def send(self, frame: bytes) -> None:
        assert self._dialer is not None
        self._dialer.send(frame)

    async def ask(self, message: Message) -> Message | None:
        self.send(encode(message))
        return await self.receive()

    def hang_up(self) -> None:
        """Also wakes whoever waits for an answer."""
        if self._dialer is not None:
            self._dialer.close()
        self._inbox.put_nowait("down")

    async def receive(self) -> Message | None:
        """Return the next message, or ``None`` if the other end has gone or talks nonsense."""
        frame = await self._inbox.get()
        try:
            return decode(frame) if isinstance(frame, bytes) else None
        except VersionError as error:
            raise RendezvousError(
                f"the rendezvous speaks protocol version {error.version} and this rank speaks "
                f"{VERSION}. Install the same version of aiocoll everywhere"
            ) from None
        except ProtocolError:
            return None


class RendezvousCall(Call):
    """A call to a rendezvous. Without a token, ``connect`` first gets ``keys`` from it."""

    def __init__(self, address: Address, patience: float, keys: Keys | None) -> None:
        super().__init__(address, patience, keys)
        self._token_keys = keys
        self._refusal: str | None = None
        self._fetch: asyncio.Task[bytes | None] | None = None

    async def connect(self) -> bool:
        if self.keys is None:
            self._fetch = fetch = asyncio.create_task(same_user.fetch(self.address))
            await asyncio.wait([fetch])
            if not self._inbox.empty():  # It was hung up on meanwhile.
                return False
            try:
                secret = fetch.result()
            except same_user.OtherUserError as error:
                self._refusal = str(error)
                return False
            if secret is not None:
                self.keys = from_secret(secret)
            elif not network.may_be_public(has_token=False):
                self._rebuffed = True
                return False
        return await super().connect()

    async def refusal(self) -> str | None:
        """After ``connect`` has failed: why, if it is because of the token or the user."""
        if self._rebuffed:
            return await greeting.explain(self.address, self._token_keys)
        return self._refusal

    def hang_up(self) -> None:
        if self._fetch is not None:
            self._fetch.cancel()
        super().hang_up()
