"""`ChannelEnd`: one rank's side of a channel, as messages. It belongs to no loop and no thread.

The reader keeps ``capacity`` receives posted, and a send ends when one of them has taken it. So
nothing is copied, and nothing but the items is sent while a channel runs.

The start and the end of a stream are *notices*: refused sends, whose reason is their text. The log
keeps those in order, also after their rank has closed its group, and nobody has to wait for them.
The first notice has the name as its tag, which pairs the k-th opening here with the k-th there.
It gives the capacity, and a tag for this opening's items that no other uses.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from aiocoll._core.call_keys import encode_key
from aiocoll._core.errors import CollectiveError, MismatchError
from aiocoll._core.future import Future, Promise
from aiocoll._core.locks import new_lock
from aiocoll._core.outcomes import Mismatch, Outcome, Received, Withdrawn
from aiocoll._core.threads import run_soon
from aiocoll._ops import channel_items, p2p
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Plan
from aiocoll._runtime.begun import Begun
from aiocoll._runtime.dispatcher import Dispatcher
from aiocoll._runtime.fast_path import compiled
from aiocoll._runtime.operation import Operation
from aiocoll.backend import Call

_END = "end of stream: "  # What cut it short follows, if anything did.
# Of a name, the characters that go into the tag of the items, for stall warnings and traces.
_NAME_SHOWN = 40
_CAUSE_SHOWN = 100

_openings = itertools.count()
_opening_lock = new_lock()


class _Notice:
    """Takes its turn behind the sends that are still being packed."""

    _ready = True

    def __init__(self, dispatcher: Dispatcher, peer: int, key: bytes, text: str) -> None:
        self._queue = "send", peer, key
        self._post = partial(dispatcher.native.refuse, "send", key, peer, "refused", text)

    def _enter_log(self) -> None:
        self._post()

    def _drive(self, mode: int) -> None:
        pass


class _Receive(Operation[object]):
    """A receive that no cancellation withdraws. Meeting no item is its result, and no failure."""

    def __init__(self, on_miss: Callable[[Outcome], None], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._on_miss = on_miss

    def _resume(self, outcome: Outcome) -> None:
        if type(outcome) is Received:
            if outcome.sequence is not None:  # Only the match of a message for the GPU.
                self._carried = Call("recv", peer=self._peer, key=self._key, finish=self._finish)
            elif outcome.data is not None:
                self._dispatcher.tally.bytes += outcome.data.nbytes
        elif is_miss(outcome) and not self._scheduled:
            self._moves += 1
            self._handle, self._matched = None, True
            self._advance(outcome)
            return self._on_miss(outcome)
        super()._resume(outcome)

    def _fail(self, error: BaseException, *, expected: bool = False) -> None:
        super()._fail(error, expected=True)  # The reader need never come this far.


class _BegunReceive(Begun[object], _Receive):
    """The same on the fast path. Its context is the channel's end."""

    _operands: Any = None

    def _rest(self) -> Plan[object]:
        return self._context._reader.receive(self._key)  # type: ignore[no-any-return]

    def _on_miss(self, outcome: Outcome) -> None:
        self._context._missed(outcome)


_BEGUN_RECEIVE = compiled(_BegunReceive)


class _SendObject(Operation[None]):
    """It can be withdrawn after its announcement too, which a reader may be slow to answer."""

    def _withdraw(self, reason: str) -> None:
        super()._withdraw(reason)
        self._withdrawal = self._withdrawal or reason
        self._withdraw_the_object()

    def _submit(self, call: Call) -> None:
        super()._submit(call)
        self._withdraw_the_object()

    def _withdraw_the_object(self) -> None:
        """Whichever of the two above comes second does it. To do it twice is harmless."""
        if self._withdrawal and self._matched and (handle := self._handle) is not None:
            self._dispatcher.native.withdraw(handle, self._withdrawal)


def is_miss(result: object) -> bool:
    """Whether a receive has met no item: a notice, a send that was called off, or nothing."""
    return type(result) is Withdrawn or type(result) is Mismatch


def is_end(result: object) -> bool:
    """Whether a receive has met the end of the stream."""
    return type(result) is Withdrawn and result.why.startswith(_END)


def cause_of(end: Withdrawn) -> str:
    """The name of the exception that ended a stream. Empty if the stream is whole."""
    return end.why.removeprefix(_END)


def _is_spent(receive: Future[object]) -> bool:
    return receive._done and is_miss(receive._value) and not is_end(receive._value)


