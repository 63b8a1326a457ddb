"""When a hub calls spokes that are slow, and how long it stays once it is closing."""

import asyncio
import time

from aiocoll._control.membership.state import Membership
from aiocoll._core import reactor

# How long a new hub waits for its spokes before it calls them: a base, and more for each rank.
_GRACE, _GRACE_PER_RANK = 0.02, 0.005
_SEARCH_INTERVAL = 0.1
# A hub that closes waits for its spokes to close: a step for every so many ranks after the last one
# did, and a longest time in all. In a small group, a change of hub costs less than the wait.
_LINGER_STEP, _RANKS_PER_STEP, _LONGEST_LINGER = 0.005, 32, 0.75


class Pacing:
    """The timers that one rank's membership state machine needs."""

    def __init__(self, state: Membership, size: int) -> None:
        self._state = state
        self._size = size
        self._search_timer: asyncio.TimerHandle | None = None
        self._lingering = False

    def review(self) -> None:
        """Call it after each batch of inputs."""
        state = self._state
        if not self._lingering or state.has_bad_news:
            state.announce()
        if state.connected:
            if self._search_timer is not None:
                self._search_timer.cancel()
                self._search_timer = None
        elif state.hub == state.rank and self._search_timer is None:
            delay = _GRACE + _GRACE_PER_RANK * self._size
            self._search_timer = reactor.loop().call_later(delay, self._search)

    async def linger(self, heartbeat_timeout: float) -> None:
        """Stay the hub while spokes keep closing, and keep that news until the end.

        Ranks tend to close together. Otherwise each would hear of all that closed before it, and
        call one new hub after another.
        """
        state, patience = self._state, self._size // _RANKS_PER_STEP * _LINGER_STEP
        count, latest = len(state.gone), time.monotonic()
        # Its log has closed by now, which must not pass for a link that has failed.
        end = latest + min(_LONGEST_LINGER, heartbeat_timeout / 4)
        self._lingering = True
        while count < self._size - 1 and time.monotonic() < min(latest + patience, end):
            await asyncio.sleep(_LINGER_STEP)
            if len(state.gone) > count:
                count, latest = len(state.gone), time.monotonic()
        self._lingering = False

    def _search(self, before: int | None = None) -> None:
        # While spokes keep coming, a call to the others would only slow a busy hub further.
        if before in (None, spokes := self._state.spoke_count):
            self._state.look_for(self._state.awaited())
        self._search_timer = reactor.loop().call_later(_SEARCH_INTERVAL, self._search, spokes)
