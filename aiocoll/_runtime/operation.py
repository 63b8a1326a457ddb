"""`Operation`: the future of a call that has a plan, which it runs step by step."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from aiocoll._core.errors import ResultError
from aiocoll._core.future import WATCH, Future
from aiocoll._core.outcomes import DONE, LAUNCHED, Done, Mismatch, Outcome, Received, Withdrawn
from aiocoll._core.threads import run_soon
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Disagreement, Plan, Refused, Step
from aiocoll._runtime.base_operation import BaseOperation
from aiocoll._runtime.submitter import Submitter
from aiocoll.backend import Call

T = TypeVar("T")

_MAX_WHY = 300
_SUCCESSES = Done, Received


class Refusal(NamedTuple):
    """What the other ranks are told about a call that was not made."""

    reason: str
    why: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        why = f"{type(error).__name__}: {error}"[:_MAX_WHY]
        return cls("refused", why.encode(errors="replace").decode())


class Operation(BaseOperation[T]):
    """One thread at a time moves it on: whichever learns that its current step has ended."""

    # The call that takes this operation's place in the log, or why there is none, until it does.
    _first: Call | Refusal | None = None
    _handle: object = None
    # A call for the GPU, while the log matches its stand-in.
    _carried: Call | None = None
    _stand_in: Call | None = None
    _moves = 0  # How often a thread has begun to move it on, after the caller.
    _has_result = False
    _blocked = False  # It waits for earlier operations that use its memory.

    def __init__(
        self,
        dispatcher: Submitter,
        kind: str,
        key: bytes,
        peer: int | None,
        plan: Plan[T],
        operands: Operands | None,
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._kind = kind
        self._key = key
        self._peer = peer
        self._plan = plan
        self._operands = operands

    @property
    def _queue(self) -> object:
        return self._dispatcher.counts_as(self._kind), self._peer, self._key

    @property
    def _ready(self) -> bool:
        return self._first is not None

    def _launch(self, step: Step, timeout: float | None) -> None:
        """Take the plan's first step, in the caller."""
        if isinstance(step, Call):
            self._first = step
        self._dispatcher.admit(self)
        if not isinstance(step, Call):
            self._do_later(step)
        if timeout is not None:
            self._set_deadline(timeout)

    def _enter_log(self) -> None:
        """Count this operation against its key. The dispatcher's lock is held."""
        first, self._first = self._first, None
        if isinstance(first, Call):
            first.key, first.finish = self._key, self._finish
            self._signature = first.signature
            self._submit(first)
            if self._withdrawal is not None:
                self._withdraw_first_step(self._withdrawal)
        elif first is not None and (first.reason == "refused" or not self._receives):
            kind = self._dispatcher.counts_as(self._kind)
            self._dispatcher.native.refuse(kind, self._key, self._peer, *first)

    def _submit(self, call: Call) -> None:
        dispatcher = self._dispatcher
        dispatcher.tally.add_call(call)
        if type(call) is not Call or (dispatcher.carries_host and not call.encrypted):
            carried, call = call, dispatcher.scheduler.load().stand_in(call)
            self._carried, self._stand_in = carried, call
            if call.program:
                self._direct, carried.program = carried, call.program
        dispatcher.native.submit(call, self)
        if self._direct and self._operands and (handoff := self._operands.handoff):
            handoff.when_wanted(self._watch_launch)

    def _watch_launch(self) -> None:
        if (handle := self._handle) is not None and self._dispatcher.native.watch_launch(handle):
            self._finish(LAUNCHED)

    def _withdraw(self, reason: str) -> None:
        with self._dispatcher.lock:
            if self._withdrawal is not None or self._matched:
                return
            self._withdrawal = reason
            self._withdraw_first_step(reason)
        self._leave_queue()

    def _withdraw_first_step(self, reason: str) -> None:
        """Another thread may end that step at any moment, with no lock, and submit the next."""
        # Read in this order, a handle cannot be that of a later step.
        handle = self._handle
        if handle is not None and not self._matched:
            self._dispatcher.native.withdraw(handle, reason)

    def _leave_queue(self) -> None:
        """End at once if withdrawn while it waits for others, which may take for ever."""
        dispatcher, reason = self._dispatcher, self._withdrawal
        with dispatcher.lock:
            waits = self._blocked or (self in dispatcher.queued and isinstance(self._first, Call))
            if reason is None or not waits:
                return
            self._blocked, self._first = False, Refusal(reason)
        dispatcher.advance(self)
        late = (dispatcher.rank,) if reason == "timeout" else ()
        self._end_with(Withdrawn(dispatcher.rank, reason, late))

    def _disown(self, inbox: Any) -> None:
        """A forked child lacks the thread that was moving it on, so its next poll ends it."""
        self._handle = object()

    def _progress(self) -> tuple[int, tuple[int, ...]]:
        if (handle := self._handle) is None:
            return self._dispatcher.scheduler.progress(self._finish)
        direct, scheduler = self._direct, self._dispatcher.scheduler
        if direct and not scheduler.load().has_begun_directly(direct.ready):
            return 0, ()
        return self._dispatcher.native.progress(handle), ()

    def _drive(self, mode: int) -> None:
        while (handle := self._handle) is not None:
            taken: list[Outcome | None] = []
            move = self._moves + 1
            try:
                # In one step, since a signal handler may raise between any two.
                taken.extend(map(self._dispatcher.poll, (handle,), (mode,)))
                if taken[0] is None:
                    return
                self._resume(taken[0])
            except BaseException:
                if taken and taken[0] is not None:
                    resume, recover = partial(self._finish, taken[0]), partial(self._recover, move)
                    run_soon(resume if self._handle is handle else recover)
                raise
            if self._carried is not None:
                mode = mode or WATCH  # Other ranks' GPUs wait while its match goes unnoticed.

    def _recover(self, move: int = 0) -> None:
        """A signal handler raised in the thread that was making that move. This is another."""
        if self._done or self._has_result:
            self._release()
            self._complete()
        elif self._handle is not None:
            self._drive(WATCH)
        elif self._moves > move:
            return  # The move was whole, and some thread makes the next.
        elif self._scheduled:
            self._lose_match()
        else:
            self._break_off(InterruptedError("a signal handler raised in the middle of it"))

    def _finish(self, outcome: Outcome = DONE, /) -> None:
        if outcome is not LAUNCHED:
            self._resume(outcome)
            self._drive(WATCH)
        elif direct := self._direct:
            direct.queued(direct.done)

    def _resume(self, outcome: Outcome) -> None:
        self._moves += 1
        self._scheduled = getattr(outcome, "sequence", None) is not None
        self._handle = None
        carried, stand_in = self._carried, self._stand_in
        self._carried = self._stand_in = None
        if isinstance(outcome, _SUCCESSES):
            self._direct = None
            if carried is not None and outcome.sequence is not None:
                return self._dispatcher.scheduler.load().run(carried, stand_in, outcome)
            self._matched = True
            self._advance(outcome)
        else:
            self._end_with(outcome)

    def _do_later(self, step: Callable[[], object] | Future[None]) -> None:
        if isinstance(step, Future):
            self._blocked = True
            # On a worker, or a chain of operations on one array would recurse.
            step.add_done_callback(lambda _: run_soon(self._unblock))
        else:
            run_soon(partial(self._work, step))

    def _unblock(self) -> None:
        with self._dispatcher.lock:
            blocked, self._blocked = self._blocked, False
        if blocked:
            self._work(lambda: None)

    def _work(self, job: Callable[[], object]) -> None:
        self._moves += 1
        try:
            result = job()
        except Refused as refused:
            self._dispatcher.native.refuse("barrier", refused.key, None, *Refusal.of(refused.error))
            self._end_with(refused.error)
        except Exception as error:
            self._break_off(error)
        else:
            self._advance(result)
            self._drive(WATCH)

    def _advance(self, value: Any) -> None:
        if self._done:  # Such as a receive that has given its message back since the last step.
            return self._release()
        try:
            step = self._plan.send(value)
            if isinstance(step, Call) and self._matched:
                step.finish = self._finish
                return self._submit(step)
        except StopIteration as stop:
            self._value, self._has_result = stop.value, True
            self._release()
            self._complete()
        except Disagreement as disagreement:
            self._end_with(Mismatch(disagreement.calls, disagreement.difference))
        except Exception as error:
            self._break_off(error)
        else:
            if isinstance(step, Call):
                self._first = step
                self._dispatcher.advance(self)
                self._leave_queue()
            else:
                self._do_later(step)

    def _break_off(self, error: Exception) -> None:
        """A local step failed. The other ranks must not be left waiting for the next one."""
        if isinstance(error, ResultError):  # There is none.
            error.add_note(f"In {self._label()}, on rank {self._dispatcher.rank}.")
        elif self in self._dispatcher.queued:
            self._blocked, self._first = False, Refusal.of(error)
            self._dispatcher.advance(self)
        elif self._signature and self._dispatcher.counts_as(self._kind) == "barrier":
            self._dispatcher.give_up()
        self._end_with(error)

    def _release(self) -> None:
        self._carried = self._stand_in = self._direct = None
        if not self._plan.gi_running:  # type: ignore[attr-defined]
            self._plan.close()
        operands, self._operands = self._operands, None
        if operands is not None:
            operands.release()
        super()._release()
