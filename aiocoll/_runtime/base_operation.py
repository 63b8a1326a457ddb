"""What every operation has, whoever runs it: a name, a way to be withdrawn, and a deadline."""

import math
from functools import partial
from typing import Any, TypeVar

from aiocoll._core.future import Future
from aiocoll._core.outcomes import Aborted, Lost, Outcome, Withdrawn
from aiocoll._diagnostics.history import record
from aiocoll._runtime.failures import overran
from aiocoll._runtime.submitter import Submitter

T = TypeVar("T")

# Standing still is counted in looks, so that no time passes while this process is stopped.
_LOOKS_PER_HEARTBEAT = 4


class BaseOperation(Future[T]):
    """The future of a call to a group."""

    _dispatcher: Submitter
    _kind: str
    _key: bytes
    _peer: int | None

    _began_ns = 0  # Only until it is in the history.
    _closing = False
    _deadline: int | None = None
    _direct: Any = None  # Its call, if native code may launch that on a GPU.
    _ending = False  # It has failed, which is reported once the engine has closed.
    _matched = False  # Known only once a first step has ended.
    _overran: tuple[int, ...] | None = None
    _scheduled = False  # Its latest outcome was a match, for the GPU's scheduler.
    _signature = ""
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
        label, dispatcher = self._label(), self._dispatcher
        if self._ending and not dispatcher.exiting:
            return
        if self._overran is not None and isinstance(outcome, Lost):
            outcome = overran(label, self._overran)
        elif self._closing and isinstance(outcome, Withdrawn):
            outcome = Aborted()
        cause = self._direct and isinstance(outcome, Lost) and dispatcher.scheduler.load().error
        error = dispatcher.explain(cause or outcome, label, receives=self._receives)
        record(dispatcher.native, self, type(error).__name__)

        def fail(_: object = None) -> None:
            self._release()
            self._fail(error, expected=self._withdrawal == "withdrawn" or dispatcher.exiting)

        # The user may refill the arrays at once, so the engine must have stopped writing to them.
        # After a break, the thread that closes the log may not have come that far yet.
        log = dispatcher.log
        ended = log.closed or isinstance(outcome, Lost) or outcome in log.blamed_errors
        stopped = dispatcher.link.engine_closed if log.moving else None
        if self._direct:
            stopped = dispatcher.scheduler.released
        if ended and stopped is not None and not dispatcher.exiting:
            stopped.add_done_callback(fail)
            self._ending = True
        else:
            fail()

    def _lose_match(self) -> None:
        """A signal handler raised while its match was on its way to the GPU's scheduler.

        That may have the call or not, and all later launches would wait for one that it lacks.
        """
        self._dispatcher.give_up()
        lost = Lost((self._dispatcher.rank,))
        if (released := self._dispatcher.scheduler.released) is None:
            return self._end_with(lost)
        released.add_done_callback(lambda _: self._end_with(lost))

    def _release(self) -> None:
        if self._began_ns:
            record(self._dispatcher.native, self, "ok")
        self._dispatcher.operations.pop(self, None)
        if self._deadline is not None:
            self._dispatcher.deadlines.clear(self._deadline)

    def _set_deadline(self, seconds: float) -> None:
        self._deadline = self._dispatcher.deadlines.set(seconds, self._expire)
        if self._done:  # Its end came first, and found no timer to clear.
            self._dispatcher.deadlines.clear(self._deadline)

    def _progress(self) -> tuple[int, tuple[int, ...]]:
        """Zero until its data has begun to move, and then a count that changes when any does."""
        raise NotImplementedError

    def _expire(self) -> None:
        self._withdraw("timeout")
        self._look_later(0, 0)

    def _look_later(self, progress: int, looks: int) -> None:
        dispatcher = self._dispatcher
        if not self._done and dispatcher.heartbeat_timeout != math.inf:
            seconds = dispatcher.heartbeat_timeout / _LOOKS_PER_HEARTBEAT
            self._deadline = dispatcher.deadlines.set(seconds, partial(self._look, progress, looks))

    def _look(self, before: int, looks: int) -> None:
        """Past the deadline, break the group if the data has begun to move and then stopped."""
        if self.done():
            return
        progress, ranks = self._progress()
        looks = looks + 1 if progress and progress == before else 0
        if looks < _LOOKS_PER_HEARTBEAT:
            return self._look_later(progress, looks)
        mine = (each for each in self._dispatcher.log.waiting() if self._owns(each.ticket.finish))
        self._overran = next((each.ranks for each in mine), ranks)
        self._dispatcher.give_up()

    def _owns(self, finish: object) -> bool:
        return getattr(finish, "__self__", None) is self
