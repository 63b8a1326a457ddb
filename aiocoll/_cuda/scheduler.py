"""Takes CUDA calls from their match, in the host backend, to the lane, and reports their end."""

import asyncio
import concurrent.futures
import logging
import queue
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

import numpy as np

from aiocoll._backends.engine_thread import run_last
from aiocoll._control import ControlChannel
from aiocoll._core import reactor
from aiocoll._core.locks import new_lock
from aiocoll._core.outcomes import Aborted, Lost, Received
from aiocoll._cuda.abort_notices import AbortNotice, AbortNotices
from aiocoll._cuda.binding import Binding
from aiocoll._cuda.interruption import Interruption
from aiocoll._cuda.launch_order import Job, Part, Turns
from aiocoll._log.endpoint import Log, Waiting
from aiocoll.backend import Buffer, Call, Done, Outcome, StreamBackend

if TYPE_CHECKING:
    from aiocoll._cuda.stream_context import StreamContext

_log = logging.getLogger("aiocoll")

_RELEASE_SECONDS = 2.5
_LONGEST_ROLL_CALL_SECONDS = 30.0
# Where the host backend moves nothing, a message's length travels in its signature.
_SIZED = re.compile(r"(.*) \((\d+) bytes of (host|device) memory\)", re.DOTALL)


