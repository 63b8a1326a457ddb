"""How the ranks of one party keep in step."""

import itertools
import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import aiocoll
from aiocoll import Group
from aiocoll.lowlevel import unlogged
from aiocoll.weights._tasks import race

T = TypeVar("T")

_Problem: TypeAlias = tuple[int, str] | None
"""An error on its way to other ranks: its kind, as an index, and its message."""

# Subclasses come before their bases.
_KINDS: tuple[type[Exception], ...] = (
    aiocoll.MismatchError,
    aiocoll.BackendUnavailableError,
    aiocoll.RendezvousError,
    aiocoll.PeerLostError,
    aiocoll.CollectiveError,
    TypeError,
    ValueError,
    MemoryError,
    RuntimeError,
)


class Side:
    """A party's ranks, in a private group. Rank 0 leads: it alone speaks to other parties.

    Where a method raises the error of one rank's work, it raises one of that kind on every rank, so
    that all take the same path.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.rank, self.size = group.rank, group.world_size
        self.leads = group.rank == 0
        self._attempts = itertools.count()

    def tell(self, message: object, tag: str) -> list[aiocoll.Future[None]]:
        """Send a message to every other rank. Unlike a broadcast, it may be long in coming."""
        return [
            unlogged(self.group.send_object(message, rank, tag=tag, timeout=math.inf))
            for rank in range(self.size)
            if rank != self.rank
        ]

    async def hear(self, tag: str, source: int | None = 0) -> Any:
        return await unlogged(self.group.recv_object(source, tag=tag, timeout=math.inf))

    async def gather(self, value: T, key: str) -> list[T]:
        if self.size == 1:
            return [value]
        return await unlogged(self.group.allgather_object(value, key=key, timeout=math.inf))

    async def each(self, work: Callable[[], Awaitable[T]]) -> list[T]:
        """Do work on every rank, and give all the results."""
        value, error = await _attempt(work)
        outcomes = await self.gather((value, _encode(error)), "each")
        for rank, (_, problem) in enumerate(outcomes):
            self._raise(problem, rank, error)
        return [value for value, _ in outcomes]

    async def from_leader(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do work on rank 0, and give its result on every rank."""
        value: T
        if self.leads:
            value, error = await _attempt(work)
            self.tell((value, problem := _encode(error)), "result")
        else:
            (value, problem), error = await self.hear("result"), None
        self._raise(problem, 0, error)
        return value

    async def together(self, work: Callable[[], Awaitable[None]]) -> None:
        """As `each`, for work that waits for the other ranks: one's failure cancels it on all."""
        tag = f"failed {next(self._attempts)}"
        notices: list[aiocoll.Future[None]] = []

        async def interruptible() -> None:
            try:
                await race(work(), self.hear(tag, None))
            except Exception:
                notices.extend(self.tell(None, tag))
                raise

        try:
            await self.each(interruptible if self.size > 1 else work)
        finally:
            for notice in notices:
                notice.withdraw()

    def _raise(self, problem: _Problem, rank: int, own: Exception | None) -> None:
        if problem is None:
            return
        if rank == self.rank and own is not None:
            raise own
        kind, message = problem
        raise _KINDS[kind](f"{message} (on rank {rank})")


async def _attempt(work: Callable[[], Awaitable[Any]]) -> tuple[Any, Exception | None]:
    try:
        return await work(), None
    except Exception as error:
        return None, error


def _encode(error: Exception | None) -> _Problem:
    if error is None:
        return None
    for index, kind in enumerate(_KINDS):
        if isinstance(error, kind):
            return index, str(error)
    return _KINDS.index(RuntimeError), repr(error)
