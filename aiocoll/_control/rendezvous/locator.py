"""Follows a rendezvous address whose host name may appear late, or change its IP address."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from aiocoll._control.rendezvous.endpoints import Endpoint, locate
from aiocoll._control.transport import greeting, network
from aiocoll._control.transport.address import Address
from aiocoll._core.errors import RendezvousError

# Every waiting rank asks the name server, so they ask less often as the wait goes on.
_MIN_PAUSE, _MAX_PAUSE = 0.1, 2.0


class Locator:
    """Where an address leads. The last answer stands while the resolver is slow or fails."""

    def __init__(self, address: Address, has_token: bool) -> None:
        self.address = address
        self.endpoint: Endpoint | None = None
        self._has_token = has_token
        self._named = bool(address.host) and network.needs_lookup(address.host)
        self._began = self._due = time.monotonic()
        self._lookup: asyncio.Task[None] | None = None
        self._problem = f"the lookup of the host name {address.host!r} got no answer"
        self._error: OSError | RendezvousError | None = None

    async def current(self) -> Endpoint | None:
        """Return the endpoint, which is the same object until the address leads elsewhere.

        Only while there is none yet does it wait for the resolver, and may it return ``None``.
        """
        if self.endpoint is None:
            await asyncio.sleep(min(self._due - time.monotonic(), _MIN_PAUSE))
        may_change = self.endpoint is None or self._named
        if may_change and self._lookup is None and time.monotonic() >= self._due:
            self._lookup = asyncio.create_task(self._look_up())
        if self.endpoint is None and self._lookup is not None:
            await asyncio.shield(self._lookup)
        if self._error is not None:
            raise self._error.with_traceback(None)
        return self.endpoint

    @contextlib.contextmanager
    def watching(self, endpoint: Endpoint, on_change: Callable[[], None]) -> Iterator[None]:
        """Within the block, call ``on_change`` once if the address leaves ``endpoint``."""

        async def watch() -> None:
            with contextlib.suppress(OSError, RendezvousError):  # The caller meets it next.
                while await self.current() is endpoint:
                    await asyncio.sleep(max(self._due - time.monotonic(), _MIN_PAUSE))
            on_change()

        watcher = asyncio.create_task(watch()) if self._named else None
        try:
            yield
        finally:
            if watcher is not None:
                watcher.cancel()

    async def diagnose(self) -> str:
        """Say why no rendezvous answers."""
        if self.endpoint is None:
            return self._problem
        if (target := self.endpoint.find()) is None:
            return f"no running process has written {self.address.path}"
        return await greeting.describe_silence(target)

    async def _look_up(self) -> None:
        self._error = None
        try:
            found = await locate(self.address, self._has_token)
            if self.endpoint is None or found.address != self.endpoint.address:
                self.endpoint = found
        except network.UnreachableError as error:
            self._problem = str(error)
        except (OSError, RendezvousError) as error:
            self._error = error
        finally:
            now = time.monotonic()
            self._due = now + min(max((now - self._began) / 10, _MIN_PAUSE), _MAX_PAUSE)
            self._lookup = None
