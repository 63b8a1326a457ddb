"""`Scheduler`: takes CUDA calls from their match to the launch thread, and reports their end."""

import asyncio
import concurrent.futures
import logging
import queue
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from time import monotonic

import numpy as np

from aiocoll._backends.engine_thread import run_last
from aiocoll._control import ControlChannel
from aiocoll._core import reactor
from aiocoll._core.locks import new_lock
from aiocoll._core.outcomes import Aborted, Lost, Received
from aiocoll._cuda.launch_order import DeviceCall, Launch, LaunchOrder, Part
from aiocoll._cuda.stream_context import Interruption, StreamContext
from aiocoll._log.abort_notices import AbortNotices
from aiocoll._log.endpoint import Log, Waiting
from aiocoll.backend import Buffer, Call, Done, Outcome, StreamBackend

_log = logging.getLogger("aiocoll")

_RELEASE_SECONDS = 2.5
# Where the log moves no data, a message's length travels in its signature.
_SIZED = re.compile(r"(.*) \((\d+) bytes of (host|device) memory\)", re.DOTALL)


class Scheduler:
    """One rank's matched CUDA calls. For any thread.

    The first call that matches starts a thread, which runs ``serve`` until the group ends.
    """

    def __init__(
        self,
        name: str,
        control: ControlChannel,
        log: Log,
        notices: AbortNotices,
        break_group: Callable[[Sequence[int]], None],
        serve: Callable[[], None],
        *,
        carries_host: bool,
    ) -> None:
        self.name = name
        self.control = control
        self.log = log
        self.notices = notices
        self.break_group = break_group
        self.order = LaunchOrder(control.rank)
        self.started = False
        # These three are there from the start if the engine was chosen at the join.
        self.backend_name: str | None = None
        self.context: StreamContext | None = None
        self.engine: StreamBackend | None = None
        self.ending: Aborted | Lost | None = None
        self.awaits_roll_call = False
        """Whether its end breaks the group, so that the engine's abort could mislead others."""
        self.interrupted = Interruption()
        self.released: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._serve = serve
        self._carries_host = carries_host
        self._lock = new_lock()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        notices.on_notice = self._hear_notice

    def start(self, name: str, context: StreamContext, engine: StreamBackend | None) -> None:
        """Take over what was opened at the join."""
        self.backend_name, self.context, self.engine = name, context, engine
        self.interrupted = context.interrupted
        self._start()

    def stand_in(self, call: Call) -> Call:
        """What the log matches in the call's place."""
        match = Call(call.kind, (), (), "", call.peer, call.key, call.signature, call.finish)
        if call.kind == "send":
            match.ordered, nbytes = True, sum(buffer.nbytes for buffer in call.inputs)
            if self._carries_host:
                memory = "host" if type(call) is Call else "device"
                match.signature += f" ({nbytes} bytes of {memory} memory)"
            else:
                match.inputs = [Buffer(np.array([nbytes], "<u8").view(np.uint8), "uint8")]
        elif call.kind != "recv":
            match.ordered = call.kind != "barrier"
            match.kind, match.peer = "barrier", None
        return match

    def run(self, call: Call, match: Done | Received) -> None:
        """Run a call in the order of its match's sequence number, and then call its ``finish``."""
        assert match.sequence is not None
        part = self._part(call, match)
        with self._lock:
            if self.ending is not None:
                return _report_soon([call], self.ending)
            lost = self._closed_too_early(self.order.add(match.sequence, part))
            if not self.started and not lost:
                self._start()
        if lost:
            self.break_group(lost)
        self.wake()

    def progress(self, finish: object) -> tuple[int, tuple[int, ...]]:
        """Once the call with this ``finish`` has begun: a count that grows, and its peers."""
        with self._lock:
            launch = self.order.oldest()
        if launch is None or not launch.started:
            return 0, ()
        calls = [part.call for part in launch.parts]
        if all(call.finish != finish for call in calls):
            return 0, ()
        if any(isinstance(call, DeviceCall) and not call.is_ready() for call in calls):
            return 0, ()
        # The log counts the chunks of a staged array.
        return 1 + self.log.native.counters()[3], self._peers_of(launch)

    def waiting(self) -> list[Waiting]:
        now = monotonic()
        return [
            Waiting(part.call, now - launch.since, True, self._peers_of(launch))
            for launch in self.order.unreported.copy().values()
            for part in launch.parts
        ]

    def end(self, ending: Aborted | Lost, error: Exception | None = None) -> None:
        """Give up all unreported calls. Only the first end counts."""
        with self._lock:
            if self.ending is not None:
                return
            launches, broken = self.order.give_up(), isinstance(ending, Lost)
            shared = any(self._peers_of(each) for each in launches)
            self.awaits_roll_call = shared or (broken and self.started)
            # An engine with nothing left to do gets to close in peace, and deliver what it sent.
            if launches or broken:
                self.interrupted.set()
            self.ending = ending
        self.wake()
        if launches:
            _report_soon([part.call for each in launches for part in each.parts], error or ending)

    async def wait_released(self) -> None:
        if self.started:
            await asyncio.wait([asyncio.wrap_future(self.released)], timeout=_RELEASE_SECONDS)
        self.interrupted.set()

    def disown(self) -> None:
        """In a forked child, which must not free what the parent's calls hold."""
        self._lock = new_lock()
        self._inherited, self.order = self.order, LaunchOrder(self.control.rank)
        self.ending = Aborted()

    # For the launch thread.

    def next_launch(self) -> Launch | None:
        with self._lock:
            return self.order.due.popleft() if self.order.due else None

    def wake(self) -> None:
        self._wakes.put(None)

    def sleep(self, seconds: float | None) -> None:
        with suppress(queue.Empty):
            self._wakes.get(timeout=seconds)
            while True:
                self._wakes.get_nowait()

    def report(self, launch: Launch) -> None:
        """Unless the group has ended: then a finished event says nothing about the data."""
        with self._lock:
            if not self.order.finish(launch):
                return
        for part in launch.parts:
            _report([part.call], part.outcome)

    def fail(self, error: Exception) -> None:
        """The engine is out of step with its peers."""
        lost = (self.control.rank,)
        self.end(Lost(lost), error)
        self.break_group(lost)

    def _start(self) -> None:
        def serve() -> None:
            try:
                self._serve()
            except BaseException as error:
                self.fail(error if isinstance(error, Exception) else RuntimeError(repr(error)))
                with suppress(concurrent.futures.InvalidStateError):
                    self.released.set_result(None)

        self.started = True
        run_last(self.engine, serve, "aiocoll-cuda-launch")

    def _part(self, call: Call, match: Done | Received) -> Part:
        if isinstance(match, Done):
            return Part(call, call.peer if call.kind == "send" else None)
        if self._carries_host and (sized := _SIZED.fullmatch(match.signature)):
            return Part(call, match.source, sized[1], int(sized[2]), sized[3] == "host")
        nbytes = 0 if match.data is None else int.from_bytes(match.data, "little")
        return Part(call, match.source, match.signature, nbytes)

    def _peers_of(self, launch: Launch) -> tuple[int, ...]:
        peers = range(self.control.size) if launch.peer is None else [launch.peer]
        return tuple(rank for rank in peers if rank != self.control.rank)

    def _hear_notice(self) -> None:
        with self._lock:
            lost = self._closed_too_early(self.order.unreported.values())
        if lost:
            self.break_group(lost)

    def _closed_too_early(self, launches: Iterable[Launch]) -> list[int]:
        """The ranks that have closed without doing their part of these."""
        lost, notices = set(), self.notices.heard.copy()
        for launch in launches:
            for rank, notice in notices.items():
                if launch.index is not None and launch.peer in (None, rank):
                    counted_under = None if launch.peer is None else self.control.rank
                    if launch.index >= notice.finished.get(counted_under, 0):
                        lost.add(rank)
        return sorted(lost)


def _report(calls: Sequence[Call], outcome: Outcome) -> None:
    for call in calls:
        try:
            call.finish(outcome)
        except Exception:
            _log.exception("reporting a %s on a GPU failed", call.kind)


def _report_soon(calls: Sequence[Call], outcome: Outcome) -> None:
    """Not on this thread, which may hold locks or be in the middle of another report."""
    reactor.loop().call_soon_threadsafe(_report, calls, outcome)
