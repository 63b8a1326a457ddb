"""`Scheduler`: takes CUDA calls from their match to their turn, and reports their end."""

import asyncio
import concurrent.futures
import logging
import queue
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic, sleep

import numpy as np

from aiocoll._backends.engine_thread import run_last
from aiocoll._control import ControlChannel
from aiocoll._core import reactor
from aiocoll._core.locks import InterruptSafeEvent, new_lock
from aiocoll._core.outcomes import Aborted, Lost, Received
from aiocoll._cuda import device_order
from aiocoll._cuda.agreements import Agreements
from aiocoll._cuda.device import Event, have_ended
from aiocoll._cuda.device_order import DeviceOrder
from aiocoll._cuda.direct import Direct
from aiocoll._cuda.launch_order import DeviceCall, Launch, MatchOrder, Part
from aiocoll._cuda.placing import Placing
from aiocoll._cuda.stream_context import Interruption, StreamContext
from aiocoll._log.endpoint import Log, Waiting
from aiocoll.backend import Buffer, Call, Done, Outcome, StreamBackend

_log = logging.getLogger("aiocoll")

_RELEASE_SECONDS = 2.5
# Where the log moves no data, a message's length travels in its signature.
_SIZED = re.compile(r"(.*) \((\d+) bytes of (host|device) memory\)", re.DOTALL)


