"""An engine that moves bytes through the log itself, so that large objects are encrypted too."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from functools import partial

from aiocoll import _native
from aiocoll._core.call_keys import internal_key
from aiocoll._core.future import WATCH
from aiocoll._core.outcomes import DONE, Done, Outcome, Received
from aiocoll._core.threads import run_soon
from aiocoll.backend import Backend, Buffer, Call

_TAG = internal_key(-3)
# The most that a message's record holds between hosts.
_PART_BYTES = 64 * 2**10
# For each peer and direction. A small call may have to wait behind this many parts.
_WINDOW = 8


class Messenger(Backend):
    """Sends each message as parts, of which a few are under way at a time."""

    def __init__(self, native: _native.Endpoint) -> None:
        self._native = native
        self._lock = threading.RLock()
        self._unsent: defaultdict[object, deque[tuple[Call, Iterator[Call]]]]
        self._unsent = defaultdict(deque)
        self._under_way: Counter[object] = Counter()

    def start(self, call: Call) -> None:
        with self._lock:
            self._unsent[call.kind, call.peer].append((call, self._parts(call)))
        self._advance((call.kind, call.peer))

    def close(self) -> None:
        """The log has closed by now. That ends the parts under way, but not the calls behind."""
        with self._lock:
            calls = [call for unsent in self._unsent.values() for call, _ in unsent]
            self._unsent.clear()
        for call in calls:
            call.finish(ConnectionError("the log was closed before the object had crossed"))

    def _parts(self, call: Call) -> Iterator[Call]:
        (whole,) = call.inputs or call.outputs
        for at in range(0, whole.count, _PART_BYTES):
            buffers = [Buffer(whole.array[at : at + _PART_BYTES], whole.dtype)]
            sides = (buffers, []) if call.inputs else ([], buffers)
            finish = partial(self._end_part, call, at + _PART_BYTES >= whole.count)
            yield Call(call.kind, *sides, "", call.peer, _TAG, "", finish, encrypted=True)

    def _advance(self, queue: object) -> None:
        ended = []
        with self._lock:
            unsent = self._unsent[queue]
            while unsent and self._under_way[queue] < _WINDOW:
                if (part := next(unsent[0][1], None)) is None:
                    unsent.popleft()
                    continue
                self._under_way[queue] += 1
                if outcome := self._native.poll(self._native.submit(part, None), WATCH):
                    ended.append(partial(part.finish, outcome))
        for report in ended:
            run_soon(report)  # Not here, where a quick peer would make this recurse without end.

    def _end_part(self, call: Call, last: bool, outcome: Outcome = DONE, /) -> None:
        if not isinstance(outcome, Done | Received):
            return call.finish(ConnectionError(f"a part of an object ended with {outcome!r}"))
        with self._lock:
            self._under_way[call.kind, call.peer] -= 1
        # Parts match in order, and a part's bytes are in place when it matches.
        if last:
            call.finish()
        self._advance((call.kind, call.peer))
