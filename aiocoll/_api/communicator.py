"""`Communicator`: the collectives and messages that a rank can start."""

from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar, TypeVarTuple

from aiocoll._arrays.dtypes import ReduceOp
from aiocoll._core.future import Future
from aiocoll._core.validation import check_rank, encode_key
from aiocoll._ops import fixed_size, p2p, variable_size
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Plan
from aiocoll._runtime.lifecycle import GroupRuntime

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
Key = str | int

# The `Scope` of each thread that is in one. Its operations do not take the fast path.
scoped_threads: dict[int, Any] = {}


class Communicator:
    """The base class that gives a group its operations."""

    def __init__(self, runtime: GroupRuntime) -> None:
        self._runtime = runtime
        self._dispatcher = runtime.dispatcher
        self._fast_path = runtime.dispatcher.fast_path
        self._info = runtime.dispatcher.info
        self._check = runtime.settings.check

    @property
    def rank(self) -> int:
        return self._info.rank

    @property
    def world_size(self) -> int:
        return self._info.size

    def allreduce(
        self,
        t: T,
        op: ReduceOp | str = "sum",
        *,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[T]:
        """Reduce ``t`` in place on every rank. A list or dict of arrays is one operation."""
        if (
            timeout is None
            and stream is None
            and (key is None or self._check)
            and not scoped_threads
        ):
            # Spelled out, since every call here is a tenth of a small operation's time.
            take = self._fast_path.take_plain
            future: Future[T] | None = take(self._dispatcher, "allreduce", key, None, t, op, None)
        else:
            future = self._offer("allreduce", None, t, op, None, key, timeout, stream)
        if future is not None:
            return future
        if self._fast_path.repeats and stream is None and not scoped_threads:
            encoded = b"" if key is None else self._encode(key)
            if future := self._fast_path.offer_repeat(t, op, encoded, timeout):
                return future
        future = self._collective("allreduce", key, timeout, stream, fixed_size.allreduce, t, op)
        self._dispatcher.learn_repeat(t, op, future)
        return future

    def reduce(
        self,
        t: T,
        root: int = 0,
        *,
        op: ReduceOp | str = "sum",
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[T]:
        """Reduce into the root's ``t``. The other ranks' stays as it is."""
        if future := self._offer("reduce", root, t, op, None, key, timeout, stream):
            return future
        return self._collective("reduce", key, timeout, stream, fixed_size.reduce, t, root, op)

    def broadcast(
        self,
        t: T,
        root: int = 0,
        *,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[T]:
        """Copy the root's ``t`` into every rank's. A list or dict of arrays is one operation."""
        if future := self._offer("broadcast", root, t, None, None, key, timeout, stream):
            return future
        return self._collective("broadcast", key, timeout, stream, fixed_size.broadcast, t, root)

    def allgather(
        self,
        t: Any,
        *,
        out: Any = None,
        concat: bool = False,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Stack every rank's ``t``, or with ``concat`` join them on dimension 0.

        ``out`` is an array of that shape, or a list with an array for each rank.
        """
        if future := self._offer("allgather", None, t, concat, out, key, timeout, stream):
            return future
        make_plan = fixed_size.allgather
        return self._collective("allgather", key, timeout, stream, make_plan, t, out, concat)

    def gather(
        self,
        t: Any,
        root: int = 0,
        *,
        out: Any = None,
        concat: bool = False,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """As `allgather` on the root. Elsewhere it gives None and ignores ``out``."""
        make_plan = fixed_size.gather
        return self._collective("gather", key, timeout, stream, make_plan, t, root, out, concat)

    def allgatherv(
        self, t: Any, *, key: Key | None = None, timeout: float | None = None, stream: Any = None
    ) -> Future[list[Any]]:
        """List every rank's ``t``. Their first dimensions may differ."""
        return self._collective("allgatherv", key, timeout, stream, variable_size.allgatherv, t)

    def reduce_scatter(
        self,
        t: Any,
        op: ReduceOp | str = "sum",
        *,
        out: Any = None,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Reduce ``t``, and give each rank its share of dimension 0."""
        if future := self._offer("reduce_scatter", None, t, op, out, key, timeout, stream):
            return future
        make_plan = fixed_size.reduce_scatter
        return self._collective("reduce_scatter", key, timeout, stream, make_plan, t, op, out)

    def scatter(
        self,
        t: Any = None,
        root: int = 0,
        *,
        out: Any = None,
        like: Any = None,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Give each rank its share of dimension 0 of the root's array, or its item of a list."""
        make_plan = variable_size.scatter
        return self._collective("scatter", key, timeout, stream, make_plan, t, root, out, like)

    def alltoall(
        self,
        t: Any,
        *,
        out: Any = None,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Send part i of ``t`` to rank i: equal shares of dimension 0, or the items of a list."""
        if future := self._offer("alltoall", None, t, None, out, key, timeout, stream):
            return future
        make_plan = variable_size.alltoall if isinstance(t, list | tuple) else fixed_size.alltoall
        return self._collective("alltoall", key, timeout, stream, make_plan, t, out)

    def barrier(self, *, key: Key | None = None, timeout: float | None = None) -> Future[None]:
        """Resolve once every rank has called it."""
        if future := self._offer("barrier", None, None, None, None, key, timeout, None):
            return future
        encoded = b"" if key is None else self._encode(key)
        return self._start("barrier", encoded, None, fixed_size.barrier(), timeout, None)

    def broadcast_object(
        self,
        o: Any = None,
        root: int = 0,
        *,
        like: Any = None,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Give every rank the root's object: plain values and arrays, nested. Never pickle."""
        make_plan = variable_size.broadcast_object
        return self._collective("broadcast_object", key, timeout, stream, make_plan, o, root, like)

    def allgather_object(
        self,
        o: Any,
        *,
        like: Any = None,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[list[Any]]:
        """List every rank's object."""
        make_plan = variable_size.allgather_object
        return self._collective("allgather_object", key, timeout, stream, make_plan, o, like)

    def send(
        self, t: Any, dst: int, *, tag: Key = 0, timeout: float | None = None, stream: Any = None
    ) -> Future[None]:
        """Resolve once a receive has taken ``t``. To exchange, start both before awaiting."""
        if (
            stream is None
            and not (scoped_threads and get_ident() in scoped_threads)
            and (future := self._fast_path.offer("send", tag, dst, t, None, None, timeout))
        ):
            return future
        dst, key = self._peer(dst, "dst"), encode_key(tag, "tag")
        operands = Operands(self._info, stream)
        return self._start("send", key, dst, p2p.send(operands, t, dst), timeout, operands)

    def recv(
        self,
        src: int | None,
        *,
        tag: Key = 0,
        out: Any = None,
        like: Any = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Take the next array from ``src``, or from any rank if it is None."""
        if (
            out is not None
            and like is None
            and stream is None
            and not (scoped_threads and get_ident() in scoped_threads)
        ):
            with self._dispatcher.lock:
                if self._dispatcher.inbox.undisturbed() and (
                    future := self._fast_path.offer("recv", tag, src, None, None, out, timeout)
                ):
                    return future
        src, key = None if src is None else self._peer(src, "src"), encode_key(tag, "tag")
        operands = Operands(self._info, stream)
        plan = p2p.recv(operands, src, out, like)
        return self._start("recv", key, src, plan, timeout, operands)

    def send_object(
        self, o: Any, dst: int, *, tag: Key = 0, timeout: float | None = None, stream: Any = None
    ) -> Future[None]:
        """As `send`, for an object."""
        dst, key = self._peer(dst, "dst"), encode_key(tag, "tag")
        operands = Operands(self._info, stream)
        plan = p2p.send_object(operands, o, dst)
        return self._start("send_object", key, dst, plan, timeout, operands)

    def recv_object(
        self,
        src: int | None,
        *,
        tag: Key = 0,
        like: Any = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """As `recv`, for an object."""
        src, key = None if src is None else self._peer(src, "src"), encode_key(tag, "tag")
        operands = Operands(self._info, stream)
        plan = p2p.recv_object(operands, src, like)
        return self._start("recv_object", key, src, plan, timeout, operands)

    def _offer(
        self,
        kind: str,
        root: object,
        t: object,
        option: object,
        out: object,
        key: object,
        timeout: object,
        stream: object,
    ) -> Future[Any] | None:
        """Start a collective on the fast path, if that takes it."""
        if stream is not None or (key is not None and not self._check):
            return None
        if scoped_threads and get_ident() in scoped_threads:
            return None
        return self._fast_path.offer(kind, key, root, t, option, out, timeout)

    def _collective(
        self,
        kind: str,
        key: object,
        timeout: object,
        stream: object,
        make_plan: Callable[[Operands, *Arguments], Plan[Any]],
        *arguments: *Arguments,
    ) -> Future[Any]:
        operands = Operands(self._info, stream)
        plan = make_plan(operands, *arguments)
        encoded = b"" if key is None else self._encode(key)
        return self._start(kind, encoded, None, plan, timeout, operands)

    def _start(
        self,
        kind: str,
        key: bytes,
        peer: int | None,
        plan: Plan[Any],
        timeout: object,
        operands: Operands | None,
    ) -> Future[Any]:
        future: Future[Any]
        if scoped_threads and (scope := scoped_threads.get(get_ident())):
            future = scope.start(self, kind, key, peer, plan, timeout, operands)
        else:
            future = self._dispatcher.start(kind, key, peer, plan, timeout, operands)
        if operands is not None:
            future._made = operands.made
            if operands.handoff is not None:
                future._handoff = operands.handoff
        return future

    def _peer(self, value: object, name: str) -> int:
        return check_rank(value, name, self._info.size)

    def _encode(self, key: object) -> bytes:
        if not self._check:
            raise ValueError(
                f"group {self._dispatcher.name!r} was joined with check=False, which refuses keys"
            )
        return encode_key(key)
