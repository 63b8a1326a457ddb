"""Receives, and how a message outlives the task that was cancelled while it was on its way."""

import bisect
import itertools
import weakref
from collections import deque
from typing import Any, TypeGuard, TypeVar

from aiocoll._core.future import WATCH
from aiocoll._core.outcomes import Aborted, Lost, Mismatch, Received, Undelivered, Withdrawn
from aiocoll._diagnostics.history import record
from aiocoll._runtime.operation import Operation
from aiocoll._runtime.submitter import Submitter
from aiocoll.backend import Call, Outcome

T = TypeVar("T")

Message = Received | Withdrawn | Mismatch | Undelivered
"""What a receive makes of a send. One that fails keeps its place, and fails one receive."""


def _is_message(outcome: Outcome) -> TypeGuard[Message]:
    return outcome.of_send if isinstance(outcome, Withdrawn) else isinstance(outcome, Message)


def _sender_of(message: Message) -> int:
    if isinstance(message, Mismatch):
        return message.calls[0][0]
    return message.rank if isinstance(message, Withdrawn) else message.source


class Receive(Operation[T]):
    """The future of a receive that has a plan."""

    _inbox: "Inbox"
    _call: Call | None = None  # until its outcome is known
    _message: Message | None = None  # until somebody has read it
    _place = 0  # of its message, among all that the log hands out. Native code sets it.
    _source: int | None = None
    _scope: Any = None  # Once that has been exited, no later receive may have its message.
    _abandoned = False
    _taken_back = False

    @property
    def source(self) -> int | None:
        return self._source if self.done() and self._failure is None else None

    def result(self) -> T:
        value = super().result()
        self._message = None
        return value

    @property
    def _is_last(self) -> bool:
        return self._scope is not None and self._scope.exited

    def _wait_cancelled(self) -> None:
        if self in self._dispatcher.queued or self._is_last:
            self.withdraw()
        elif self._failure is None or (self._message is not None and not self._failure.read):
            self._inbox.abandon(self)

    def _disown(self, inbox: Any) -> None:
        super()._disown(inbox)
        self._inbox = inbox

    def _release(self) -> None:
        if self._began_ns and not self._has_result:  # Its task was cancelled.
            record(self._dispatcher.native, self, "WithdrawnError")
        super()._release()

    def _enter_log(self) -> None:
        if not isinstance(self._first, Call):
            return super()._enter_log()
        self._call = self._first
        if not self._inbox.holds_back(self):
            self._post()

    def _post(self) -> None:
        self._first = self._call
        super()._enter_log()

    def _resume(self, outcome: Outcome) -> None:
        if isinstance(outcome, Received) and outcome.sequence is not None:
            # Only the match. The sender counts on this end, even if it has been cancelled.
            self._carried, self._source = self._call, outcome.source
            return super()._resume(outcome)
        if self._scheduled and isinstance(outcome, Exception):
            assert self._source is not None
            if outcome is not self._dispatcher.scheduler.load().error:  # That one breaks the group.
                outcome = Undelivered(self._source, outcome)
        if not self._inbox.intercepts(self, outcome):
            super()._resume(outcome)


class _Box:
    """One tag that is out of its normal order."""

    def __init__(self) -> None:
        self.unsettled = 0  # receives that were taken back, and may yet get a message
        self.parked: list[tuple[int, Message]] = []
        self.held: deque[Receive[Any]] = deque()

    def park(self, place: int, message: Message) -> None:
        """Messages keep the order in which they were sent, whatever that of the cancellations."""
        bisect.insort(self.parked, (place, message))