class Scheduler:
    """One rank's matched CUDA calls. For any thread.

    The first call that matches starts a thread, which runs ``serve`` until the group ends.
    ``closed`` has the ranks that have closed, and ``ask_to_switch`` has every rank call `switch`.
    """

    def __init__(
        self,
        name: str,
        control: ControlChannel,
        log: Log,
        closed: Collection[int],
        break_group: Callable[[Sequence[int]], None],
        ask_to_switch: Callable[[], object],
        serve: Callable[[], None],
        *,
        carries_host: bool,
    ) -> None:
        self.name = name
        self.group_id = control.id
        self.control = control
        self.log = log
        self.break_group = break_group
        self.direct = Direct(log.native)
        self.started = False
        # These three are there from the start if the engine was chosen at the join.
        self.backend_name: str | None = None
        self.context: StreamContext | None = None
        self.engine: StreamBackend | None = None
        self.pair_backend_name: str | None = None
        self.order: DeviceOrder | None = None
        self.ending: Aborted | Lost | None = None
        self.error: Exception | None = None
        """The engine's, if that is why the group ended."""
        self.interrupted = Interruption()
        self.released: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Once the group has ended: nothing of it runs on the GPU any more."""
        self.parts = self.finished = 0
        # The unreported launches: all, those before their turn, those on the stream in its order,
        # and those that wait for the other ranks' confirmations.
        self._launches: dict[Launch, None] = {}
        self._unstarted: set[Launch] = set()
        self._running: dict[Launch, None] = {}
        self._confirming: set[Launch] = set()
        self._matches = MatchOrder(control.rank)
        self._agreements = Agreements(log, break_group)
        self._closed = closed
        self._ask_to_switch = ask_to_switch
        self._was_alone = self.switching = False
        self._switch_at: int | None = None
        self._switched = InterruptSafeEvent()
        self._on_end: Callable[[], object] | None = None
        self._serve = serve
        self._carries_host = carries_host
        self._lock = new_lock()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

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
        elif call.kind not in ("recv", "barrier"):
            # The match itself works out whether any rank shares its device with another group.
            alone = self._is_alone()
            match.kind, match.op, match.peer, match.ordered = "allreduce", "max", None, True
            match.inputs = [Buffer(np.array([not alone], np.uint8), "uint8")]
            # The next group to enter follows the last stream, which a direct launch cannot set.
            last = self.order and self.order.last_stream
            if alone and last and last[0] is self and isinstance(call, DeviceCall):
                match.program = self.direct.program(call)
        return match

    def run(self, call: Call, stand_in: Call | None, match: Done | Received) -> None:
        """Run a call that has matched, and then call its ``finish``."""
        assert match.sequence is not None
        part = self._part(call, match)
        with self._lock:
            if self.ending is not None:
                return _report_soon([call], self.ending)
            launch = self._matches.add(match.sequence, part)
            if part.peer is None and stand_in is not None:
                launch.needs_place = bool(stand_in.inputs[0].array[0])
            elif batch := getattr(call, "batch", None):
                batch.matched += 1
            self._launches[launch] = None
            self._unstarted.add(launch)
            self.parts += 1
            if not (lost := self._closed_too_early([launch])) and not self.started:
                self._start()
        self.break_group(lost) if lost else self._propose_due()

    def peer_closed(self) -> None:
        """A rank that closes has had every confirmation that it needs, or has given its work up."""
        self.direct.stop()
        with self._lock:
            lost = self._closed_too_early(self._launches.keys() - self._confirming)
        if lost or self.direct.state().oldest >= 0:
            self.break_group(lost or sorted(self._closed))

    def switch(self) -> None:
        """From a point that all ranks agree on, give every collective a place."""
        with self._lock:
            again, self.switching = self.switching, True
        if not again:
            self._agreements.switch(self._switch_from)

    def share_device(self, give_up: Callable[[], object]) -> None:
        if self._was_alone:
            self._ask_to_switch()
            while not (self._switched.wait(0.05) or give_up()):
                pass
            # Not by holding the engine: the launch that has it may wait for the newcomer.
            while self.direct.state().launching and not (self.released.done() or give_up()):
                sleep(0.001)

    def progress(self, finish: object) -> tuple[int, tuple[int, ...]]:
        """Once the call with this ``finish`` has begun: a count that grows, and its peers."""
        with self._lock:
            launches = [*self._confirming, *list(self._running)[:1]]
        for launch in launches:
            if any(part.call.finish == finish for part in launch.parts) and self._has_begun(launch):
                # The log counts the chunks of a staged array.
                return 1 + self.log.native.counters()[3], self._peers_of(launch)
        return 0, ()

    def has_begun_directly(self, ready: Sequence[Event]) -> bool:
        """Of the oldest direct launch, which follows these events."""
        oldest, gpu = self.direct.state().oldest, self.context
        first = all(each.sequence > oldest or oldest < 0 for each in self._running.copy())
        return first and gpu is not None and have_ended(gpu.device, ready)

    def waiting(self) -> list[Waiting]:
        now = monotonic()
        return [
            Waiting(part.call, now - launch.since, True, self._peers_of(launch))
            for launch in self._launches.copy()
            for part in launch.parts
        ]

    def end(self, ending: Aborted | Lost, error: Exception | None = None) -> None:
        """Give up all unreported calls. Only the first end counts."""
        with self._lock:
            if self.ending is not None:
                return
            self.direct.stop()
            launches, unstarted = self._launches, self._unstarted
            # An engine with nothing left to do gets to close in peace, and deliver what it sent.
            if launches or isinstance(ending, Lost) or self.direct.state().oldest >= 0:
                self.interrupted.set()
            self.ending, self.error = ending, error
            self._forget_launches()
        if self.order is not None:
            self.order.drop(self)
        self._switched.set()
        self.wake()
        if (on_end := self._on_end) is not None:
            on_end()
        outcome = error or ending
        if calls := _calls_of(each for each in launches if each in unstarted):
            _report_soon(calls, outcome)
        # The GPU may write to these calls' arrays until the engine has been aborted.
        if started := _calls_of(each for each in launches if each not in unstarted):
            self.released.add_done_callback(lambda _: _report_soon(started, outcome))

    async def wait_released(self) -> None:
        if self.started:
            await asyncio.wait([asyncio.wrap_future(self.released)], timeout=_RELEASE_SECONDS)
        self.interrupted.set()

    def disown(self) -> None:
        """In a forked child, which must not free what the parent's calls hold."""
        self._lock = new_lock()
        self._inherited, self._matches = (self._launches, self._matches), MatchOrder(0)
        self._forget_launches()
        self.ending = Aborted()

    # For the launch thread.

    def enter_device(self, gpu: StreamContext) -> DeviceOrder:
        """Join the device's order. It blocks until no other group there launches outside that."""
        self.context = gpu
        order, others = device_order.enter(gpu.device.ordinal, self)
        for other in others:
            other.share_device(lambda: self.ending is not None)
        self.order = order
        self._propose_due()
        return order

    def on_end(self, callback: Callable[[], object] | None) -> None:
        """Have it called if the group ends, or has, until this is called again."""
        self._on_end = callback
        if callback is not None and self.ending is not None:
            callback()

    def begin(self, launches: Sequence[Launch]) -> bool:
        """False if they have been given up."""
        with self._lock:
            if self.ending is None:
                self._unstarted.difference_update(launches)
                self._running.update(dict.fromkeys(launches))
            return self.ending is None

    def allow_direct(self) -> None:
        """Let native code launch the next match, if all before it have been launched."""
        with self._lock:
            if self.direct.is_open and not (self._unstarted or self.switching):
                self.direct.allow(self._matches.next)

    def confirm(self, launch: Launch) -> None:
        """Its work here has ended. If the group has too, that says nothing about the data."""
        with self._lock:
            if self.ending is not None:
                return
            del self._running[launch]
            self._confirming.add(launch)
        self._agreements.confirm(launch, partial(self._report, launch))

    def wake(self) -> None:
        self._wakes.put(None)

    def sleep(self, seconds: float | None) -> None:
        with suppress(queue.Empty):
            self._wakes.get(timeout=seconds)
            while True:
                self._wakes.get_nowait()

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
            finally:
                with suppress(concurrent.futures.InvalidStateError):
                    self.released.set_result(None)

        self.started = True
        run_last(self.engine, serve, "aiocoll-cuda-launch")

    def _is_alone(self) -> bool:
        if self.order is None or len(self.order.members) > 1 or self.switching:
            return False
        self._was_alone = True  # A group that enters after this sees it; one before is seen now.
        return len(self.order.members) == 1

    def _switch_from(self, sequence: int | None) -> None:
        with self._lock:
            # If a rank has gone, no collective can match any more.
            self._switch_at = self.direct.state().matches if sequence is None else sequence
            if sequence is not None:
                self._matches.add(sequence, None)
        self._propose_due()

    def _propose_due(self) -> None:
        with self._lock:
            order, gpu, placings = self.order, self.context, []
            if self.ending is not None or (order is None and self._launches):
                return
            for launch in self._matches.take_due(self.direct.state().taken):
                if launch.parts and order is not None and gpu is not None:
                    launch.needs_place |= self._is_past_switch(launch)
                    ends = () if launch.peer is None else sorted([self.control.rank, launch.peer])
                    name = self.group_id, tuple(ends), launch.index
                    if not (entry := order.propose(self, launch, name)).final:
                        placings.append(Placing(self._agreements, gpu.device, order, entry))
            if self._switch_at is not None and self._matches.next >= self._switch_at:
                self._switched.set()
        for placing in placings:
            placing.start()

    def _is_past_switch(self, launch: Launch) -> bool:
        return self._switch_at is not None and launch.sequence >= self._switch_at

    def _report(self, launch: Launch) -> None:
        with self._lock:
            if self.ending is not None:
                return
            del self._launches[launch]
            self._confirming.remove(launch)
            self.parts -= len(launch.parts)
            self.finished += 1
        for part in launch.parts:
            _report([part.call], part.outcome)

    def _forget_launches(self) -> None:
        self._launches, self._running = {}, {}
        self._unstarted, self._confirming = set(), set()
        self._matches.clear()
        self.parts = 0

    def _has_begun(self, launch: Launch) -> bool:
        """Whether it no longer waits for this rank's own earlier work."""
        if launch in self._confirming:
            return True
        gpu, calls = self.context, _calls_of([launch])
        if gpu is None or 0 <= self.direct.state().oldest < launch.sequence:
            return False
        ready = [event for call in calls for event in getattr(call, "ready", ())]
        return have_ended(gpu.device, [*launch.after, *ready])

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

    def _closed_too_early(self, launches: Iterable[Launch]) -> list[int]:
        if not (closed := set(self._closed)):
            return []
        return sorted(closed.intersection(r for each in launches for r in self._peers_of(each)))


def _calls_of(launches: Iterable[Launch]) -> list[Call]:
    return [part.call for launch in launches for part in launch.parts]


def _report(calls: Sequence[Call], outcome: Outcome) -> None:
    for call in calls:
        try:
            call.finish(outcome)
        except Exception:
            _log.exception("reporting a %s on a GPU failed", call.kind)


def _report_soon(calls: Sequence[Call], outcome: Outcome) -> None:
    """Not on this thread, which may hold locks or be in the middle of another report."""
    reactor.loop().call_soon_threadsafe(_report, calls, outcome)
