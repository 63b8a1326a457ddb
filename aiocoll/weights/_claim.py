"""How a publisher's rank 0 keeps its name, and learns that a successor has taken it."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiocoll.weights._connections import Connections
from aiocoll.weights._delivery import Replica
from aiocoll.weights._tasks import race

_log = logging.getLogger("aiocoll")

# A rendezvous that only restarts is back sooner, and is worth no warning.
_WARNING_SECONDS = 2.0
# How long a version waits for anyone to reach the host of the rendezvous.
_PROBE_SECONDS = 5.0


class Claim:
    """A publisher's hold on its name at the rendezvous.

    Without that it cannot tell a rendezvous that is down from one that has given the name away. Its
    replicas can, so it goes on serving them, and ends when one of them finds a successor there.
    A successor would go unseen if the whole side were cut off, so a version is then held back.
    """

    def __init__(self, title: str, connections: Connections) -> None:
        self.id = secrets.token_hex(8)
        """Tells this publisher from its successors."""
        self._title, self._connections = title, connections
        self._lost, self._taken = asyncio.Event(), asyncio.Event()
        self._probing, self._reached = asyncio.Event(), asyncio.Event()

    @property
    def is_held(self) -> bool:
        return not self._lost.is_set()

    async def keep(self, accept: Callable[[], Awaitable[None]]) -> None:
        """Run ``accept`` whenever the name is held. Raises when a successor has it."""
        while True:
            await race(accept(), self._connections.wait_name_lost())
            self._taken.clear()
            self._lost.set()
            timer = asyncio.get_running_loop().call_later(_WARNING_SECONDS, self._warn)
            try:
                await race(
                    self._connections.reclaim(),
                    self._raise_when_taken(),
                    self._probe_on_demand(self._connections.probe),
                )
            finally:
                timer.cancel()
            self._lost.clear()
            self._reached.set()

    async def watch(self, replica: Replica) -> None:
        """Have one replica look at the rendezvous, whenever the name is not held."""
        await race(self._search(replica), self._probe_on_demand(replica.probe))

    async def may_publish(self, version: int, timeout: float) -> bool:
        """Whether the name is held, or else a successor would be seen. If not, it warns."""
        if self.is_held:
            return True
        self._reached.clear()
        self._probing.set()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(timeout, _PROBE_SECONDS)):
                    return await self._reached.wait()
        finally:
            self._probing.clear()
        _log.warning(
            "%s gave version %d to no subscriber: neither it nor they can reach the host of the "
            "rendezvous at %s, so a successor may have its name",
            self._title,
            version,
            self._connections.address,
        )
        return False

    async def _search(self, replica: Replica) -> None:
        while True:
            await self._lost.wait()
            if await replica.find_publisher() not in (None, self.id):
                self._taken.set()

    async def _probe_on_demand(self, probe: Callable[[], Awaitable[bool]]) -> None:
        while True:
            await self._probing.wait()
            if await probe():
                self._probing.clear()
                self._reached.set()

    async def _raise_when_taken(self) -> None:
        await self._taken.wait()
        raise self._connections.second_publisher()

    def _warn(self) -> None:
        _log.warning(
            "%s has lost the rendezvous at %s. It keeps its subscribers, but no other can connect "
            "until that is back",
            self._title,
            self._connections.address,
        )
