"""What every operation has, whoever runs it: a name, a way to be withdrawn, and a deadline."""

from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from aiocoll._core.future import Future
from aiocoll._runtime.failures import overran
from aiocoll.backend import Aborted, Lost, Outcome, Withdrawn

if TYPE_CHECKING:
    from aiocoll._runtime.dispatcher import Dispatcher

T = TypeVar("T")

# A match that wins the race with its deadline gets this long to finish before the group breaks.
_GRACE_SECONDS = 1.0


class BaseOperation(Future[T]):
    _dispatcher: "Dispatcher"
    _kind: str
    _key: bytes
    _peer: int | None

    _closing = False
    _deadline: int | None = None
    _matched = False  # Known only once a first step has ended.
    _overran: tuple[int, ...] | None = None
    _withdrawal: str | None = None

    def withdraw(self) -> None:
        self._withdraw("withdrawn")

    @property
    def _receives(self) -> bool:
        return self._dispatcher.counts_as(self._kind) == "recv"

    def _label(self) -> str:
        return self._dispatcher.label(self._kind, self._key, self._peer)

    def _withdraw(self, reason: str) -> None:
        raise NotImplementedError

    def _withdraw_for_close(self) -> None:
        self._closing = True
        self.withdraw()

    def _end_with(self, outcome: Outcome) -> None:
        """Fail, with the error that explains this outcome."""
        label = self._label()
        if self._overran is not None and isinstance(outcome, Lost):
            outcome = overran(label, self._overran)
        elif self._closing and isinstance(outcome, Withdrawn):
            outcome = Aborted()
        error = self._dispatcher.explain(outcome, label, receives=self._receives)
        self._release()
        self._fail(error, expected=self._withdrawal == "withdrawn" or self._dispatcher.exiting)

    def _release(self) -> None:
        if self._deadline is not None:
            self._dispatcher.deadlines.clear(self._deadline)

    def _set_deadline(self, seconds: float) -> None:
        self._deadline = self._dispatcher.deadlines.set(seconds, self._expire)

    def _expire(self) -> None:
        self._withdraw("timeout")
        self._await_verdict(monotonic() + self._dispatcher.heartbeat_timeout)

    def _await_verdict(self, until: float) -> None:
        if not self.done():
            grace = min(_GRACE_SECONDS, self._dispatcher.heartbeat_timeout)
            self._deadline = self._dispatcher.deadlines.set(grace, partial(self._overdue, until))

    def _overdue(self, until: float) -> None:
        if self.done():
            return
        waiting = self._dispatcher.waiting_of(self)
        # With nothing in the backend it is busy with local work, which waits for no one.
        if waiting is None or not (waiting.matched or self._matched or monotonic() >= until):
            self._await_verdict(until)
        else:
            self._overran = waiting.ranks
            self._dispatcher.give_up()
