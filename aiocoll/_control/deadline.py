"""The one deadline, on the monotonic clock, that all steps of forming a group share."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from time import monotonic

# What a peer or a rendezvous gets to answer, however near the deadline is. Without it, an error
# could not say who is missing, and ranks that met at the last moment would fail for no reason.
ANSWER_SECONDS = 1.0
_RANKS_PER_TIMEOUT = 256


def until(deadline: float) -> asyncio.Timeout:
    return asyncio.timeout(deadline - monotonic())


def with_grace(deadline: float) -> float:
    """The deadline for a step that begins now, and needs an answer."""
    return max(deadline, monotonic() + ANSWER_SECONDS)


def for_callers(seconds: float, size: int) -> float:
    """Stretch a timeout for ``size`` ranks that all call one socket.

    libzmq shakes hands with one after another, and until its turn a caller hears nothing.
    """
    return seconds * max(1, size / _RANKS_PER_TIMEOUT)


async def to_the_end(cleanup: Awaitable[None]) -> None:
    """Wait out a clean-up that takes bounded time, even when cancelled again."""
    task = asyncio.ensure_future(cleanup)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(task)
