"""The block of `Group.serve`: how the ranks begin and end it together."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from aiocoll._api.services.anyio_backend import anyio_loaded
from aiocoll._api.services.mailbox import Kind, Mailbox
from aiocoll._api.services.requests import Requests
from aiocoll._api.services.scope import Scope, ScopeBlock, next_turn, wait_shielded
from aiocoll._api.services.scope_calls import explain_exit, unwrap_loss
from aiocoll._api.services.service import Service
from aiocoll._core.call_keys import OUTCOME, describe_scope
from aiocoll._core.errors import CollectiveError, GroupClosedError, PeerLostError, ScopeWithdrawn
from aiocoll._core.future import Future, unlogged
from aiocoll._core.limits import MAX_SERVICE_LIMIT
from aiocoll._core.outcomes import Mismatch
from aiocoll._core.validation import check_integer
from aiocoll._runtime.failures import explain
from aiocoll._runtime.lifecycle import GroupRuntime

_BATCH = 16  # Starting more tasks at once would hold the loop.
_TURNS = 3
_LEFT_BODY, _DRAINED = 1, 2  # The stages of the block's end.


@asynccontextmanager
async def serve(
    runtime: GroupRuntime, name: bytes, handler: Callable[..., Awaitable[Any]], limit: int
) -> AsyncIterator[Service[*tuple[Any, ...], Any]]:
    """The block is a scope, so one that fails on any rank is withdrawn on all."""
    async with ScopeBlock(runtime, name) as scope:
        scope._calls.has_children = True
        await anyio_loaded()
        limit = await _agree(scope, handler, limit)
        mailbox = Mailbox(runtime.dispatcher, scope._calls)
        tasks = anyio.create_task_group()
        requests = Requests(runtime, name, handler, limit, mailbox, tasks)
        server = _Server(scope, requests, mailbox, tasks)
        raised = None
        runtime.dispatcher.regroup_watchers.append(server.note_regroup)
        try:
            async with tasks:
                for job in server.receive, server.watch_losses, mailbox.keep_flushing:
                    tasks.start_soon(server.run, job, name=requests.label)
                try:
                    yield Service(requests)
                    await server.drain()
                except BaseException as error:
                    raised = unwrap_loss(error)  # Raised here, the task group would wrap it.
                    server.stop(raised)
                    if _may_be_cancellation(raised):
                        raised = None
                        raise
                tasks.cancel_scope.cancel()
        finally:
            runtime.dispatcher.regroup_watchers.remove(server.note_regroup)
            await wait_shielded(requests.unfinished)
        if (failure := raised or server.cause) is not None:
            raise failure
        scope._calls.withdraw_quietly()  # The last receive, and notices that nobody needs now.


async def _agree(scope: Scope, handler: object, limit: object) -> int:
    if not callable(handler):
        raise TypeError(f"handler must be an async function, not {type(handler).__name__}")
    limit = check_integer(limit, "limit", 1, MAX_SERVICE_LIMIT)
    while isinstance(handler, partial):
        handler = handler.func
    # Not its module, which is named otherwise in a process that was spawned.
    name = getattr(handler, "__qualname__", type(handler).__qualname__)
    calls = await scope.allgather_object(f"serve({name}, limit={limit})")
    if len(set(calls)) > 1:
        label = f"group {scope._dispatcher.name!r}: {describe_scope(scope._calls.name)}"
        scope._calls.withdraw_quietly()  # Every rank sees this for itself.
        raise explain(Mismatch(tuple(enumerate(calls))), label, scope.rank)
    return limit


def _may_be_cancellation(error: BaseException) -> bool:
    kinds = anyio.get_cancelled_exc_class(), BaseExceptionGroup
    return isinstance(error, kinds) and not isinstance(error, Exception)


class _Server:
    """Reads the other ranks' notices, and decides when and how the block ends."""

    cause: BaseException | None = None
    """What has ended the block from outside its body."""
    _regroup: Future[Any] | None = None  # The latest shrink or grow that a task has awaited.
    _body_regroups = False

    def __init__(
        self, scope: Scope, requests: Requests, mailbox: Mailbox, tasks: TaskGroup
    ) -> None:
        self._scope, self._requests, self._mailbox, self._tasks = scope, requests, mailbox, tasks
        self._body = anyio.get_current_task()
        self._losses = scope._dispatcher.losses
        self._reached: Counter[int] = Counter()
        self._stages = {_LEFT_BODY: anyio.Event(), _DRAINED: anyio.Event()}

    async def run(self, job: Callable[[], Awaitable[None]]) -> None:
        try:
            with suppress(ScopeWithdrawn, PeerLostError):
                await job()
            await self._find_cause()
        except Exception as error:
            if self._requests.failure is None:
                self.cause = self._closed() if isinstance(error, GroupClosedError) else error
                self.stop(self.cause)
                await self._cancel_body()

    def note_regroup(self, outcome: Future[Any]) -> None:
        """The current task awaits a shrink or a grow of this group."""
        if self._regroup is None or (self._regroup.done() and not self._is_replaced()):
            self._regroup, self._body_regroups = outcome, anyio.get_current_task() == self._body

    async def receive(self) -> None:
        requests, rank = self._requests, self._scope.rank
        while True:
            batch = self._mailbox.receive()
            # An await spins first, which would keep the handlers waiting.
            await (batch._settled() if requests.running else batch)
            source, notices = batch.result()
            for index, (kind, number, packed) in enumerate(notices, 1):
                if kind == Kind.CALL:
                    requests.follow((source, number), packed)
                elif kind == Kind.CANCEL:
                    requests.cancel((source, number))
                elif kind == Kind.FAILED:
                    requests.cancel((rank, number))
                elif kind == Kind.WANT:
                    requests.slots.wanted_by(source)
                elif kind == Kind.GIVE:
                    requests.slots.given_by(source, number)
                else:
                    self._reach(number)
                if not index % _BATCH:
                    await next_turn()
            del batch, notices
            packed = None
            # A short handler ends in these turns, and the next batch then wakes no other thread.
            for _ in range(_TURNS):
                await next_turn()
                if not requests.running:
                    break

    async def watch_losses(self) -> None:
        await self._losses.wait()

    async def drain(self) -> None:
        """Serve until every rank has left its body, and then until no call is left anywhere."""
        if self._body_regroups and self._is_replaced():
            self.cause = None  # The body has dealt with it.
            return self.stop(self._closed())
        await self._pass(_LEFT_BODY)
        self._requests.takes_calls = False
        await self._finish_own_calls()
        await self._pass(_DRAINED)
        # One that a handler made in a task of its own may have outlived that handler.
        self._requests.takes_nested_calls = False
        await self._finish_own_calls()
        self._mailbox.flush()
        try:
            await self._scope.barrier(timeout=math.inf)
        except CollectiveError:
            await self._find_cause()
            raise

    def stop(self, error: BaseException) -> None:
        if self._requests.failure is None:
            calls = self._scope._calls
            # Every rank hears of a loss for itself, and should raise just that.
            if isinstance(error, PeerLostError) and self._losses.ranks:
                calls.withdraw_quietly()
            else:
                calls.withdraw(explain_exit(error, traceback=True))
            self._requests.stop(error)

    async def _cancel_body(self) -> None:
        """Not in the middle of a shrink, which would take this rank out of the new group."""
        if self._regroup is not None:
            await self._regroup._settled()
        if not (self._body_regroups and self._is_replaced()):
            self._tasks.cancel_scope.cancel()

    def _is_replaced(self) -> bool:
        if (regroup := self._regroup) is None or not regroup.done() or regroup._failure:
            return False
        return regroup.result()._dispatcher is not self._scope._dispatcher

    def _closed(self) -> GroupClosedError:
        return GroupClosedError(
            f"{self._requests.label} has ended, since rank {self._scope.rank} closed the group. "
            "Leave the block first, to let its calls finish"
        )

    async def _find_cause(self) -> None:
        """The log knows what came first. A rank that has finished the block may close, though."""
        outcome = self._scope._calls.watch(OUTCOME)
        try:
            await outcome
        except ScopeWithdrawn as withdrawn:
            raise self._requests.remote_error(withdrawn, "the block") from None
        finally:
            unlogged(outcome).withdraw()

    async def _pass(self, stage: int) -> None:
        self._mailbox.tell(Kind.STAGE, stage)
        self._reach(stage)
        await self._stages[stage].wait()

    def _reach(self, stage: int) -> None:
        self._reached[stage] += 1
        if self._reached[stage] == self._scope.world_size:
            self._stages[stage].set()

    async def _finish_own_calls(self) -> None:
        while unfinished := self._requests.unfinished():
            await unfinished
