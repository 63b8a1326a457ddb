"""`Scope`: the operations of one request."""

import math
from asyncio import CancelledError
from collections.abc import Callable, Generator
from functools import partial
from types import TracebackType, coroutine
from typing import Any

import anyio

from aiocoll._api.communicator import Communicator
from aiocoll._api.services.anyio_backend import anyio_loaded
from aiocoll._api.services.scope_calls import ScopeCalls, explain_exit
from aiocoll._core.call_keys import describe_scope
from aiocoll._core.future import Future
from aiocoll._core.validation import check_seconds
from aiocoll._core.wakeups import yield_to_loop
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Plan
from aiocoll._runtime.lifecycle import GroupRuntime


class Scope(Communicator):
    """A group's operations for one request, made by `Group.scope` or given to a served handler.

    Its collectives and messages, with or without keys and tags, pair only with those that the
    other ranks make in the same scope. It has the group's ``rank`` and ``world_size``.
    """

    def __init__(self, runtime: GroupRuntime, name: bytes) -> None:
        super().__init__(runtime)
        self._calls = self._fast_path = ScopeCalls(self._dispatcher, name)  # type: ignore[assignment]
        self._offer = self._calls.offer

    def __repr__(self) -> str:
        where = f"{describe_scope(self._calls.name)} of group {self._dispatcher.name!r}"
        return f"<aiocoll.Scope: {where}, rank {self.rank} of {self.world_size}>"

    def _submit(
        self,
        kind: str,
        key: bytes,
        peer: int | None,
        plan: Plan[Any],
        timeout: object,
        operands: Operands | None,
    ) -> Future[Any]:
        return self._calls.start(kind, key, peer, plan, timeout, operands)


class ScopeBlock:
    """What `Group.scope` gives: a context manager, async or plain, for one `Scope`."""

    _calls: ScopeCalls | None = None
    _timer: int | None = None

    def __init__(self, runtime: GroupRuntime, name: bytes, timeout: object = None) -> None:
        self._runtime, self._name, self._timeout = runtime, name, timeout
        self._dispatcher = runtime.dispatcher

    def __enter__(self) -> Scope:
        dispatcher, what = self._dispatcher, describe_scope(self._name)
        dispatcher.require_open(what)
        with dispatcher.lock:
            if self._name in dispatcher.open_scopes:
                raise ValueError(
                    f"group {dispatcher.name!r}: {what} is open already on rank {dispatcher.rank}. "
                    "Those that are open together each need a key or a name of their own"
                )
            dispatcher.open_scopes.add(self._name)
        scope = Scope(self._runtime, self._name)
        self._calls = calls = scope._calls
        try:
            if (seconds := check_seconds(self._timeout, "timeout")) != math.inf:
                self._timer = dispatcher.deadlines.set(seconds, partial(self._expire, calls))
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return scope

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        calls = self._calls
        assert calls is not None
        try:
            if error is not None:
                calls.withdraw(explain_exit(error))
                return
            calls.raise_unread()
            while settled := calls.settled():
                settled.wait()
            calls.raise_unread()
        except BaseException as raised:
            calls.withdraw(explain_exit(raised))
            raise
        finally:
            try:
                while settled := calls.settled():
                    settled.wait()
            finally:
                self._close(calls)

    async def __aenter__(self) -> Scope:
        anyio_loaded()  # For the shield on its way out.
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        calls = self._calls
        assert calls is not None
        try:
            if error is None:
                await finish(calls)
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                if error is not None:
                    calls.withdraw(explain_exit(error))
                    await settle(calls, error)
            finally:
                self._close(calls)

    def _expire(self, calls: ScopeCalls) -> None:
        with self._dispatcher.lock:  # Once it is closed, the name may be in use again.
            if self._calls is calls:
                calls.ban("", late=True)
        calls.withdraw(None, late=True)

    def _close(self, calls: ScopeCalls) -> None:
        with self._dispatcher.lock:
            self._calls = None
            self._dispatcher.open_scopes.discard(self._name)
        if self._timer is not None:
            self._dispatcher.deadlines.clear(self._timer)
        calls.release()


@coroutine
def next_turn() -> Generator[Any, None, None]:
    """As anyio's checkpoint, at a fraction of its cost."""
    yield from yield_to_loop()


async def finish(calls: ScopeCalls) -> None:
    """Exit a scope whose block has run to its end, and raise a failure that nobody has read."""
    calls.raise_unread()
    if calls.exit():
        while settled := calls.settled():
            await settled
    calls.raise_unread()


async def settle(calls: ScopeCalls, error: BaseException | None, *others: Future[Any]) -> None:
    """Exit a scope that was withdrawn, and wait until none of its calls can write an array."""
    if isinstance(error, GeneratorExit):  # Its coroutine is being closed, and cannot wait.
        calls.exit()
    else:
        await wait_shielded(partial(calls.settled, *others))


async def wait_shielded(pending: Callable[[], Future[None] | None]) -> None:
    """Await what ``pending`` gives until that is None. A cancellation takes effect after that."""
    cancelled = None
    while future := pending():
        with anyio.CancelScope(shield=True):
            try:
                await future
            except CancelledError as error:  # No shield holds asyncio's own back.
                cancelled = error
    if cancelled is not None:
        raise cancelled
