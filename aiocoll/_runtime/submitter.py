"""`Submitter`: gives one rank's operations to the log, in call order for each key."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from aiocoll._control.labels import add_legend
from aiocoll._core.call_keys import DRAINED, OUTCOME, decode_key, describe_scope, split_scope
from aiocoll._core.errors import CollectiveError
from aiocoll._core.future import WATCH
from aiocoll._core.locks import new_lock
from aiocoll._core.outcomes import Gone, Lost, Outcome
from aiocoll._core.timers import Deadlines
from aiocoll._log.link import LogLink
from aiocoll._runtime.failures import cut, explain
from aiocoll._runtime.lazy_scheduler import LazyScheduler
from aiocoll._runtime.losses import Losses
from aiocoll._runtime.stats import Tally

_MESSAGES = {"send": "send", "send_object": "send", "recv": "recv", "recv_object": "recv"}


class Queued(Protocol):
    """An operation that may have to wait for those before it."""

    @property
    def _queue(self) -> object:
        """Equal for operations that must reach the log in the order of their calls."""

    @property
    def _ready(self) -> bool:
        """Whether its first call is known."""

    def _enter_log(self) -> None: ...

    def _drive(self, mode: int) -> None: ...


class Submitter:
    """What operations need of their rank. One that is not ready keeps its place in a queue."""

    def __init__(
        self, name: str, link: LogLink, scheduler: LazyScheduler, heartbeat_timeout: float
    ) -> None:
        self.name = name
        self.rank = link.log.rank
        self.labels: Sequence[str] = ()  # Set by the group's runtime.
        self.link = link
        self.log = link.log
        self.native = link.log.native
        self.poll: Any = self.native.poll
        self.scheduler = scheduler
        self.carries_host = scheduler.carries_host
        self.heartbeat_timeout = heartbeat_timeout
        self.closed = self.broken = self.exiting = False
        self.lock = new_lock()
        self.operations: dict[Any, None] = {}
        """The unfinished ones that Python has to end: most have a plan, and some have failed."""
        self.open_scopes: set[bytes] = set()
        self.regroup_watchers: list[Callable[[Any], None]] = []
        """Of the open services, which must not cancel a wait for a shrink or a grow."""
        self.deadlines = Deadlines()
        self.tally = Tally()
        self.losses = Losses(name, self.rank)
        self.queued: set[Queued] = set()
        self._queues: dict[object, deque[Queued]] = {}
        link.on_break = scheduler.break_group = self.break_group

    def admit(self, operation: Queued) -> None:
        """Give a new operation its place."""
        with self.lock:
            if operation._ready and not (self._queues and operation._queue in self._queues):
                return operation._enter_log()
            self._queues.setdefault(operation._queue, deque()).append(operation)
            self.queued.add(operation)
            self._state_changed()

    def advance(self, operation: Queued) -> None:
        """An operation in a queue has become ready."""
        started = []
        with self.lock:
            queue = self._queues.get(operation._queue)
            while queue and queue[0]._ready:
                started.append(queue.popleft())
                self.queued.discard(started[-1])
                started[-1]._enter_log()
            if not queue:
                self._queues.pop(operation._queue, None)
                self._state_changed()
        for each in started:
            each._drive(WATCH)

    def give_up(self) -> None:
        """Break the group, since this rank cannot finish what the others count on."""
        self.break_group([self.rank])

    def break_group(self, lost: Sequence[int]) -> None:
        if not self.broken:  # Later breaks only follow from the first.
            self.losses.add(lost)
        with self.lock:
            self.broken = True
            self._state_changed()
        self.scheduler.broken(lost)
        self.link.close(lost)

    def label(self, kind: str, key: bytes, peer: int | None) -> str:
        """Name the group and an operation, for a message."""
        scope, key = split_scope(key)
        if key in (OUTCOME, DRAINED):
            return f"group {self.name!r}: the end of {describe_scope(scope)}"
        text = f"group {self.name!r}: {kind}"
        if scope:
            text += f" in {describe_scope(scope)}"
        if kind not in _MESSAGES:
            return f"{text} with key {decode_key(key)!r}" if key else text
        direction = "to" if _MESSAGES[kind] == "send" else "from"
        whom = "any rank" if peer is None else f"rank {peer}"
        return f"{text} {direction} {whom} with tag {decode_key(key)!r}"

    @staticmethod
    def counts_as(kind: str) -> str:
        """The simplest call that takes the same place in the log as an operation of this kind."""
        return _MESSAGES.get(kind, "barrier")

    def explain(self, outcome: Outcome, label: str, *, receives: bool = False) -> CollectiveError:
        if isinstance(outcome, Lost) and not self.broken:
            self.break_group(outcome.ranks)
        elif isinstance(outcome, Gone):  # The log can be ahead of the control channel.
            self.losses.add(outcome.ranks)
        error: CollectiveError
        if isinstance(outcome, Lost) and (ends := self.link.cuts.ends_of(outcome)):
            error = cut(label, *map(self.link.paths.ranks_on, sorted(ends)))
        else:
            error = explain(outcome, label, self.rank, receives=receives)
        add_legend(error, self.labels)
        self.tally.failures[type(error).__name__] += 1
        return error

    def _state_changed(self) -> None:
        """Called under the lock when a queue comes or goes, or the group closes or breaks."""
