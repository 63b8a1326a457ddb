"""Hands one rank's operations to its backend, in the order in which they were called."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeVar

from aiocoll._core.errors import CollectiveError, GroupClosedError
from aiocoll._core.future import Future
from aiocoll._core.limits import MAX_PENDING
from aiocoll._core.timers import Deadlines
from aiocoll._core.validation import check_seconds, decode_key
from aiocoll._cuda.scheduler import Scheduler
from aiocoll._diagnostics.stats import Stats, Tally
from aiocoll._diagnostics.trace import Trace
from aiocoll._ops.steps import Plan, RankInfo
from aiocoll._runtime.base_operation import BaseOperation
from aiocoll._runtime.failures import explain
from aiocoll._runtime.fast_path import FastPath, FastPathFuture
from aiocoll._runtime.operation import Operation, refusal
from aiocoll._runtime.receive import Inbox, Receive
from aiocoll.backend import PEEK, WATCH, Aborted, Lost, MatchingBackend, Outcome, Waiting

T = TypeVar("T")

_MESSAGES = {"send": "send", "send_object": "send", "recv": "recv", "recv_object": "recv"}
# These may have to put an array on a GPU without having been shown one.
_UNPROMPTED = frozenset({"recv", "recv_object", "scatter", "broadcast_object", "allgather_object"})


class Dispatcher:
    """An operation that has to pack its arrays first keeps its place in its key's lane."""

    def __init__(
        self,
        name: str,
        info: RankInfo,
        backend: MatchingBackend,
        scheduler: Scheduler,
        *,
        op_timeout: float,
        heartbeat_timeout: float,
        trace: Trace | None,
    ) -> None:
        self.name = name
        self.info = info
        self.gpu = info.gpu
        self.backend = backend
        self.scheduler = scheduler
        self.carries_host = scheduler.carries_host
        scheduler.break_group = self.break_group
        self.poll: Any = backend.poll
        self.heartbeat_timeout = heartbeat_timeout
        self.closed = False
        self.exiting = False
        self.lock = threading.RLock()
        self.operations: dict[Operation[Any], None] = {}
        self.deadlines = Deadlines()
        self.inbox = Inbox(self)
        self.tally = Tally()
        self._trace = trace
        self._broken = False
        self._op_timeout = op_timeout
        self._lanes: dict[object, deque[Operation[Any]]] = {}
        self._in_lanes = 0
        self.fast_path = FastPath(self, op_timeout, allowed=not (trace or self.carries_host))

    def start(
        self, kind: str, key: bytes, peer: int | None, plan: Plan[T], timeout: object
    ) -> Future[T]:
        self.require_open(kind)
        receiving = _MESSAGES.get(kind) == "recv"
        if kind in _UNPROMPTED:
            self.gpu.note_caller()
        try:
            seconds = self._op_timeout if timeout is None else check_seconds(timeout, "timeout")
            if self._pending() >= MAX_PENDING:
                raise ValueError(f"{MAX_PENDING} operations are pending already. Await more often")
            step = next(plan)
        except Exception as error:
            refused = Operation(self, kind, key, peer, plan)
            refused._first = refusal(error)
            self.admit(refused)
            error.add_note(
                f"In {refused._label()}, on rank {self.info.rank}. The call counts: the ranks "
                "that it meets get WithdrawnError, so make it again only if they do."
            )
            raise
        operation = (Receive if receiving else Operation)(self, kind, key, peer, plan)
        self.operations[operation] = None
        self.tally.operations[kind] += 1
        if self._trace:
            self._trace.follow(operation)
        operation._launch(step, None if seconds == math.inf else seconds)
        if receiving:
            self.inbox.sort(key)
        if operation._carried is not None or (receiving and self.scheduler.started):
            operation._drive(WATCH)  # Other ranks' GPUs wait while its turn goes unnoticed.
        elif self._broken or self.closed:
            operation._drive(PEEK)  # A closed backend may have no thread left to report it.
        return operation

    def require_open(self, action: str) -> None:
        if self.closed:
            raise GroupClosedError(
                f"group {self.name!r} is closed on rank {self.info.rank}, so {action} cannot "
                "start. Join it again"
            )

    def admit(self, operation: Operation[Any]) -> None:
        """Give a new operation its place."""
        with self.lock:
            if operation._first is not None and not (
                self._lanes and _lane_of(operation) in self._lanes
            ):
                operation._take_turn()
                return
            self._lanes.setdefault(_lane_of(operation), deque()).append(operation)
            self._in_lanes += 1
            self._choose_shortcut()

    def advance(self, operation: Operation[Any]) -> None:
        """An operation in a lane has become ready."""
        started = []
        with self.lock:
            lane = self._lanes.get(_lane_of(operation))
            while lane and lane[0]._first is not None:
                started.append(lane.popleft())
                self._in_lanes -= 1
                started[-1]._take_turn()
            if not lane:
                self._lanes.pop(_lane_of(operation), None)
                self._choose_shortcut()
        for each in started:
            each._drive(WATCH)

    def unfinished(self) -> list[BaseOperation[Any]]:
        tickets = (waiting.ticket for waiting in self.backend.waiting())
        return [
            *self.operations,
            *(ticket for ticket in tickets if isinstance(ticket, FastPathFuture)),
        ]

    def waiting(self) -> list[tuple[BaseOperation[Any], Waiting]]:
        """What the backend has not finished, each with the future that it belongs to."""
        found = []
        for entry in [*self.backend.waiting(), *self.scheduler.waiting()]:
            owner = getattr(entry.ticket.finish, "__self__", None)
            if isinstance(owner, BaseOperation):  # Not the chunks of a staged array.
                found.append((owner, entry))
        return found

    def waiting_of(self, operation: BaseOperation[Any]) -> Waiting | None:
        return next((entry for future, entry in self.waiting() if future is operation), None)

    def give_up(self) -> None:
        """Break the group, since this rank cannot finish what the others count on."""
        self.break_group([self.info.rank])

    def break_group(self, lost: Sequence[int]) -> None:
        with self.lock:
            self._broken = True
            self._choose_shortcut()
        self.scheduler.broken(lost)
        self.backend.close(lost)

    def close(self) -> None:
        """End every operation, and warn the ranks whose GPUs may be counting on one."""
        self.scheduler.close(self._doubtful())
        self.backend.close()

    def _doubtful(self) -> set[int | None]:
        """With whom a CUDA call may have matched, unknown to this rank. None stands for anyone."""
        uses_gpu = self.gpu.device is not None
        return {
            each._peer for each in list(self.operations) if uses_gpu or each._kind in _UNPROMPTED
        }

    def stop_admitting(self) -> None:
        with self.lock:
            self.closed = True
            self._choose_shortcut()

    def disown(self) -> None:
        """In a forked child: what was under way is the parent's, and ends here unlogged."""
        self.lock = threading.RLock()
        self.exiting = True
        self.poll = lambda handle, mode: Aborted()
        self.inbox = Inbox(self)
        self.scheduler.disown()
        for operation in self.operations:
            operation._disown()
        self.stop_admitting()

    def label(self, kind: str, key: bytes, peer: int | None) -> str:
        """Name the group and an operation, for a message."""
        text = f"group {self.name!r}: {kind}"
        if kind not in _MESSAGES:
            return f"{text} with key {decode_key(key)!r}" if key else text
        direction = "to" if _MESSAGES[kind] == "send" else "from"
        whom = "any rank" if peer is None else f"rank {peer}"
        return f"{text} {direction} {whom} with tag {decode_key(key)!r}"

    @staticmethod
    def counts_as(kind: str) -> str:
        """The simplest call that takes the same turn as an operation of this kind."""
        return _MESSAGES.get(kind, "barrier")

    def explain(self, outcome: Outcome, label: str, *, receives: bool = False) -> CollectiveError:
        if isinstance(outcome, Lost):
            self.scheduler.broken(outcome.ranks)
        error = explain(outcome, label, self.info.rank, receives=receives)
        self.tally.failures[type(error).__name__] += 1
        return error

    def stats(self) -> Stats:
        # Counted one by one while the backend may also hold the chunks of a staged array.
        pending = (
            len(self.waiting()) + self._in_lanes if self.scheduler.pending() else self._pending()
        )
        return self.tally.stats(self.backend, self.info.rank, pending)

    def _pending(self) -> int:
        return self.backend.pending() + self._in_lanes + self.scheduler.pending()

    def _choose_shortcut(self) -> None:
        self.fast_path.allow(not (self._lanes or self.closed or self._broken))


def _lane_of(operation: Operation[Any]) -> object:
    return _MESSAGES.get(operation._kind), operation._peer, operation._key