class Scheduler:
    """For any thread. Until a call needs the lane, there is no thread and no driver.

    With ``carries_host``, the host backend only matches, and host buffers take the lane too.
    """

    def __init__(
        self,
        name: str,
        team: ControlChannel,
        host: Log,
        host_name: str,
        gpu: Binding,
        *,
        heartbeat_timeout: float,
        join_timeout: float,
        carries_host: bool,
    ) -> None:
        self.name = name
        self.team = team
        self.host = host
        self.host_name = host_name
        self.heartbeat_timeout = heartbeat_timeout
        self.join_timeout = join_timeout
        self.carries_host = carries_host
        self.backend_name: str | None = None
        self.ending: Aborted | Lost | None = None
        self.started = False
        self.roll_call: concurrent.futures.Future[None] | None = None
        """If work was given up: ends once no live rank would be misled by the engine's abort."""
        self.notices = AbortNotices(team, self._hear)
        self.break_group: Callable[[Sequence[int]], None] = self.broken
        self._gpu = gpu
        self._lock = new_lock()
        self._turns = Turns(team.rank)
        self._parted: dict[int, AbortNotice] = {}
        self._interrupted = Interruption()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._released: concurrent.futures.Future[None] = concurrent.futures.Future()

    def start(self, name: str, site: "StreamContext", engine: StreamBackend | None) -> None:
        """Take over what was opened at the join."""
        self.backend_name, self._interrupted = name, site.interrupted
        self._start(site, engine)

    def stand_in(self, call: Call) -> Call:
        """What the host backend matches in the call's place."""
        match = Call(call.kind, (), (), "", call.peer, call.key, call.signature, call.finish)
        if call.kind == "send":
            match.ordered, nbytes = True, sum(buffer.nbytes for buffer in call.inputs)
            if self.carries_host:
                memory = "host" if type(call) is Call else "device"
                match.signature += f" ({nbytes} bytes of {memory} memory)"
            else:
                match.inputs = [Buffer(np.array([nbytes], "<u8").view(np.uint8), "uint8")]
        elif call.kind != "recv":
            match.ordered = call.kind != "barrier"
            match.kind, match.peer = "barrier", None
        return match

    def run(self, call: Call, match: Done | Received) -> None:
        """Run a call in the turn that its match gave it, and then call its ``finish``."""
        assert match.turn is not None
        part = self._part(call, match)
        with self._lock:
            if self.ending is not None:
                return _report_soon([call], self.ending)
            lost = self._stranding(self._turns.add(match.turn, part))
            if not self.started and not lost:
                self._start(None, None)
        if lost:
            self.break_group(lost)
        self.wake()

    def pending(self) -> int:
        return self._turns.parts

    def moves(self) -> int:
        return self._turns.finished.total()

    def progress(self, finish: object) -> tuple[int, tuple[int, ...]]:
        """If the call with this ``finish`` is next to end: a count above zero, and its peers."""
        with self._lock:
            job = next(iter(self._turns.unreported.values()), None)
        if job is None or all(part.call.finish != finish for part in job.parts):
            return 0, ()
        return self.moves() + 1, self._peers_of(job)

    def _peers_of(self, job: Job) -> tuple[int, ...]:
        peers = range(self.team.size) if job.peer is None else [job.peer]
        return tuple(rank for rank in peers if rank != self.team.rank)

    def waiting(self) -> list[Waiting]:
        now = monotonic()
        found: list[Waiting] = []
        for job in self._turns.unreported.copy().values():
            ranks = self._peers_of(job)
            found += (Waiting(part.call, now - job.since, True, ranks) for part in job.parts)
        return found

    # How it ends.

    def broken(self, lost: Sequence[int]) -> None:
        self._end(Lost(tuple(lost)))

    def close(self, doubtful: Iterable[int | None]) -> None:
        """``doubtful``: the peers of calls that may have matched unheard. None stands for any."""
        with self._lock:
            peers = {*doubtful, *(job.peer for job in self._turns.unreported.values())}
            if self._end(Aborted()) and peers:
                audience = None if None in peers else [p for p in peers if p is not None]
                finished = dict(self._turns.finished)
                self._announce(AbortNotice(self.team.rank, (), finished, audience))

    async def announced(self) -> None:
        """After `close`: wait until the other ranks have heard, which needs the team."""
        if self.roll_call is not None:
            await asyncio.wrap_future(self.roll_call)
        await self.notices.delivered()

    async def released(self) -> None:
        """After `close`: wait a little for the engine to close."""
        if self.started:
            await asyncio.wait([asyncio.wrap_future(self._released)], timeout=_RELEASE_SECONDS)
        self._interrupted.set()

    def disown(self) -> None:
        """In a forked child, which has no lane."""
        self._lock = threading.RLock()
        self._inherited, self._turns = self._turns, Turns(self.team.rank)
        self.ending = Aborted()

    # For the lane.

    def next_job(self) -> tuple[int, Job] | None:
        with self._lock:
            return self._turns.due.popleft() if self._turns.due else None

    def wake(self) -> None:
        self._wakes.put(None)

    def sleep(self, seconds: float | None) -> None:
        with suppress(queue.Empty):
            self._wakes.get(timeout=seconds)
            while True:
                self._wakes.get_nowait()

    def report(self, turn: int, job: Job) -> None:
        """Unless the group has ended: then a finished event says nothing about the data."""
        with self._lock:
            if not self._turns.finish(turn):
                return
        for part in job.parts:
            assert part.outcome is not None
            _report([part.call], part.outcome)

    def fail(self, error: Exception) -> None:
        """The engine is out of step with its peers."""
        lost = (self.team.rank,)
        self._end(Lost(lost), error)
        self.break_group(lost)

    def _start(self, site: "StreamContext | None", engine: StreamBackend | None) -> None:
        def serve() -> None:
            try:
                # Imported late, and here: a group of host arrays never needs them.
                from aiocoll._cuda.launch_thread import LaunchThread
                from aiocoll._cuda.stream_context import StreamContext

                place = site or StreamContext(self._gpu.default(), self._interrupted)
                LaunchThread(self, place, self._released).serve(engine)
            except BaseException as error:
                self.fail(error if isinstance(error, Exception) else RuntimeError(repr(error)))
                with suppress(concurrent.futures.InvalidStateError):
                    self._released.set_result(None)

        self.started = True
        run_last(engine, serve, "aiocoll-cuda-lane")

    def _part(self, call: Call, match: Done | Received) -> Part:
        if isinstance(match, Done):
            return Part(call, call.peer if call.kind == "send" else None)
        if self.carries_host and (sized := _SIZED.fullmatch(match.signature)):
            return Part(call, match.source, sized[1], int(sized[2]), sized[3] == "host")
        nbytes = 0 if match.data is None else int.from_bytes(match.data, "little")
        return Part(call, match.source, match.signature, nbytes)

    def _end(self, ending: Aborted | Lost, error: Exception | None = None) -> bool:
        with self._lock:
            if self.ending is not None:
                return False
            jobs = self._turns.give_up()
            if self.team.size > 1 and any(job.peer != self.team.rank for job in jobs):
                lost = ending.ranks if isinstance(ending, Lost) else (self.team.rank,)
                # By then a rank that does not answer has been given up.
                seconds = min(2 * self.heartbeat_timeout, _LONGEST_ROLL_CALL_SECONDS)
                self.roll_call = reactor.spawn(self.notices.call_the_roll(lost, seconds))
            # An engine with nothing left to do gets to close in peace, and deliver what it sent.
            if jobs or isinstance(ending, Lost):
                self._interrupted.set()
            self.ending = ending
        self.wake()
        if jobs:
            _report_soon([part.call for job in jobs for part in job.parts], error or ending)
        return True

    def _announce(self, parting: AbortNotice) -> None:
        if self.team.size > 1:
            reactor.loop().call_soon_threadsafe(self.notices.announce, parting)

    def _hear(self, parting: AbortNotice) -> None:
        if parting.lost:
            return self.break_group(parting.lost)
        with self._lock:
            self._parted[parting.rank] = parting
            lost = self._stranding(self._turns.unreported.values())
        if lost:
            self.break_group(lost)

    def _stranding(self, jobs: Iterable[Job]) -> list[int]:
        """The ranks that have left without doing their part of these."""
        lost = set()
        for job in jobs:
            for rank, parting in self._parted.items():
                if job.number is not None and job.peer in (None, rank):
                    counted_under = None if job.peer is None else self.team.rank
                    if job.number >= parting.finished.get(counted_under, 0):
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
