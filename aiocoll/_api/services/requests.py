"""`Requests`: the calls of a service that run on this rank, be they its own or another rank's."""

import copy
import itertools
import logging
import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from threading import get_ident
from typing import Any

import anyio
from anyio.abc import TaskGroup

from aiocoll._api.services.arguments import pack, unpack, users_of
from aiocoll._api.services.mailbox import Kind, Mailbox
from aiocoll._api.services.scope import Scope, finish, next_turn, settle, wait_shielded
from aiocoll._api.services.scope_calls import ScopeCalls, explain_exit, unwrap_loss
from aiocoll._api.services.slots import Slots
from aiocoll._arrays.adapter import Array
from aiocoll._core.call_keys import DRAINED, OUTCOME, describe_scope, split_scope
from aiocoll._core.errors import (
    CollectiveError,
    CollectiveTimeout,
    GroupClosedError,
    PeerLostError,
    RemoteError,
    ScopeWithdrawn,
    WithdrawnError,
    WithdrawnTimeout,
    name_ranks,
)
from aiocoll._core.future import Future, Promise, all_settled, first_settled, unlogged
from aiocoll._core.validation import check_seconds
from aiocoll._runtime.lifecycle import GroupRuntime

_log = logging.getLogger("aiocoll")

# Calls that wait for the limit time out in crowds, so they share one look at who holds them up.
_AWAITED_SECONDS = 0.25
# How long a caller waits for an abandoned call's operations, which a frozen rank can hold up.
_SETTLE_SECONDS = 0.5

_EXITS = KeyboardInterrupt, SystemExit, GeneratorExit

# The call whose handler this task runs, or was started by.
_handling: ContextVar[ScopeCalls | None] = ContextVar("aiocoll_handling", default=None)


