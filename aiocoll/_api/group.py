"""`Group`: one rank of a group."""

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from threading import get_ident
from typing import Any, Self, TypeVar, TypeVarTuple

from aiocoll._api.hints import Key
from aiocoll._api.membership import Membership
from aiocoll._api.pending_join import Join
from aiocoll._api.services.channel import Channel
from aiocoll._api.services.scope import Scope, ScopeBlock
from aiocoll._api.services.service import Service
from aiocoll._core.call_keys import scope_name, service_name
from aiocoll._core.future import Future
from aiocoll._runtime.fast_path import scoped_threads
from aiocoll._runtime.lifecycle import GroupRuntime
from aiocoll._runtime.stats import Stats

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Held strongly until they have ended: work goes on whether or not the user keeps the group.
open_groups: dict["Group", None] = {}


class Group(Membership):
    """One rank of a group, made by `aiocoll.join`. It belongs to no loop and no thread.

    Each operation starts at the call and returns a `Future`; its arrays belong to it until that is
    done. Without ``key``, the k-th collective here meets the k-th on the other ranks; with one, the
    k-th use of that key does. ``timeout`` is in seconds: None takes the group's ``op_timeout``. On
    a GPU it follows the work already on ``stream``, by default the library's current one.
    """

    def __init__(
        self, runtime: GroupRuntime, parent_ranks: Sequence[int | None] | None = None
    ) -> None:
        super().__init__(runtime, parent_ranks)
        open_groups[self] = None
        runtime.ended.add_done_callback(lambda _: open_groups.pop(self, None))

    @property
    def name(self) -> str:
        """The name that the group was joined with, by which `aiocoll.get_group` finds it."""
        return self._dispatcher.name

    @property
    def backends(self) -> dict[str, str]:
        """The backend's name for each device type. That for CUDA is there once it has opened."""
        host, cuda = self._runtime.backend_name, self._runtime.cuda_backend_name
        return {"cpu": host} if cuda is None else {"cpu": host, "cuda": cuda}

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"on {self._runtime.backend_name}"
        return f"<aiocoll.Group {self.name!r}, rank {self.rank} of {self.world_size}, {state}>"

    def channel(self, peer: int, *, name: str = "default", capacity: int = 2) -> Channel:
        """Open a two-way stream of arrays and objects with one rank, which opens it too.

        It waits for nothing. A name may be opened again: the k-th opening here meets the k-th
        there. ``op_timeout`` does not apply to a channel, so use a cancel scope for a deadline.

        Args:
            peer: The rank at the other end.
            name: Tells the channels between two ranks apart.
            capacity: How many items may travel ahead of the reader in each direction, from 1 to
                1,024. Both ends give the same.

        Raises:
            TypeError, ValueError: For a bad argument.
            GroupClosedError: This rank has closed the group.

        Example::

            async with group.channel(group.rank - 1) as source:
                async for batch in source:
                    ...
        """
        return Channel(self._dispatcher, peer, name, capacity)

    def withdraw(self, key: Key) -> None:
        """Give up a key on every rank: its unmatched uses, and all later ones.

        Those calls raise `WithdrawnError`. Any one rank may do this.

        Args:
            key: As given to the collectives.

        Raises:
            GroupClosedError: This rank has closed the group.
        """
        encoded = self._encode_here(key)
        self._dispatcher.require_open("withdraw")
        self._dispatcher.native.ban(encoded)

    def scope(self, key: Key, timeout: float | None = None) -> ScopeBlock:
        """An async or plain context manager for one request, which gives a `Scope`.

        Every rank enters it, in any order among other scopes. Its calls pair only with those of
        the same scope. Leaving by an exception or a cancellation withdraws it on every rank, also
        on one that comes later. Leaving always waits until none of its calls can write an array.

        Args:
            key: The same on every rank. The k-th scope with a key meets the k-th on the others.
            timeout: Seconds from entering, after which its calls fail on every rank.

        Raises:
            ValueError: A scope with that key is open on this rank.
            CollectiveError: A call that nobody awaited has failed.

        Example::

            async with group.scope(request_id, timeout=5) as scope:
                total = await scope.allreduce(shard @ x)
        """
        return ScopeBlock(self._runtime, scope_name(self._encode_here(key)), timeout)

    def serve(
        self,
        handler: Callable[[Scope, *Arguments], Awaitable[T]],
        *,
        name: str = "default",
        limit: int = 256,
    ) -> AbstractAsyncContextManager[Service[*Arguments, T]]:
        """An async context manager that runs ``handler`` here for each `Service.call` of any rank.

        Every rank enters it. The block ends when every rank has left its body and the calls have
        drained, so a rank that only follows has ``pass`` there. A body that awaits `shrink`,
        `grow` or `replace` goes on with the new group, and this service has then ended.

        Args:
            handler: Called as ``await handler(scope, *args)``, with a `Scope` for that call alone.
            name: Tells services of one group apart.
            limit: How many calls may run at once in the whole group. Further callers wait. Calls
                that a handler makes do not count.

        Raises:
            MismatchError: The ranks' handlers or limits differ.
            PeerLostError: A rank was lost. This and the next two cancel the body.
            RemoteError: The body raised on another rank.
            WithdrawnError: The block was cancelled on another rank.

        Example::

            async def predict(scope, x):
                return await scope.allreduce(shard @ x)

            async with group.serve(predict) as service:
                y = await service.call(x, timeout=5)
        """
        from aiocoll._api.services.serving import serve  # Most programs never load it.

        if not isinstance(name, str):
            raise TypeError(f"a service's name must be a str, not {type(name).__name__}")
        return serve(self._runtime, service_name(self._encode_here(name)), handler, limit)

    def stats(self) -> Stats:
        """Counts, bytes, and the time spent waiting for each other rank."""
        return self._dispatcher.stats()

    def dump_trace(self, path: str | os.PathLike[str]) -> Future[Path]:
        """Write this rank's last 10,000 operations and its pending ones, for Perfetto.

        It needs no setting and no other rank, and works on a broken or closed group too. The
        future gives the file's path once that is written, which is done off the loop.

        Args:
            path: The file. For a folder, one that exists or ends with a slash, each rank names
                its own file in it, and ``aiocoll trace`` merges them.

        Raises:
            OSError: From the future, if the file cannot be written.

        Example::

            await group.dump_trace("traces/")
        """
        return self._runtime.trace.dump(path)

    def _regroup(self, *how: Any) -> Join[Self]:
        join = super()._regroup(*how)
        join._watchers = self._dispatcher.regroup_watchers
        return join

    def _encode_here(self, key: Key) -> bytes:
        """As the other ranks see it, also if this thread is in a `ThreadScope`."""
        encoded = self._encode(key)
        scope = scoped_threads.get(get_ident())
        return encoded if scope is None else scope._rename(encoded)
