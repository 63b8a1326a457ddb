"""Joins the state machines to a team, an engine and the threads that call them."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Sequence
from functools import partial
from time import monotonic

from aiocoll._algorithms.compose import COLLECTIVES, Composer
from aiocoll._control import ControlChannel
from aiocoll._core import reactor
from aiocoll._matching.hub import Hub
from aiocoll._matching.launcher import Job, Launcher
from aiocoll._matching.ledger import Entry, Ledger
from aiocoll._matching.protocol import (
    MAX_BATCH,
    Malformed,
    Pair,
    Start,
    decode_batch,
    decode_bulletin,
    encode,
)
from aiocoll.backend import Backend, Call, Counters, MatchingBackend, Outcome, Waiting

_log = logging.getLogger("aiocoll")

# How often a rank whose calls are pending asks the hub who is missing.
_ASK_SECONDS = 2.0
# An engine often fails because a peer has died. The control plane gets this long to name it.
_BLAME_SECONDS = 0.5
_RELEASE_SECONDS = 1.0


class SoloBackend(Backend):
    """Serves a group of one where no plugin can run."""

    api_version = 1

    def start(self, call: Call) -> None:
        # A lone rank's operations, messages to itself included, are composed of local copies.
        raise ValueError(f"a group of one has no peer for a {call.kind}")

    def close(self) -> None:
        """It holds nothing."""


class MatchedBackend(MatchingBackend):
    """Made on the reactor, which also calls `released` and the methods for the team's events."""

    def __init__(
        self, inner: Backend, team: ControlChannel, *, check: bool, heartbeat_timeout: float
    ) -> None:
        rank, size = team.rank, team.size
        native = COLLECTIVES.intersection(inner.operations if size > 1 else ())
        # Ranks do not agree on where an unmatched call falls among the matched ones. So only the
        # engine's own collectives skip matching, and all else keeps to sends and receives.
        self._unchecked = bool(native) and not check
        self._unmatched = Composer(rank, size, type(inner), native)
        self._matched = Composer(rank, size, type(inner), () if self._unchecked else native)
        self.context = inner.context
        self._team = team
        self._loop = reactor.loop()
        self._blame_seconds = min(_BLAME_SECONDS, heartbeat_timeout)
        self._launcher = Launcher(inner)
        self._lock = threading.RLock()  # Guards the ledger.
        self._ledger = Ledger(rank, size, self._launch, unchecked=self._unchecked)
        self._flush_due = False
        # The rest belongs to the reactor.
        self._hub = Hub(rank, size, None, monotonic()) if rank == 0 else None
        self._asking: asyncio.TimerHandle | None = None
        self._faults: list[tuple[Sequence[Entry], Exception]] = []
        self._settled = asyncio.Event()
        self._released = False

    def submit(self, call: Call) -> object:
        may_skip = self._unchecked and not (call.key or call.ordered)
        skip_match = may_skip and self._unmatched.is_native(call)
        with self._lock:
            serial = self._ledger.submit(call, monotonic(), skip_match=skip_match)
            self._flush_soon()
        return serial

    def withdraw(self, handle: object, reason: str) -> None:
        if isinstance(handle, int):
            with self._lock:
                self._ledger.withdraw(handle, reason)
                self._flush_soon()

    def refuse(self, kind: str, key: bytes, peer: int | None, why: str) -> None:
        with self._lock:
            self._ledger.refuse(kind, key, peer, why)
            self._flush_soon()

    def ban(self, key: bytes) -> None:
        with self._lock:
            self._ledger.ban(key)
            self._flush_soon()

    def pending(self) -> int:
        return len(self._ledger.entries) + len(self._ledger.reports)

    def waiting(self) -> list[Waiting]:
        """Whom an unmatched collective waits for is what the hub said when it was last asked."""
        with self._lock:
            entries = list(self._ledger.entries.values())
        peers, now = self._launcher.peers(), monotonic()
        others = (rank for rank in range(self._team.size) if rank != self._team.rank)
        busy = tuple(rank for rank in others if None in peers or rank in peers)
        found = []
        for entry in entries:
            ranks = entry.ranks or (busy if entry.launched else ())
            found.append(Waiting(entry.call, now - entry.since, entry.launched, ranks))
        return found

    def counters(self) -> Counters:
        return Counters(tuple(self._ledger.waited))

    def close(self, lost: Sequence[int] = ()) -> None:
        with self._lock:
            self._launcher.halt()
            self._ledger.close(lost)
            self._flush_soon()

    async def released(self) -> None:
        """After `close`: wait a little for the engine to close and the hub to hear, then go."""
        self._flush()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                await self._settled.wait()
                await asyncio.wrap_future(self._launcher.closed)
        self._released = True
        if self._hub is not None:
            self._hub.retire(monotonic())
            self._publish(self._hub)

    # The team's events.

    def peer_closed(self, rank: int) -> None:
        with self._lock:
            self._ledger.peer_closed(rank)
        if self._hub is not None:
            self._hub.leave(rank)
            self._publish(self._hub)
        self._flush()

    def hub_changed(self, hub: int) -> None:
        with self._lock:
            self._ledger.hub_changed()
        if hub == self._team.rank:
            self._hub = Hub(hub, self._team.size, self._ledger.handover, monotonic())
            self._hub.retired = self._released
            self._hub.take_over(self._ledger.departed)
            self._publish(self._hub)
        self._flush()

    def from_rank(self, rank: int, data: bytes) -> None:
        assert self._hub is not None
        try:
            self._hub.receive(rank, decode_batch(data), monotonic())
        except Malformed as error:
            self._log_malformed(rank, error)
            self._hub.break_up((rank,))
        self._publish(self._hub)

    def from_hub(self, data: bytes) -> None:
        try:
            bulletin = decode_bulletin(data)
        except Malformed as error:
            self._log_malformed(self._team.hub, error)
            return self.close([self._team.hub])
        with self._lock:
            self._ledger.receive(bulletin)
            while self._faults:
                self._ledger.fail(*self._faults.pop())
        self._flush()

    def _log_malformed(self, rank: int, error: Malformed) -> None:
        _log.error("group %r: rank %d sent a malformed message: %s", self._team.name, rank, error)

    def _publish(self, hub: Hub) -> None:
        for rank, bulletin in hub.bulletins():
            self._team.send_from_hub([rank], encode(bulletin))

    # The ledger's output.

    def _flush_soon(self) -> None:
        """The lock is held. Calls made before the reactor gets to it share one message."""
        if not self._flush_due and self._ledger.has_output:
            self._flush_due = True
            self._loop.call_soon_threadsafe(self._flush)

    def _flush(self) -> None:
        ledger = self._ledger
        with self._lock:
            self._flush_due = False
            batch = ledger.batch()
            count = min(len(ledger.reports), MAX_BATCH)
            reports = [ledger.reports.popleft() for _ in range(count)]
            self._flush_soon()
        if batch is not None:
            self._team.send_to_hub(encode(batch))
        if ledger.ending is not None:
            self._wind_down()
        elif ledger.entries and self._asking is None:
            self._asking = self._loop.call_later(_ASK_SECONDS, self._ask)
        self._report(reports)

    def _wind_down(self) -> None:
        self._launcher.close()
        self._faults.clear()
        if self._asking is not None:
            self._asking.cancel()
        if not self._ledger.owes_word:
            self._settled.set()

    def _ask(self) -> None:
        self._asking = None
        with self._lock:
            entries = self._ledger.entries.values()
            if any(
                not each.launched and each.call.kind not in ("send", "recv") for each in entries
            ):
                self._ledger.ask()
                self._flush_soon()

    def _report(self, reports: Sequence[tuple[Call, Outcome]]) -> None:
        for call, outcome in reports:
            try:
                call.finish(outcome)
            except Exception:
                _log.exception("group %r: reporting a %s failed", self._team.name, call.kind)

    # The engine.

    def _launch(self, entries: Sequence[Entry], match: Start | Pair | None) -> None:
        if match is None:
            plan = self._unmatched.collective(entries[0].call, scattered=False)
        elif isinstance(match, Start):
            plan = self._matched.collective(entries[0].call, scattered=match.scattered)
        else:
            plan = self._matched.message([entry.call for entry in entries], match)
        job = Job(plan, partial(self._succeed, entries), partial(self._suspect, entries))
        self._launcher.launch(job, matched=match is not None)

    def _succeed(self, entries: Sequence[Entry], outcome: Outcome) -> None:
        with self._lock:
            reports = self._ledger.finish(entries, outcome)
        self._report(reports)

    def _suspect(self, entries: Sequence[Entry], error: Exception) -> None:
        self._launcher.halt()
        if self._ledger.ending is None:
            fail = partial(self._fail, entries, error)
            self._loop.call_soon_threadsafe(self._loop.call_later, self._blame_seconds, fail)

    def _fail(self, entries: Sequence[Entry], error: Exception) -> None:
        # Only the hub can name a peer, so the engine is blamed once the hub is known to be awake.
        self._faults.append((entries, error))
        with self._lock:
            self._ledger.ask()
        self._flush()
