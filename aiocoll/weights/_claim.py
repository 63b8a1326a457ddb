"""How a publisher's rank 0 keeps its name, and learns that a successor has taken it."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable

from aiocoll.weights._connections import Connections
from aiocoll.weights._tasks import race

_log = logging.getLogger("aiocoll")

# A rendezvous that only restarts is back sooner, and is worth no warning.
_WARNING_SECONDS = 2.0


class Claim:
    """A publisher's hold on its name at the rendezvous.

    Without that it cannot tell a rendezvous that is down from one that has given the name away. Its
    replicas can, so it goes on serving them, and ends when one of them finds a successor there.
    """

    def __init__(self, title: str, connections: Connections) -> None:
        self.id = secrets.token_hex(8)
        """Tells this publisher from its successors."""
        self._title, self._connections = title, connections
        self._lost, self._taken = asyncio.Event(), asyncio.Event()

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
                await race(self._connections.reclaim(), self._raise_when_taken())
            finally:
                timer.cancel()
            self._lost.clear()

    async def watch(self, find_publisher: Callable[[], Awaitable[str | None]]) -> None:
        """Have one replica look for a successor, whenever the name is not held."""
        while True:
            await self._lost.wait()
            if await find_publisher() not in (None, self.id):
                self._taken.set()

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
