"""`Join`: what every way of forming a group returns."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Generator, Sequence
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

import anyio

from aiocoll._core import reactor
from aiocoll._core.errors import GroupClosedError, RendezvousError
from aiocoll._core.future import Future, Promise

# How long a cancelled join may take to give back its port.
_UNWIND_SECONDS = 2.0


class _Closable(Protocol):
    """What a join forms: a group, or one for each device."""

    def close(self) -> Future[None]: ...

    def abort(self) -> None: ...


G = TypeVar("G", bound=_Closable | None)


class Join(Generic[G]):
    """A group that is being formed, from the call on.

    Await it, `wait` for it, or use it with ``async with`` or ``with``. Cancelling the wait, or
    Ctrl-C during it, gives the join up.
    """

    _watchers: Sequence[Callable[[Future[Any]], None]] = ()
    """They are given its outcome, in each task that begins to await it."""

    def __init__(
        self,
        form: Callable[[], Coroutine[Any, Any, G]],
        keep: "Callable[[Join[G]], None] | None" = None,
    ) -> None:
        """``keep`` takes over a join that is given up too late. Otherwise its group is closed."""
        self._keep = keep
        self._outcome: Promise[G] = Promise()
        self._task: asyncio.Task[None] | None = None
        self._given_up = False
        self._claimed = False
        _under_way.add(self)
        reactor.start(self._run(form))

    def __await__(self) -> Generator[Any, None, G]:
        return self._wait().__await__()

    def wait(self, timeout: float | None = None) -> G:
        """Block this thread until the group has formed, and give it, or raise why it could not.

        Args:
            timeout: Seconds to wait. None waits until the join has ended.

        Raises:
            TimeoutError: ``timeout`` has passed. The join goes on.
        """
        try:
            group = self._outcome.wait(timeout)
        except BaseException as error:
            if not isinstance(error, Exception):
                with suppress(TimeoutError):
                    self._give_up().wait(_UNWIND_SECONDS)
            raise
        self._claimed = True
        return group

    async def __aenter__(self) -> G:
        return await self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if (group := self._outcome.result()) is None:
            return
        try:
            if kind is None:
                await group.close()
        finally:
            group.abort()
        # A first cancel scope makes anyio import much, which would hold the loop.
        if kind is not GeneratorExit and not group.close().done():
            with anyio.move_on_after(_UNWIND_SECONDS, shield=True):
                await group.close()

    def __enter__(self) -> G:
        return self.wait()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if (group := self._outcome.result()) is None:
            return
        try:
            if kind is None:
                group.close().wait()
        finally:
            group.abort()
        group.close().wait()

    async def _wait(self) -> G:
        for watcher in list(self._watchers):
            watcher(self._outcome)
        try:
            group = await self._outcome
        except (Exception, GeneratorExit):
            raise
        except BaseException:  # Ctrl-C, or either library's cancellation.
            with anyio.move_on_after(_UNWIND_SECONDS, shield=True):
                await self._give_up()
            raise
        self._claimed = True
        return group

    async def _run(self, form: Callable[[], Coroutine[Any, Any, G]]) -> None:
        self._task = asyncio.current_task()
        try:
            self._outcome._succeed(await form())
        except asyncio.CancelledError:
            cancelled = RendezvousError("the join was given up when a wait for it was cancelled")
            self._outcome._fail(cancelled, expected=True)
        except Exception as error:
            self._outcome._fail(error, expected=self._given_up)
        finally:
            _under_way.discard(self)

    def _give_up(self) -> Future[None]:
        """Stop joining. The result says when everything has been given back."""
        self._given_up = True
        unwound: Promise[None] = Promise()

        async def unwind() -> None:
            if self._task is not None:
                self._task.cancel()
            await self._outcome._settled()
            # The group may have formed just too late for the one who asked for it.
            unclaimed = self._outcome.exception() is None and not self._claimed
            if unclaimed and self._keep is not None:
                self._keep(self)
            elif unclaimed and (group := self._outcome.result()) is not None:
                group.abort()
                await group.close()._settled()
            unwound._succeed(None)

        reactor.start(unwind())
        return unwound


_under_way: set[Join[Any]] = set()


def give_up_joins() -> list[Future[None]]:
    """Stop every join that is under way, unlogged."""
    return [join._give_up() for join in list(_under_way) if not join._outcome.done()]


def _disown_all() -> None:
    # They stay in the set: freeing one would run clean-ups meant for the parent.
    for join in _under_way:
        if not join._outcome.done():
            join._outcome = Promise()
            error = GroupClosedError("this join belongs to the parent process. Join again here")
            join._outcome._fail(error, expected=True)


os.register_at_fork(after_in_child=_disown_all)
