"""What `Publisher` and `Subscriber` share: a block, and a thread that works while it lasts."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, Self, TypeVar

import anyio

import aiocoll
from aiocoll import Future, Group, Join, lowlevel
from aiocoll.lowlevel import Promise, interrupt_safe_lock, unlogged
from aiocoll.weights._connections import Connections
from aiocoll.weights._side import Side
from aiocoll.weights._tasks import cancel, race
from aiocoll.weights._transfer import Buffers

T = TypeVar("T")


_HEARTBEAT_SECONDS = 10.0
# How long a rank that leaves waits for the party's others, so that they do not take it for lost.
_LINGER_SECONDS = 1.0
# How long a block that was cancelled may take to give back its address and groups.
_UNWIND_SECONDS = 5.0


class Party:
    """One rank of a publisher or of a replica.

    Its work runs on an event loop in a thread of its own. So that goes on whatever the caller's
    loop does, and needs none. The methods that are not async are for any thread.
    """

    _role: str
    _side: Side  # From when its ranks have met.

    def __init__(
        self,
        name: str,
        address: str,
        group: Group | None,
        token: str | None,
        backend: str | Mapping[str, str],
        label: str | None = None,
    ) -> None:
        if group is not None and not isinstance(group, Group):
            raise TypeError(f"group must be an aiocoll.Group or None, not {type(group).__name__}")
        self._connections = Connections(name, address, token, backend)
        self._title = f"{self._role} {name!r}"
        self._parent, self._label = group, label
        self._own: Group | None = None
        self._buffers = Buffers()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._leaving, self._stopping = asyncio.Event(), asyncio.Event()
        self._ended: Promise[None] = Promise()
        self._lock = interrupt_safe_lock(reentrant=True)  # For the next two.
        self._promises: set[Promise[Any]] = set()
        self._error: Exception | None = None
        self._failure: Exception | None = None  # What made it stop, if not the end of its block.

    async def __aenter__(self) -> Self:
        opened = self._start()
        try:
            await opened
        except BaseException as error:
            await self.__aexit__(type(error))
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._call(self._leaving.set)
                await self._ended
        finally:
            self._call(self._stopping.set)
            if kind is not GeneratorExit and not self._ended.done():
                with anyio.move_on_after(_UNWIND_SECONDS, shield=True):
                    await self._ended

    def __enter__(self) -> Self:
        opened = self._start()
        try:
            opened.wait()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._call(self._leaving.set)
                self._ended.wait()
        finally:
            self._call(self._stopping.set)
        self._ended.wait()

    async def _open(self) -> None:
        """Do what entering the block waits for, and `_spawn` the rest."""
        raise NotImplementedError

    async def _drain(self) -> None:
        """Wait for the work that leaving the block normally lets finish."""

    def _start(self) -> Future[None]:
        if self._loop is not None:
            raise RuntimeError(f"{self._title} has been entered before. Make a new one")
        name = f"{self._connections.name}/{self._role}-ranks"
        if (parent := self._parent) is None:
            backend = self._connections.backend
            joining = aiocoll.join(name, rank=0, world_size=1, label=self._label, backend=backend)
        else:
            ranks = range(parent.world_size)
            joining = lowlevel.join_subgroup(
                parent, name, ranks, heartbeat_timeout=_HEARTBEAT_SECONDS, check=True
            )
        # Not new_event_loop(): that would obey the application's policy.
        loop = self._loop = asyncio.SelectorEventLoop()
        opened: Promise[None] = self._promise()

        def run() -> None:
            try:
                loop.run_until_complete(self._live(joining, opened))
            finally:
                loop.close()
                self._ended.set_result(None)

        threading.Thread(target=run, name=f"aiocoll-{self._role}", daemon=True).start()
        return opened

    def _call(self, callback: Callable[[], object]) -> None:
        """Have the party's loop call it, unless the party has ended."""
        with self._lock:
            if self._loop is not None and self._error is None:
                self._loop.call_soon_threadsafe(callback)

    def _promise(self, *, expected: bool = True) -> Promise[Any]:
        """A promise that fails when the party ends, unless `_resolve` comes first."""
        if self._loop is None:
            raise RuntimeError(f"{self._title} works only inside `async with` or `with`")
        promise: Promise[Any] = Promise()
        with self._lock:
            if self._error is None:
                self._promises.add(promise)
            else:
                promise.set_exception(self._error)
        if expected:
            unlogged(promise)
        return promise

    def _resolve(self, promise: Promise[T], outcome: T | Exception) -> None:
        with self._lock:
            self._promises.remove(promise)
        if isinstance(outcome, Exception):
            promise.set_exception(outcome)
        else:
            promise.set_result(outcome)

    def _submit(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Run work on the party's loop. Its failure is the caller's alone."""
        promise: Promise[T] = self._promise(expected=False)

        async def run() -> None:
            try:
                self._resolve(promise, await work())
            except Exception as error:
                self._resolve(promise, self._explain(error))

        self._call(lambda: self._error or self._spawn(run()))
        return promise

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task, on the party's loop. Its failure ends the party."""

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._failure = self._failure or self._explain(error)
                self._stopping.set()

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        return task

    def _explain(self, error: Exception) -> Exception:
        """The loss of one of the party's own ranks is the cause of whatever fails after it."""
        if self._own is None or not (lost := self._own.lost_ranks):
            return error
        labels = self._own.labels
        names = ", ".join(f"{rank} ({labels[rank]})" for rank in lost)
        return aiocoll.PeerLostError(
            f"{self._title} has ended, because it lost its rank {names}. Leave the block, and "
            "enter a new one with a whole group",
            lost,
        )

    async def _live(self, joining: Join[Group], opened: Promise[None]) -> None:
        async def watch(group: Group) -> None:
            await unlogged(group.wait_lost())
            raise aiocoll.PeerLostError("a rank was lost")

        async def begin() -> None:
            self._own = await joining
            self._side = Side(self._own)
            self._spawn(watch(self._own))
            await self._open()
            self._resolve(opened, None)

        async def left() -> None:
            await self._leaving.wait()
            await self._drain()

        self._spawn(begin())
        await race(self._stopping.wait(), left())
        while self._tasks:
            await cancel(self._tasks)
        error = self._failure or aiocoll.GroupClosedError(f"{self._title} is closed")
        with self._lock:
            self._error = error
        for promise in self._promises:
            promise.set_exception(error, expected=self._failure is None)
        self._promises.clear()
        self._buffers.clear()
        await self._connections.close()
        if self._own is not None:
            await _leave(self._side)


async def _leave(side: Side) -> None:
    with suppress(aiocoll.CollectiveError, TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            await side.gather(None, "leave")
    side.group.abort()
    await side.group.close()
