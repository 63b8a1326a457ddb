"""Word that a rank has stopped, for those whose GPUs may be waiting for it.

The host backend is done with a CUDA call once it has matched, so it cannot tell them.

Aborting an engine can let the other ranks' kernels finish over garbage, with no error. So a rank
with work outstanding first calls the roll: the others answer once they have given up their own.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec

from aiocoll._control import ControlChannel
from aiocoll._core.errors import CollectiveError

# No msgpack, which is what the log's link sends, starts with this byte.
MARK = b"\xc1parting"
_ECHO_SECONDS = 0.5


class AbortNotice(msgspec.Struct, array_like=True):
    rank: int
    lost: tuple[int, ...] = ()
    """If the group is broken, because of whom."""
    finished: dict[int | None, int] = {}
    """Else the turns that the rank saw through: with each peer, and under None, the collectives."""
    audience: list[int] | None = None
    """None for all."""
    roll_call: bool = False


_partings = msgspec.msgpack.Decoder(AbortNotice)


class AbortNotices:
    """Passes them through the team's hub. For the reactor."""

    def __init__(self, team: ControlChannel, hear: Callable[[AbortNotice], None]) -> None:
        self._team = team
        self._hear = hear
        self._mine: list[bytes] = []
        self._echoed = asyncio.Event()
        self._break_relayed = self._roll_relayed = False
        self._answer: asyncio.Task[None] | None = None

    def announce(self, parting: AbortNotice) -> None:
        self._mine.append(MARK + msgspec.msgpack.encode(parting))
        self._team.send_to_hub(self._mine[-1])

    async def call_the_roll(self, lost: tuple[int, ...], seconds: float) -> None:
        """Break the group, and wait until every live rank knows."""
        self.announce(AbortNotice(self._team.rank, lost, roll_call=True))
        await asyncio.wait([self._answered()], timeout=seconds)

    async def delivered(self) -> None:
        if self._mine:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ECHO_SECONDS):
                    await self._echoed.wait()

    def hub_changed(self) -> None:
        for data in self._mine:
            self._team.send_to_hub(data)

    def from_rank(self, rank: int, data: bytes) -> bool:
        """False if it is no parting."""
        if (parting := _decode(data)) is None:
            return False
        everyone = range(self._team.size)
        audience = everyone if parting.audience is None else parting.audience
        if self._roll_relayed or (self._break_relayed and not parting.roll_call):
            audience = []
        self._roll_relayed |= parting.roll_call
        self._break_relayed |= bool(parting.lost)
        self._team.send_from_hub({rank, *(each for each in audience if each in everyone)}, data)
        return True

    def from_hub(self, data: bytes) -> bool:
        if (parting := _decode(data)) is None:
            return False
        if parting.rank == self._team.rank:
            self._echoed.set()
        else:
            self._hear(parting)
            if parting.roll_call:
                self._answered()
        return True

    def _answered(self) -> asyncio.Task[None]:
        async def answer() -> None:
            with suppress(CollectiveError):  # This rank has closed, or been given up.
                await self._team.roll_call()

        self._answer = self._answer or asyncio.create_task(answer())
        return self._answer


def _decode(data: bytes) -> AbortNotice | None:
    if data[: len(MARK)] == MARK:
        with suppress(msgspec.DecodeError):
            return _partings.decode(data[len(MARK) :])
    return None
