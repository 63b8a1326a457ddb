"""Follows a rendezvous address whose host name may appear late, or change its IP address."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from aiocoll._control.rendezvous.locations import Location, locate
from aiocoll._control.transport import greeting, network
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.keys import Keys
from aiocoll._core.errors import RendezvousError

# Every waiting rank asks the name server, so they ask less often as the wait goes on.
_MIN_PAUSE, _MAX_PAUSE = 0.1, 2.0


class Locator:
    """Where an address leads. The last answer stands while the resolver is slow or fails."""

    def __init__(self, address: Address, keys: Keys | None) -> None:
        self.address = address
        self.location: Location | None = None
        self.keys = keys  # Of the token, if there is one.
        self.is_named = bool(address.host) and network.needs_lookup(address.host)
        self._began = self._due = time.monotonic()
        self._lookup: asyncio.Task[None] | None = None
        self._problem = f"the lookup of the host name {address.host!r} got no answer"
        self._error: OSError | RendezvousError | None = None

    async def current(self) -> Location | None:
        """Return the location, which is the same object until the address leads elsewhere.

        Only while there is none yet does it wait for the resolver, and may it return ``None``.
        """
        if self.location is None:
            await asyncio.sleep(min(self._due - time.monotonic(), _MIN_PAUSE))
        may_change = self.location is None or self.is_named
        if may_change and self._lookup is None and time.monotonic() >= self._due:
            self._lookup = asyncio.create_task(self._look_up())
        if self.location is None and self._lookup is not None:
            await asyncio.shield(self._lookup)
        if self._error is not None:
            raise self._error.with_traceback(None)
        return self.location

    async def watch(self, location: Location, on_change: Callable[[], None]) -> None:
        """Call ``on_change`` once the address leaves ``location``."""
        with contextlib.suppress(OSError, RendezvousError):  # The caller meets it next.
            while await self.current() is location:
                await asyncio.sleep(max(self._due - time.monotonic(), _MIN_PAUSE))
        on_change()

    async def diagnose(self) -> str:
        """Say what stands in the way of a rendezvous that does not answer."""
        if self.location is None:
            return self._problem
        if (target := self.location.find()) is None:
            return f"no running process has written {self.address.path}"
        return await greeting.describe_silence(target)

    async def _look_up(self) -> None:
        self._error = None
        try:
            found = await locate(self.address, self.keys is not None)
            if self.location is None or found.address != self.location.address:
                self.location = found
        except network.UnreachableError as error:
            self._problem = str(error)
        except (OSError, RendezvousError) as error:
            self._error = error
        finally:
            now = time.monotonic()
            self._due = now + min(max((now - self._began) / 10, _MIN_PAUSE), _MAX_PAUSE)
            self._lookup = None
