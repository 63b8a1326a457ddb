"""The groups through which a party reaches other parties."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from typing import Any

import aiocoll
from aiocoll import Future, Group, lowlevel
from aiocoll.lowlevel import unlogged
from aiocoll.weights._side import Side
from aiocoll.weights._tasks import race

_log = logging.getLogger("aiocoll")

# Long enough for every rank to load its backend on a busy host.
JOIN_SECONDS = 60.0
# A party that dies or freezes during a first contact holds the others up for at most this long.
_CONTACT_SECONDS = 5.0
# The rendezvous takes 10 s to give a silent publisher's name away, so the publisher knows first.
_CLAIM_HEARTBEAT_SECONDS = 5.0
# For so long after that, it may be the publisher's own last claim that holds the name.
_FORGOTTEN_SECONDS = 10.0
_RETRY_SECONDS = 0.1
_SEARCH_PAUSE_SECONDS = 0.5
_NAME_BYTES = 200
# A group that carries no arrays takes the backend that is always there.
_FOR_OBJECTS = "zmq"


class Connections:
    """Joins groups at the publisher's address, and keeps track of them until they have ended.

    A rank's death breaks its groups, so each group has the ranks of only two parties.
    """

    def __init__(
        self, name: str, address: str, token: str | None, backend: str | Mapping[str, str]
    ) -> None:
        for what, text in ("name", name), ("address", address):
            if not isinstance(text, str):
                raise TypeError(f"{what} must be a str, not {type(text).__name__}")
        if not 0 < len(name.encode()) <= _NAME_BYTES:
            raise ValueError(f"name must have from 1 to {_NAME_BYTES} bytes")
        self.name, self.address, self.backend = name, address, backend
        self._token = token
        self._claim: Group | None = None
        self._open: set[Group] = set()
        self._closing: set[Future[None]] = set()

    def new_name(self, kind: str) -> str:
        return f"{self.name}/{kind}-{secrets.token_hex(8)}"

    async def claim(self) -> None:
        """Become the name's one publisher, and host the rendezvous unless another program does."""
        try:
            await self._take_name()
        except lowlevel.RankTakenError:
            raise self.second_publisher() from None

    async def wait_name_lost(self) -> None:
        assert self._claim is not None
        await lowlevel.wait_name_lost(self._claim)

    async def reclaim(self) -> None:
        """Take the name again, however long the rendezvous is away, unless a successor has it."""
        self.release(self._claim)
        forgotten_at = time.monotonic() + _FORGOTTEN_SECONDS
        while True:
            try:
                return await self._take_name()
            except aiocoll.CollectiveError as error:
                if isinstance(error, lowlevel.RankTakenError) and time.monotonic() > forgotten_at:
                    raise self.second_publisher() from None
                _log.info("publisher %r cannot take its name again yet: %s", self.name, error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _take_name(self) -> None:
        self._claim = await aiocoll.join(
            f"{self.name}/publisher",
            rank="auto",
            world_size=1,
            address=self.address,
            token=self._token,
            backend=self.backend,
            join_timeout=JOIN_SECONDS,
            heartbeat_timeout=_CLAIM_HEARTBEAT_SECONDS,
        )
        self._open.add(self._claim)

    async def check_access(self, side: Side) -> None:
        """Have a party's ranks meet at the address, so that one's bad token fails that party."""
        groups = []

        async def join() -> None:
            name = f"{self.name}/check"
            groups.append(await self._join(name, side.rank, side.size, JOIN_SECONDS, _FOR_OBJECTS))

        await side.together(join)
        self.release(*groups)

    def second_publisher(self) -> aiocoll.RendezvousError:
        return aiocoll.RendezvousError(
            f"another live publisher of {self.name!r} is at {self.address}. Stop it first, or "
            "choose another name"
        )

    async def meet(self, rank: int) -> Group | None:
        """A group of the publisher, as rank 0, and one subscriber, if they meet in time."""
        try:
            async with asyncio.timeout(_CONTACT_SECONDS):
                return await self._join(f"{self.name}/contact", rank, 2, math.inf, _FOR_OBJECTS)
        except TimeoutError:
            return None

    async def find_publisher(self) -> str | None:
        """The id of the publisher that has the name now, if one answers in time."""
        contact = None
        try:
            with suppress(aiocoll.CollectiveError):
                if contact := await self.meet(1):
                    unlogged(contact.send_object(None, 0))
                    found: str = await unlogged(contact.recv_object(0, timeout=_CONTACT_SECONDS))
                    return found
        finally:
            self.release(contact)
        await asyncio.sleep(_SEARCH_PAUSE_SECONDS)
        return None

    async def join(self, name: str, rank: int, size: int, timeout: float = JOIN_SECONDS) -> Group:
        return await self._join(name, rank, size, timeout, self.backend)

    def release(self, *groups: Group | None) -> None:
        """Abort groups."""
        for group in groups:
            if group is not None and group in self._open:
                self._open.remove(group)
                group.abort()
                self._closing.add(ended := group.close())
                ended.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        self.release(*self._open)
        for ended in self._closing.copy():
            await ended

    async def _join(
        self, name: str, rank: int, size: int, timeout: float, backend: str | Mapping[str, str]
    ) -> Group:
        group = await lowlevel.join_as_guest(
            name,
            rank=rank,
            world_size=size,
            address=self.address,
            token=self._token,
            backend=backend,
            join_timeout=timeout,
        )
        self._open.add(group)
        return group


async def unless_lost(group: Group | None, work: Awaitable[Any]) -> None:
    """Await work, but raise as soon as the group loses a rank."""

    async def lost(watched: Group) -> None:
        await unlogged(watched.wait_lost())
        raise aiocoll.PeerLostError("the other party left while the two were connecting")

    await (work if group is None else race(work, lost(group)))