class Inbox:
    """While a cancelled receive might still get a message, new ones with its tag wait here."""

    def __init__(self, dispatcher: Submitter) -> None:
        self._dispatcher = dispatcher
        # The fast path reads these two, and declines a receive to which a message could come back.
        self.boxes: dict[bytes, _Box] = {}
        self.without_out: set[weakref.ref[Receive[Any]]] = set()
        # By tag and source: the place of the first receive that the group's end has cut off.
        self._cut_off: dict[tuple[bytes, int | None], int] = {}

    def holds_back(self, receive: Receive[Any]) -> bool:
        """The dispatcher's lock is held; it calls `sort` once it has let go."""
        if receive._call is not None and not receive._call.outputs:
            self.without_out.add(weakref.ref(receive, self.without_out.discard))
        box = self.boxes.get(receive._key)
        if box is not None:
            box.held.append(receive)
        return box is not None

    def abandon(self, receive: Receive[Any]) -> None:
        """The task that awaited it was cancelled."""
        dispatcher = self._dispatcher
        with dispatcher.lock:
            call, message = receive._call, receive._message
            if receive._abandoned or (call is None and message is None):
                return
            box = self.boxes.get(receive._key)
            if box is not None and receive in box.held:
                box.held.remove(receive)
                receive._release()
            elif call is not None and call.outputs:
                receive.withdraw()
                return
            elif message is not None:
                self._box(receive).park(receive._place, message)
            elif not receive._taken_back:
                self._take_back(receive)
            receive._abandoned = True
            receive._message = None
        outcome = Withdrawn(dispatcher.rank, "withdrawn")
        receive._fail_instead(dispatcher.explain(outcome, receive._label()))
        receive._drive(WATCH)
        self.sort(receive._key)

    def discard(self, prefix: bytes) -> None:
        """A scope has been exited. Drop its tags' messages, and the receives held for them."""
        dispatcher = self._dispatcher
        with dispatcher.lock:
            boxes = [self.boxes.pop(tag) for tag in list(self.boxes) if tag.startswith(prefix)]
        for receive in itertools.chain.from_iterable(box.held for box in boxes):
            receive._withdrawal = "withdrawn"
            receive._end_with(Withdrawn(dispatcher.rank, "withdrawn"))

    def intercepts(self, receive: Receive[Any], outcome: Outcome) -> bool:
        """Note how a receive ended. True if its future is not to hear of it."""
        with self._dispatcher.lock:
            if type(outcome) is not Received and self._ends_the_group(outcome):
                stream, place = (receive._key, receive._peer), receive._place
                self._cut_off[stream] = min(place, self._cut_off.get(stream, place))
            if receive._abandoned and receive._is_last:
                receive._handle = None
                receive._release()
                return True
            box = self.boxes.get(receive._key)
            if box is None:
                self._record(receive, outcome)
                return False
            taken_back, receive._taken_back = receive._taken_back, False
            box.unsettled -= taken_back
            # An older message may be parked or on its way there, so this one queues behind it.
            if _is_message(outcome) and receive._call and not receive._call.outputs:
                box.park(receive._place, outcome)
                intercepted = True
            else:
                again = taken_back and receive._withdrawal != "withdrawn" and self._is_ours(outcome)
                intercepted = again or receive._abandoned
            if not intercepted:
                self._record(receive, outcome)
            elif receive._abandoned:
                receive._handle = None
                receive._release()
            else:
                receive._handle = None
                box.held.appendleft(receive)
        self.sort(receive._key)
        return intercepted

    def sort(self, tag: bytes) -> None:
        """Once nothing is in doubt, hand parked messages to the oldest receives that want them."""
        if tag not in self.boxes:
            return
        deliveries: list[tuple[Receive[Any], Outcome]] = []
        posted = []
        with self._dispatcher.lock:
            box = self.boxes.get(tag)
            if box is None or box.unsettled:
                return
            if self._cut_off:
                box.parked = [each for each in box.parked if not self._follows_a_gap(tag, *each)]
            while box.parked and (receive := self._oldest_that_wants(box, tag)):
                if receive not in box.held:
                    self._take_back(receive)
                    posted.append(receive)
                    break
                box.held.remove(receive)
                deliveries.append((receive, self._give_parked(box, receive)))
            else:
                while box.held:
                    posted.append(box.held.popleft())
                    posted[-1]._post()
                if not box.parked:
                    del self.boxes[tag]
        for receive, outcome in deliveries:
            Operation._resume(receive, outcome)
        for receive in posted:
            receive._drive(WATCH)

    def _box(self, receive: Receive[Any]) -> _Box:
        return self.boxes.setdefault(receive._key, _Box())

    def _follows_a_gap(self, tag: bytes, place: int, message: Message) -> bool:
        """Whether an earlier message may have been cut off, for which this one must not pass."""
        sources = _sender_of(message), None
        return any(self._cut_off.get((tag, src), place) < place for src in sources)

    def _take_back(self, receive: Receive[Any]) -> None:
        receive._taken_back = True
        self._box(receive).unsettled += 1
        if (handle := receive._handle) is not None:  # Else its message is with the GPU's scheduler.
            self._dispatcher.native.withdraw(handle, "withdrawn")

    def _ends_the_group(self, outcome: Outcome) -> bool:
        return isinstance(outcome, Lost | Aborted) or outcome in self._dispatcher.log.blamed_errors

    def _is_ours(self, outcome: Outcome) -> bool:
        """Whether the receive itself was withdrawn, and not a send that it met."""
        return (
            isinstance(outcome, Withdrawn)
            and outcome.rank == self._dispatcher.rank
            and outcome.reason == "withdrawn"
            and not outcome.of_send
        )

    def _record(self, receive: Receive[Any], outcome: Outcome) -> None:
        call, receive._call = receive._call, None
        if call is not None and not call.outputs and _is_message(outcome):
            receive._message = outcome
        if isinstance(outcome, Received) and call is not None:
            receive._source = outcome.source
            if not call.outputs and outcome.data is not None:
                self._dispatcher.tally.bytes += outcome.data.nbytes

    def _give_parked(self, box: _Box, receive: Receive[Any]) -> Outcome:
        assert receive._call is not None
        wanted = receive._call.signature
        place, message = next(e for e in box.parked if receive._peer in (None, _sender_of(e[1])))
        if isinstance(message, Received) and not message.signature.startswith(wanted):
            receive._call = None  # The message stays, so this one has nothing to give back.
            here = self._dispatcher.rank
            return Mismatch(((message.source, message.signature), (here, wanted)))
        box.parked.remove((place, message))
        receive._place = place
        self._record(receive, message)
        return message

    def _oldest_that_wants(self, box: _Box, tag: bytes) -> Receive[Any] | None:
        sources = {None, *(_sender_of(message) for _, message in box.parked)}
        for each in list(self._dispatcher.operations):
            if (
                isinstance(each, Receive)
                and each._call
                and not each._abandoned
                and each._key == tag
                and each._peer in sources
            ):
                return each
        return None
