"""Keeps groups listed at the rendezvous, for ``aiocoll status``."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from aiocoll._control.rendezvous.client_connection import ClientConnection
from aiocoll._control.transport.messages import Register, Unregister
from aiocoll._core.errors import RendezvousError

_log = logging.getLogger("aiocoll")

_HANDOVER_DELAY = 0.1


class Listing:
    """Any number of groups, listed over one connection. ``attempts`` gives those to try."""

    def __init__(self, attempts: Callable[[], AsyncGenerator[ClientConnection]]) -> None:
        self._attempts = attempts
        self._entries: dict[str, Register] = {}
        self._connection: ClientConnection | None = None
        self._task: asyncio.Task[None] | None = None

    def add(self, entry: Register) -> None:
        self._entries[entry.roster.id] = entry
        if self._task is None or self._task.done():
            # If a hub has just gone, most likely every rank is closing.
            self._task = asyncio.create_task(self._keep(_HANDOVER_DELAY if entry.gone else 0))
        elif self._connection is not None:
            self._connection.send(entry)

    def resend(self, group_id: str) -> None:
        if self._connection is not None:
            self._connection.send(self._entries[group_id])

    async def remove(self, group_id: str) -> None:
        del self._entries[group_id]
        if self._entries:
            if self._connection is not None:
                self._connection.send(Unregister(group_id))
        elif (task := self._task) is not None:
            self._task = self._connection = None
            task.cancel()
            await asyncio.wait([task])

    async def _keep(self, delay: float) -> None:
        if delay:
            await asyncio.sleep(delay)
        try:
            async with aclosing(self._attempts()) as attempts:
                async for connection in attempts:
                    if await connection.connect():
                        self._connection = connection
                        for entry in self._entries.values():
                            connection.send(entry)
                        await connection.ended()
                        self._connection = None
        except (OSError, RendezvousError) as error:
            self._connection = None
            _log.debug("groups are not listed at their rendezvous: %s", error)
