"""`Dispatcher`: starts one rank's operations, and knows which are unfinished."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from time import monotonic_ns
from typing import Any, TypeVar

from aiocoll._core.errors import GroupClosedError
from aiocoll._core.future import PEEK, WATCH, Future
from aiocoll._core.limits import MAX_PENDING
from aiocoll._core.locks import new_lock
from aiocoll._core.outcomes import Aborted
from aiocoll._core.threads import run_soon
from aiocoll._core.validation import check_seconds
from aiocoll._diagnostics import history
from aiocoll._log.endpoint import Waiting
from aiocoll._log.link import LogLink
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Plan, RankInfo
from aiocoll._runtime.base_operation import BaseOperation
from aiocoll._runtime.fast_path import FastPath, FastPathFuture
from aiocoll._runtime.lazy_scheduler import LazyScheduler
from aiocoll._runtime.operation import Operation, Refusal
from aiocoll._runtime.receive import Inbox, Receive
from aiocoll._runtime.stats import Stats
from aiocoll._runtime.submitter import Submitter

T = TypeVar("T")

# These may have to put an array on a GPU without having been shown one.
_UNPROMPTED = frozenset({"recv", "recv_object", "scatter", "broadcast_object", "allgather_object"})


class Dispatcher(Submitter):
    """Makes an operation of each plan, and offers plain calls to the fast path."""

    def __init__(
        self,
        name: str,
        info: RankInfo,
        link: LogLink,
        scheduler: LazyScheduler,
        *,
        op_timeout: float,
        heartbeat_timeout: float,
        check: bool,
    ) -> None:
        super().__init__(name, link, scheduler, heartbeat_timeout)
        self.info = info
        self.gpu = info.gpu
        self.inbox = Inbox(self)
        self._op_timeout = op_timeout
        self.fast_path = FastPath(self, self.inbox, op_timeout, takes_keys=check)

    def start(
        self,
        kind: str,
        key: bytes,
        peer: int | None,
        plan: Plan[T],
        timeout: object,
        operands: Operands | None,
        make: Callable[..., Operation[T]] | None = None,
    ) -> Future[T]:
        """``make`` stands in for the operation's class, in a call that is not the user's own."""
        self.require_open(kind)
        began_ns = monotonic_ns()
        receiving = self.counts_as(kind) == "recv"
        if kind in _UNPROMPTED and make is None:
            self.gpu.note_caller()
        # A user who fills the group must not stop the notices that end those calls.
        most_pending = MAX_PENDING if make is None else 2 * MAX_PENDING
        make = make or (Receive if receiving else Operation)
        operation = make(self, kind, key, peer, plan, operands)
        if isinstance(operation, Receive):
            operation._inbox = self.inbox
        try:
            try:
                seconds = self._op_timeout if timeout is None else check_seconds(timeout, "timeout")
                if self._pending() >= most_pending and not self._make_room(most_pending):
                    raise ValueError(
                        f"{MAX_PENDING} operations are pending already. Await more often"
                    )
                step = next(plan)
            except Exception as error:
                operation._first = Refusal.of(error)
                self.admit(operation)
                error.add_note(
                    f"In {operation._label()}, on rank {self.rank}. The call counts: the ranks "
                    "that it meets get WithdrawnError, so make it again only if they do."
                )
                operation._release()
                operation._done = True
                raise
            operation._began_ns = began_ns
            self.operations[operation] = None
            self.tally.operations[kind] += 1
            operation._launch(step, None if seconds == math.inf else seconds)
            if receiving:
                self.inbox.sort(key)
        except BaseException:
            if not operation._done:
                run_soon(operation._recover)
            raise
        if operation._carried is not None or (receiving and self.scheduler.started):
            operation._drive(WATCH)  # Other ranks' GPUs wait while its match goes unnoticed.
        elif self.broken or self.closed:
            operation._drive(PEEK)  # A closed log has no thread left to report it.
        return operation

    def learn_repeat(self, t: object, op: object, future: Future[Any]) -> None:
        """``future`` is that of an allreduce with a plan."""
        if isinstance(future, Operation) and (call := future._direct):
            from aiocoll._runtime.repeats import Repeats  # Host arrays never load it.

            self.fast_path.repeats = self.fast_path.repeats or Repeats(self, call.device)
            self.fast_path.repeats.learn(t, op, call, call.program)

    def require_open(self, action: str) -> None:
        if self.closed:
            raise GroupClosedError(
                f"group {self.name!r} is closed on rank {self.rank}, so {action} cannot "
                "start. Join it again"
            )

    def unfinished(self) -> list[BaseOperation[Any]]:
        tickets = (waiting.ticket for waiting in self.log.waiting())
        return [*self.operations, *(each for each in tickets if isinstance(each, FastPathFuture))]

    def waiting(self) -> list[tuple[BaseOperation[Any], Waiting]]:
        """What the log and the GPU have not finished, each with the future that it belongs to."""
        found = []
        for entry in [*self.log.waiting(), *self.scheduler.waiting()]:
            owner = getattr(entry.ticket.finish, "__self__", None)
            if isinstance(owner, BaseOperation):  # Not the parts of a staged array or an object.
                found.append((owner, entry))
        return found

    def moves(self) -> int:
        """A count that changes whenever the data of a large call moves."""
        return self.native.counters()[3] + self.scheduler.moves()

    def close(self) -> None:
        """End every operation."""
        self.scheduler.close()
        self.link.close()

    def stop_admitting(self) -> None:
        with self.lock:
            self.closed = True
            self._state_changed()

    def disown(self) -> None:
        """In a forked child: what was under way is the parent's, and ends here unlogged."""
        self.lock = new_lock()
        self.exiting = True
        self.poll = lambda handle, mode: Aborted()
        self.inbox = Inbox(self)
        self.scheduler.disown()
        for operation in list(self.operations):  # Some end at once.
            operation._disown(self.inbox)
        self.stop_admitting()

    def stats(self) -> Stats:
        waited, calls, nbytes, _, pending = self.native.counters()
        return Stats(
            # Copied first, since other threads add to it.
            operations=dict(Counter(dict(self.tally.operations)) + Counter(calls)),
            failures=dict(self.tally.failures),
            bytes=self.tally.bytes + nbytes,
            pending=pending,
            waited={peer: seconds for peer, seconds in enumerate(waited) if peer != self.rank},
        )

    def recent(self) -> Iterator[history.Span]:
        return history.recent(self.native)

    def _pending(self) -> int:
        return self.native.pending() + len(self.queued) + self.scheduler.pending()

    def _make_room(self, most_pending: int) -> bool:
        # If there is no finished call to end, the collector may just have ended them all.
        return self.native.make_room() or self._pending() < most_pending

    def _state_changed(self) -> None:
        self.fast_path.allow(not (self._queues or self.closed or self.broken))