class Requests:
    """A call is a scope. Its caller announces it, and the matcher tells the caller how it ended."""

    failure: BaseException | None = None
    """Why the block is ending early."""
    takes_calls = takes_nested_calls = True

    def __init__(
        self,
        runtime: GroupRuntime,
        name: bytes,
        handler: Callable[..., Awaitable[Any]],
        limit: int,
        mailbox: Mailbox,
        tasks: TaskGroup,
    ) -> None:
        self._runtime, self._name, self._handler = runtime, name, handler
        self._mailbox, self._tasks = mailbox, tasks
        self._info = info = runtime.dispatcher.info
        self._limit = limit
        self._thread = get_ident()
        self._numbers = itertools.count()
        self._own: set[anyio.CancelScope] = set()  # Until they have ended on every rank.
        self._idle: Promise[None] | None = None
        self._awaited: set[int] = set()
        self._awaited_until = -math.inf
        self.label = f"group {runtime.dispatcher.name!r}: {describe_scope(name)}"
        self.slots = Slots(limit, info.rank, info.size, mailbox)
        self.running: dict[tuple[int, int], anyio.CancelScope] = {}
        """By their callers' ranks and their numbers."""

    async def call(self, args: tuple[Any, ...], timeout: object) -> Any:
        seconds = check_seconds(timeout, "timeout")
        # A handler that waited for a slot might wait for its own.
        nested = (outer := _handling.get()) is not None and not outer.exited
        self._require_open(nested=nested)
        packed, arrays = pack(self._info, args)
        deadline = math.inf if seconds == math.inf else anyio.current_time() + seconds
        cancel = anyio.CancelScope(deadline=deadline)
        scope = outcome = error = None
        key = self._info.rank, next(self._numbers)
        self._own.add(cancel)
        try:
            with cancel:
                if not (nested or self.slots.take_nowait()):
                    await self.slots.take()
                scope, self.running[key] = self._open(key), cancel
                self._mailbox.announce(key[1], packed)
                if len(self._own) > 1:
                    await next_turn()  # The calls of this turn are announced together.
                self._mailbox.flush()
                if packed is None:
                    await scope.broadcast_object(args, key[0], timeout=math.inf)
                result = await self._handle(scope, args)
                outcome = scope._calls.watch(OUTCOME)
                await finish(scope._calls)
                await outcome
                self.running.pop(key, None)
                self._end(cancel, has_slot=not nested)
                return result
        except BaseException as raised:
            error = unwrap_loss(raised)
        if scope is None:
            self._end(cancel, has_slot=False)
            raise error or self._stopped() or self._crowded()
        # Whoever else cancels it takes it off that list.
        late = self.running.pop(key, None) is not None and error is None and self.failure is None
        try:
            raise await self._abandon(scope._calls, key[1], outcome, error, arrays, late=late)
        finally:
            error = outcome = None  # Its traceback leads back here.
            if self.failure is None:
                self._tasks.start_soon(self._drain, scope._calls, cancel, not nested)
            else:
                scope._calls.release()
                self._end(cancel, has_slot=False)

    def follow(self, key: tuple[int, int], packed: list[bytearray] | None) -> None:
        """Run a call that another rank has announced."""
        cancel = self.running[key] = anyio.CancelScope()
        self._tasks.start_soon(self._follow, key, packed, cancel, name=self.label)

    def cancel(self, key: tuple[int, int]) -> None:
        if (cancel := self.running.pop(key, None)) is not None:
            cancel.cancel()

    def stop(self, failure: BaseException) -> None:
        """End every call, as the block is ending early."""
        if self.failure is None:
            self.failure = failure
            for cancel in *self._own, *self.running.values():
                cancel.cancel()

    def unfinished(self) -> Future[None] | None:
        """What resolves when this rank's own calls have ended, if there are any."""
        self._idle = Promise() if self._own else None
        return self._idle

    def _open(self, key: tuple[int, int]) -> Scope:
        return Scope(self._runtime, b"%b%d/%d" % (self._name, *key))

    async def _handle(self, scope: Scope, args: tuple[Any, ...]) -> Any:
        token = _handling.set(scope._calls)
        try:
            return await self._handler(scope, *args)
        except GeneratorExit:  # The collector closes it, in some other context.
            token = _handling.set(_handling.get())
            raise
        finally:
            _handling.reset(token)

    async def _follow(
        self, key: tuple[int, int], packed: list[bytearray] | None, cancel: anyio.CancelScope
    ) -> None:
        scope = self._open(key)
        calls, error = scope._calls, None
        try:
            with cancel:
                if not cancel.cancel_called:
                    if packed is None:
                        args = await scope.broadcast_object(None, key[0], timeout=math.inf)
                    else:
                        args = await unpack(self._info, packed)
                    await self._handle(scope, args)
                    await finish(calls)
                    return
        except BaseException as raised:
            error = unwrap_loss(raised)
        finally:
            self.running.pop(key, None)
        try:
            calls.withdraw(explain_exit(self.failure or error, traceback=True))
            if error is not None and not calls.exited:
                self._mailbox.tell(Kind.FAILED, key[1], to=key[0])
            elif isinstance(error, Exception) and not _ends_with_call(error):
                _log.error("%s: a handler did not await a call that failed: %s", self.label, error)
            await settle(calls, error)
            # Whatever else leaves this task, even a cancellation, would end the whole service.
            if isinstance(error, BaseExceptionGroup):
                error = error.subgroup(_EXITS)
                if error is not None:
                    raise error
            elif isinstance(error, _EXITS):
                raise error
        finally:
            calls.release()
            error = None

    async def _abandon(
        self,
        calls: ScopeCalls,
        number: int,
        outcome: Future[None] | None,
        error: BaseException | None,
        arrays: list[Array],
        *,
        late: bool,
    ) -> BaseException:
        """End one of this rank's calls on every rank. Returns what its caller gets."""
        withdrawn = calls.unfinished()
        calls.withdraw(explain_exit(error or self.failure), late=late)
        self._mailbox.tell(Kind.CANCEL, number)
        is_cancelled = error is not None and not isinstance(error, Exception)
        if outcome is None and not is_cancelled:
            outcome = calls.watch(OUTCOME)
        outcomes = [] if outcome is None else [unlogged(outcome)]
        needed = outcomes if error is None and not late else []  # Nothing else tells the cause.
        try:
            if isinstance(error, GeneratorExit):
                await settle(calls, error)
            else:
                await self._settle_briefly(calls, outcomes, needed, arrays)
        finally:
            own = [*calls.unread_failures(), *_failures_of_their_own(withdrawn)]
            first = outcome.exception() if outcome is not None and outcome.done() else None
        if isinstance(error, BaseExceptionGroup) and is_cancelled:
            return error.split(_ends_with_call)[1] or error  # On trio, beside the cancellation.
        if error is not None and is_cancelled:
            return error
        if isinstance(first, ScopeWithdrawn) and first.ranks != (self._info.rank,):
            # Ranks that fail alike, as in a mismatch, do so in any order.
            name = first.why.partition("\n")[0].partition(":")[0]
            alike = (each for each in (error, *own) if type(each).__name__ == name and each)
            return next(alike, None) or self._stopped() or self.remote_error(first, "the handler")
        if isinstance(first, CollectiveTimeout) and late:
            return WithdrawnTimeout(
                f"{self.label}: a call timed out, waiting for {name_ranks(first.ranks)}. It has "
                "been ended on every rank, and the service is usable",
                first.ranks,
            )
        if late and outcome is not None and not outcome.done():
            sequencer = {self._runtime.control.hub} - {self._info.rank}
            waiting = f", waiting for {name_ranks(sequencer)} to match it" if sequencer else ""
            return WithdrawnTimeout(f"{self.label}: a call timed out{waiting}", sequencer)
        if error is None and late and (first is None or isinstance(first, ScopeWithdrawn)):
            return WithdrawnTimeout(f"{self.label}: a call timed out just as it ended")
        return error or self._stopped() or first or AssertionError("a call ended with no cause")

    async def _settle_briefly(
        self,
        calls: ScopeCalls,
        wanted: list[Future[None]],
        needed: list[Future[None]],
        arguments: list[Array],
    ) -> None:
        """`settle`, but once overdue wait only for ``needed``, and for what uses the arguments.

        The caller may change those as soon as it goes on. `_drain` waits for the rest.
        """
        deadlines, overdue = self._runtime.dispatcher.deadlines, Promise[None]()

        def pending() -> Future[None] | None:
            if (settled := calls.settled(*wanted)) is None or self.failure is not None:
                return settled
            awaited = users_of(self._info, arguments) if overdue.done() else [overdue]
            awaited += [each for each in needed if not each.done()]
            return first_settled([settled, all_settled(awaited)]) if awaited else None

        timer = deadlines.set(_SETTLE_SECONDS, partial(overdue.set_result, None))
        try:
            await wait_shielded(pending)
        finally:
            deadlines.clear(timer)

    def remote_error(self, withdrawn: ScopeWithdrawn, what: str) -> CollectiveError:
        """``what`` is the code that another rank has left by an exception or a cancellation."""
        (rank,), (summary, _, traceback) = withdrawn.ranks, withdrawn.why.partition("\n")
        if not summary:
            return WithdrawnError(f"{self.label}: {what} was cancelled on rank {rank}", [rank])
        lost = self._runtime.dispatcher.losses.ranks
        if lost and summary.startswith(f"{PeerLostError.__name__}:"):
            return PeerLostError(summary.partition(": ")[2], lost)
        error = RemoteError(
            f"{self.label}: {what} on rank {rank} raised {summary}", rank, traceback
        )
        if traceback:
            error.add_note(f"\nOn rank {rank}:\n{traceback.rstrip()}")
        return error

    async def _drain(self, calls: ScopeCalls, cancel: anyio.CancelScope, has_slot: bool) -> None:
        """An abandoned call keeps its slot until it has ended everywhere, so none pile up."""
        drained = None
        try:
            await settle(calls, None)
            await (drained := calls.watch(DRAINED))._settled()
        finally:
            if drained is not None:
                unlogged(drained).withdraw()
            calls.release()
            self._end(cancel, has_slot=has_slot)

    def _end(self, cancel: anyio.CancelScope, *, has_slot: bool) -> None:
        self._own.discard(cancel)
        if has_slot:
            self.slots.release()
        if self._idle is not None and not self._own:
            idle, self._idle = self._idle, None
            idle.set_result(None)

    def _require_open(self, *, nested: bool) -> None:
        if (stopped := self._stopped()) is not None:
            raise stopped
        if not (self.takes_nested_calls if nested else self.takes_calls):
            raise RuntimeError(
                f"{self.label} has ended, since every rank has left its block. Call it inside that"
            )
        if get_ident() != self._thread:
            raise RuntimeError(
                f"{self.label} belongs to the event loop of another thread. Make the call there, "
                "as asyncio.run_coroutine_threadsafe does"
            )

    def _stopped(self) -> CollectiveError | None:
        if self.failure is None:
            return None
        if isinstance(self.failure, PeerLostError | RemoteError | GroupClosedError):
            return copy.copy(self.failure)  # Each caller adds to its traceback.
        why = explain_exit(self.failure)
        how = f"raised {why}" if why else "was cancelled"
        return WithdrawnError(f"{self.label} has ended, since its block {how}", [self._info.rank])

    def _crowded(self) -> CollectiveTimeout:
        if (now := anyio.current_time()) > self._awaited_until:
            self._awaited_until = now + _AWAITED_SECONDS
            self._awaited = self._find_awaited()
        waiting = f", which wait for {name_ranks(self._awaited)}" if self._awaited else ""
        return WithdrawnTimeout(
            f"{self.label}: a call timed out before it began, behind the {self._limit} calls that "
            f"the limit allows{waiting}",
            self._awaited,
        )

    def _find_awaited(self) -> set[int]:
        """The ranks that keep the slots taken: best those that have not ended an abandoned call."""
        awaited: dict[bool, set[int]] = {True: set(), False: set()}
        for future, entry in self._runtime.dispatcher.waiting():
            name, key = split_scope(future._key)
            if name.startswith(self._name) and name != self._name:
                awaited[key == DRAINED].update(entry.ranks)
        return awaited[True] or awaited[False] or (set() if self.running else self.slots.asked)


def _ends_with_call(error: BaseException) -> bool:
    """Whether an operation has only failed because its whole call has."""
    is_late = isinstance(error, WithdrawnTimeout) and error.of_scope
    return is_late or isinstance(error, ScopeWithdrawn | PeerLostError)


def _failures_of_their_own(withdrawn: list[Future[Any]]) -> list[BaseException]:
    """A withdrawn operation's failure counts as read, even one that came before the withdrawal."""
    errors = (each.exception() for each in withdrawn if each._failure is not None)
    return [error for error in errors if error is not None and not _ends_with_call(error)]