class ChannelEnd:
    """It starts to open when it is made."""

    def __init__(self, dispatcher: Dispatcher, peer: int, name: str, capacity: int) -> None:
        self.label = f"group {dispatcher.name!r}: channel {name!r} with rank {peer}"
        self.opened: Promise[object] = Promise()
        """Done once the peer has opened its end, or never will, or this end has closed."""
        self.closed = self.sent_end = False
        self._dispatcher, self._peer, self._name, self._capacity = dispatcher, peer, name, capacity
        self._lock = new_lock()
        self._reader = channel_items.Reader(dispatcher.info, peer)
        self._receives: deque[Future[object]] = deque()  # In the order of their items.
        self._peer_tag = ""
        self._peer_key: bytes | None = None
        self._saw_end = False
        self._refusing: Future[object] | None = None  # Once closed, it fails the peer's next send.
        self._tag = self._tag_of(number := next(_openings))
        self._key = encode_key(self._tag)

        dispatcher.require_open("a channel")
        self._reader.note_caller()
        key = encode_key("channel ") + name.encode(errors="surrogatepass")
        with _opening_lock:  # Threads that open one name must make both calls in one order.
            greeting = self._post(key, self._reader.receive_nothing())
            self._notify(key, f"{capacity} {number}")
        greeting.add_done_callback(lambda _: run_soon(partial(self._open, greeting)))

    def send(self, item: object) -> Future[Any]:
        dispatcher, peer = self._dispatcher, self._peer
        is_array = channel_items.is_array(item)
        kind = "send" if is_array else "send_object"
        if sent := self._offer(kind, item, self._tag):
            return sent
        operands = Operands(dispatcher.info, None)
        if is_array or channel_items.is_batch(item):
            plan = p2p.send(operands, item, peer)
            return dispatcher.start("send", self._key, peer, plan, math.inf, operands)
        plan = channel_items.send_object(operands, item, peer, self._key)
        return dispatcher.start(
            "send_object", self._key, peer, plan, math.inf, operands, _SendObject
        )

    def send_end(self, cause: str = "") -> None:
        with self._lock:
            if not self.sent_end:
                self.sent_end = True
                self._notify(self._key, _END + cause[:_CAUSE_SHOWN])

    def next_receive(self) -> Future[object]:
        """That of the oldest item, or `opened` if another thread has just closed this end."""
        self._reader.note_caller()
        with self._lock:
            if not self._receives:
                self._fill()
            return self._receives[0] if self._receives else self.opened

    def take(self, receive: Future[object]) -> bool:
        """Make room for one more item. False if that receive is no longer the next."""
        with self._lock:
            if not (self._receives and self._receives[0] is receive):
                return False
            self._receives.popleft()
            try:
                self._fill()
            except (CollectiveError, ValueError):
                return True  # The reader gets this error when it has run out of receives.
        return True

    def close(self, cause: str) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
            self.send_end(cause)
            while self._receives:
                receive = self._receives.pop()
                receive.withdraw()
            self.opened._complete()
            self._tidy()

    def _fill(self) -> None:
        """Post the receives that are lacking. The lock is held."""
        key, receives = self._peer_key, self._receives
        while key and len(receives) < self._capacity and not (self._saw_end or self.closed):
            receives.append(self._offer_receive() or self._post(key, self._reader.receive(key)))

    def _offer_receive(self) -> Future[object] | None:
        if self._reader.has_gpu:
            return None
        return self._offer("recv", _BEGUN_RECEIVE, self._peer_tag)

    def _offer(self, kind: str, t: object, tag: str) -> Future[Any] | None:
        return self._dispatcher.fast_path.offer(
            kind, self._peer, t, self, None, tag, math.inf, None
        )

    def _tag_of(self, number: int) -> str:
        return f"channel {self._name[:_NAME_SHOWN]} #{number}"

    def _notify(self, key: bytes, text: str) -> None:
        if not self._dispatcher.closed:
            self._dispatcher.admit(_Notice(self._dispatcher, self._peer, key, text))

    def _post(self, key: bytes, plan: Plan[object]) -> Future[object]:
        make = partial(_Receive, self._missed)
        return self._dispatcher.start("recv", key, self._peer, plan, math.inf, None, make)

    def _open(self, greeting: Future[Any]) -> None:
        with self._lock:
            try:
                notice = greeting.result()
                self._dispatcher.require_open("a channel")
                capacity, number = map(int, notice.why.split())
                self._peer_tag = self._tag_of(number)
                self._peer_key = encode_key(self._peer_tag)
                if capacity != self._capacity:
                    mismatch, self._capacity = self._mismatch(capacity), 0
                    raise mismatch
            except Exception as error:
                self.opened._fail(error, expected=True)
            self._tidy()
            self.opened._complete()

    def _mismatch(self, theirs: int) -> MismatchError:
        capacities = {self._dispatcher.rank: self._capacity, self._peer: theirs}
        calls = {rank: f"capacity={capacities[rank]}" for rank in sorted(capacities)}
        differences = " and ".join(f"{call} on rank {rank}" for rank, call in calls.items())
        return MismatchError(
            f"{self.label} was opened with {differences}. Give both ends the same", calls
        )

    def _missed(self, outcome: Outcome) -> None:
        if is_end(outcome):
            self._saw_end = True
        run_soon(self._tidy)  # Not here: a long row of sends that were called off would recurse.

    def _tidy(self) -> None:
        """Leave posted just what this state needs. After the peer's last notice that is nothing."""
        with self._lock, suppress(CollectiveError, ValueError):
            refusing = self._refusing
            if self._saw_end:
                for receive in filter(None, [*self._receives, refusing]):
                    receive.withdraw()
            elif not self.closed:
                for receive in list(filter(_is_spent, self._receives)):
                    self._receives.remove(receive)
                self._fill()
            elif self._peer_key and (refusing is None or _is_spent(refusing)):
                self._refusing = self._post(self._peer_key, self._reader.receive_nothing())
