"""An operation under way: its plan, run step by step."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from aiocoll._core.threads import run_soon
from aiocoll._ops.steps import Disagreement, Plan
from aiocoll._runtime.base_operation import BaseOperation
from aiocoll.backend import DONE, WATCH, Call, Done, Mismatch, Outcome, Received

if TYPE_CHECKING:
    from aiocoll._runtime.dispatcher import Dispatcher

T = TypeVar("T")

_MAX_WHY = 300


def refusal(error: BaseException) -> str:
    """What the other ranks are told about a call that was not made."""
    return f"{type(error).__name__}: {error}"[:_MAX_WHY].encode(errors="replace").decode()


class Operation(BaseOperation[T]):
    """One thread at a time moves it on: whichever learns that its current step has ended."""

    _signature = ""
    # The call that takes this operation's turn, or why there is none, until that turn comes.
    _first: Call | str | None = None
    _handle: object = None
    # A call for the GPU, while the host backend matches its stand-in.
    _carried: Call | None = None

    def __init__(
        self, dispatcher: "Dispatcher", kind: str, key: bytes, peer: int | None, plan: Plan[T]
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._kind = kind
        self._key = key
        self._peer = peer
        self._plan = plan

    def _launch(self, step: Call | Callable[[], object], timeout: float | None) -> None:
        """Take the plan's first step, in the caller."""
        if timeout is not None:
            self._set_deadline(timeout)
        if isinstance(step, Call):
            self._first = step
            self._dispatcher.admit(self)
        else:
            self._dispatcher.admit(self)
            run_soon(partial(self._work, step))

    def _take_turn(self) -> None:
        """Count this operation against its key. The dispatcher's lock is held."""
        first, self._first = self._first, None
        backend = self._dispatcher.backend
        if isinstance(first, Call):
            first.key, first.finish = self._key, self._finish
            self._signature = first.signature
            handle = self._handle = self._submit(first)
            self._dispatcher.tally.add_call(first)
            if self._withdrawal is not None:
                backend.withdraw(handle, self._withdrawal)
        elif first is not None:
            backend.refuse(self._dispatcher.counts_as(self._kind), self._key, self._peer, first)

    def _submit(self, call: Call) -> object:
        dispatcher = self._dispatcher
        if type(call) is not Call or dispatcher.carries_host:
            self._carried, call = call, dispatcher.scheduler.stand_in(call)
        return dispatcher.backend.submit(call)

    def _withdraw(self, reason: str) -> None:
        with self._dispatcher.lock:
            if self._withdrawal is None and not self._matched:
                self._withdrawal = reason
                # Read in this order, a handle cannot be that of a later step.
                handle = self._handle
                if handle is not None and not self._matched:
                    self._dispatcher.backend.withdraw(handle, reason)

    def _disown(self) -> None:
        """A forked child lacks the thread that was moving it on, so its next poll ends it."""
        self._handle = object()

    def _drive(self, mode: int) -> None:
        while (handle := self._handle) is not None:
            outcome = self._dispatcher.poll(handle, mode)
            if outcome is None:
                return
            self._resume(outcome)
            if self._carried is not None:
                mode = mode or WATCH  # Other ranks' GPUs wait while its turn goes unnoticed.

    def _finish(self, outcome: Outcome = DONE, /) -> None:
        self._resume(outcome)
        self._drive(WATCH)

    def _resume(self, outcome: Outcome) -> None:
        self._handle = None
        carried, self._carried = self._carried, None
        if isinstance(outcome, Done | Received):
            if carried is not None and outcome.turn is not None:
                return self._dispatcher.scheduler.run(carried, outcome)
            self._matched = True
            self._advance(outcome)
        else:
            self._end_with(outcome)

    def _work(self, job: Callable[[], object]) -> None:
        try:
            result = job()
        except Exception as error:
            self._break_off(error)
        else:
            self._advance(result)
            self._drive(WATCH)

    def _advance(self, value: Any) -> None:
        try:
            step = self._plan.send(value)
            if isinstance(step, Call) and self._matched:
                step.finish = self._finish
                self._dispatcher.tally.add_call(step)
                self._handle = self._submit(step)
                return
        except StopIteration as stop:
            self._release()
            self._succeed(stop.value)
        except Disagreement as disagreement:
            self._end_with(Mismatch(disagreement.calls))
        except Exception as error:
            self._break_off(error)
        except KeyboardInterrupt:  # It has ended the plan, so nothing else would end the future.
            self._break_off(InterruptedError("Ctrl-C arrived in the middle of it"))
            raise
        else:
            if isinstance(step, Call):
                self._first = step
                self._dispatcher.advance(self)
            else:
                run_soon(partial(self._work, step))

    def _break_off(self, error: Exception) -> None:
        """A local step failed. The other ranks must not be left waiting for the next one."""
        if not self._matched:
            self._first = refusal(error)
            self._dispatcher.advance(self)
        elif self._dispatcher.counts_as(self._kind) == "barrier":
            self._dispatcher.give_up()
        self._end_with(error)

    def _release(self) -> None:
        self._carried = None
        self._plan.close()
        self._dispatcher.operations.pop(self, None)
        super()._release()
