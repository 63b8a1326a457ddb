"""`AbortNotices`: what a rank's end means to the ranks whose GPUs work with it.

The log is done with a CUDA call once it has matched, so it cannot tell them. A rank with only host
arrays takes part too: it may be the hub, or have a receive that a CUDA send has met.
"""

import asyncio
import concurrent.futures
from collections.abc import Callable
from contextlib import suppress

import msgspec

from aiocoll._control import ControlChannel
from aiocoll._core import reactor
from aiocoll._core.errors import CollectiveError
from aiocoll._core.locks import new_lock

# No msgpack, which is what the log's link sends, starts with this byte.
MARK = b"\xc1"
_ECHO_SECONDS = 0.5
_LONGEST_ROLL_CALL_SECONDS = 30.0


class AbortNotice(msgspec.Struct, array_like=True):
    """From a rank that closes while one of its calls may have matched, unknown to it."""

    rank: int
    finished: dict[int | None, int]
    """How many GPU calls it finished: with each peer, and under None, the collectives."""
    audience: list[int] | None
    """None for all."""


_notices = msgspec.msgpack.Decoder(AbortNotice)


class AbortNotices:
    """Passes notices through the control channel's hub. For the reactor, but for `roll_call`."""

    def __init__(self, control: ControlChannel, heartbeat_timeout: float) -> None:
        self.heard: dict[int, AbortNotice] = {}
        self.on_notice: Callable[[], None] = lambda: None
        self._control = control
        # By then a rank that does not answer has been given up.
        self._patience = min(2 * heartbeat_timeout, _LONGEST_ROLL_CALL_SECONDS)
        self._mine = b""
        self._echoed = asyncio.Event()
        self._lock = new_lock()
        self._roll_call: concurrent.futures.Future[None] | None = None

    def roll_call(self) -> concurrent.futures.Future[None]:
        """Say that this rank has given up its work. Resolves when every live rank has.

        Every rank says so when the group breaks. An engine must not be aborted before that, since
        the other ranks' kernels could then finish over garbage, with no error.
        """
        with self._lock:
            self._roll_call = self._roll_call or reactor.spawn(self._answer())
            return self._roll_call

    async def send(self, notice: AbortNotice) -> None:
        """Wait a little for the hub to pass it on."""
        self._mine = MARK + msgspec.msgpack.encode(notice)
        self._control.send_to_hub(self._mine)
        with suppress(TimeoutError):
            async with asyncio.timeout(_ECHO_SECONDS):
                await self._echoed.wait()

    def hub_changed(self) -> None:
        if self._mine:
            self._control.send_to_hub(self._mine)

    def from_rank(self, rank: int, data: bytes) -> None:
        audience = _notices.decode(data.removeprefix(MARK)).audience
        everyone = range(self._control.size)
        self._control.send_from_hub(everyone if audience is None else {rank, *audience}, data)

    def from_hub(self, data: bytes) -> None:
        notice = _notices.decode(data.removeprefix(MARK))
        if notice.rank == self._control.rank:
            self._echoed.set()
        else:
            self.heard[notice.rank] = notice
            self.on_notice()

    async def _answer(self) -> None:
        with suppress(TimeoutError, CollectiveError):  # This rank may have closed, or been dropped.
            async with asyncio.timeout(self._patience):
                await self._control.roll_call()
