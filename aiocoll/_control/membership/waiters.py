"""The tasks that wait for the outcome of an exchange."""

import asyncio
from collections.abc import Callable

from aiocoll._control.deadline import ANSWER_SECONDS
from aiocoll._control.membership.state import Membership
from aiocoll._control.transport.messages import Failure, Key, Result
from aiocoll._core import reactor
from aiocoll._core.errors import CollectiveError, PeerLostError, name_ranks


class Waiters:
    """One rank's exchanges, and its questions about them, as coroutines."""

    def __init__(self, name: str, state: Membership) -> None:
        self._name = name
        self._state = state
        self._exchanges: dict[Key, asyncio.Future[list[bytes]]] = {}
        self._polls: list[asyncio.Future[list[int]]] = []

    @property
    def is_idle(self) -> bool:
        return not self._exchanges

    async def exchange(self, tag: str, data: bytes) -> list[bytes]:
        outcome: asyncio.Future[list[bytes]] = reactor.loop().create_future()
        self._exchanges[self._state.contribute(tag, data)] = outcome
        return await outcome

    async def late_for(self, tag: str) -> list[int]:
        """The ranks that an exchange waits for, which is the hub if it does not say."""
        if not self._state.poll(tag):
            return []
        self._polls.append(answer := reactor.loop().create_future())
        await asyncio.wait([answer], timeout=ANSWER_SECONDS)
        return answer.result() if answer.done() else [self._state.hub]

    def answer_polls(self, lacking: list[int]) -> None:
        while self._polls:
            self._polls.pop().set_result(lacking)

    def finish(self, outcome: Result | Failure) -> None:
        waiter = self._exchanges.pop(outcome.key, None)
        if waiter is None or waiter.done():
            return
        if isinstance(outcome, Result):
            waiter.set_result(outcome.parts)
        else:
            message = (
                f"group {self._name!r}: {name_ranks(outcome.ranks)} closed or died without taking "
                f"part in the exchange {outcome.key[0]!r}. Look there for the cause, and join again"
            )
            waiter.set_exception(PeerLostError(message, outcome.ranks))

    def fail(self, make_error: Callable[[], CollectiveError]) -> None:
        waiters, self._exchanges = self._exchanges, {}
        for waiter in waiters.values():
            if not waiter.done():
                waiter.set_exception(make_error())
