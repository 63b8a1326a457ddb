"""The thread that launches a group's CUDA calls in their turn, and the one that sleeps on them."""

import logging
import queue
from collections import deque
from contextlib import suppress
from time import monotonic

from aiocoll._arrays.binding import Binding
from aiocoll._core.batches import Batch
from aiocoll._core.errors import BackendError, BackendUnavailableError, PeerLostError
from aiocoll._core.outcomes import Gone, Lost
from aiocoll._core.threads import run_alone
from aiocoll._cuda.device import Event
from aiocoll._cuda.device_order import DeviceOrder
from aiocoll._cuda.launch_order import Launch
from aiocoll._cuda.runners import Runners
from aiocoll._cuda.running import Run, Runner
from aiocoll._cuda.scheduler import Scheduler
from aiocoll._cuda.staging import StagingError
from aiocoll._cuda.stream_context import StreamContext
from aiocoll.backend import DONE

_log = logging.getLogger("aiocoll")

_CHECK_SECONDS = 0.025
# Nothing wakes this thread for a direct launch, whose engine may yet fail.
_DIRECT_CHECK_SECONDS = 0.2
# An engine often fails because a peer has died. The control plane gets this long to name it.
_BLAME_SECONDS = 0.5
# How long a message waits for others of its batch. One that has not matched may depend on it.
_UNMATCHED_SECONDS, _MATCHED_SECONDS = 0.002, 0.05
_BATCH_STEP_SECONDS = 0.0005
# NCCL splits a larger group into several kernels, in an order of its own.
_MOST_MESSAGES = 32


class LaunchThread:
    """Runs one rank's launches. Made on the only Python thread that calls its engines."""

    _order: DeviceOrder

    def __init__(
        self,
        scheduler: Scheduler,
        binding: Binding,
        host_backend: str,
        heartbeat_timeout: float,
        join_timeout: float,
    ) -> None:
        self._scheduler = scheduler
        self._direct = scheduler.direct
        self._gpu = scheduler.context or StreamContext(binding, scheduler.interrupted)
        self._runners = Runners(scheduler, self._gpu, host_backend, heartbeat_timeout, join_timeout)
        self._blame_seconds = min(_BLAME_SECONDS, heartbeat_timeout)
        self._runs: deque[Run] = deque()
        self._to_watch: queue.SimpleQueue[Run | None] = queue.SimpleQueue()
        self._check_at = 0.0
        self._lingering: tuple[Batch | None, float] = None, 0.0  # Awaited, and since when.
        self._failure: Exception | None = None

    def serve(self) -> None:
        """Run until the group ends."""
        with self._gpu.device.in_background():
            run_alone(self._watch, "aiocoll-cuda-waiter")
            self._order = self._scheduler.enter_device(self._gpu)
            try:
                self._runners.adopt_joined()
                while self._scheduler.ending is None:
                    self._step()
            except Exception as error:
                # Its frames hold the scratch of a launch that the engine may yet put on the stream.
                self._failure = error
                self._suspect(error)
            finally:
                self._shut_down()

    def _step(self) -> None:
        self._settle()
        # An engine that blocks would keep the thread from reporting what it has finished.
        blocked = self._runs and self._runs[-1].runner.blocks
        if (first := None if blocked else self._order.next_of(self._scheduler)) is None:
            idle = _DIRECT_CHECK_SECONDS if self._direct.is_open else None
            self._scheduler.sleep(_CHECK_SECONDS if self._runs else idle)
        elif self._waits_for_batch(first):
            self._scheduler.sleep(_BATCH_STEP_SECONDS)
        elif launches := self._take_turn(first):
            with self._direct.holding_engine():
                self._direct.check()  # Or peers would take this launch for the one that failed.
                self._launch(launches)
            # After an error the turn is kept until the abort, since the engine may yet launch.
            self._order.pass_turn(self._scheduler)
            self._scheduler.allow_direct()

    def _waits_for_batch(self, launch: Launch) -> bool:
        if (batch := launch.batch) is None or (batch.placed >= batch.size and not batch.open):
            return False
        if self._lingering[0] is not batch:
            self._lingering = batch, monotonic()
        seconds = _MATCHED_SECONDS if batch.placed < batch.matched else _UNMATCHED_SECONDS
        return monotonic() < self._lingering[1] + seconds

    def _take_turn(self, first: Launch) -> list[Launch]:
        """Messages that follow each other go together, once their connections have been made."""
        runner, taken = self._runners.connected(first), [0]

        def wanted(launch: Launch) -> bool:
            taken[0] += 1
            if taken[0] == 1:
                return launch is first
            alike = runner is not None and self._runners.connected(launch) is runner
            return alike and taken[0] <= _MOST_MESSAGES

        return self._order.take(self._scheduler, wanted)

    def _launch(self, launches: list[Launch]) -> None:
        first, runner = launches[0], None
        if all(part.outcome is DONE for part in first.parts):
            self._follow_other_group(launches)
            try:
                runner = self._runners.open_for(first)
            except (BackendError, BackendUnavailableError) as error:
                # Its ranks have all heard the same, and nothing was launched: the group is usable.
                first.parts[0].outcome = error
        if not self._scheduler.begin(launches):
            return
        if runner is None:
            return self._scheduler.confirm(first)
        self._runs.append(run := Run(launches, runner))
        if runner.blocks:  # It leaves no kernel waiting, so the other groups can go on.
            self._order.pass_turn(self._scheduler)
        runner.launch(run)
        self._to_watch.put(run)

    def _follow_other_group(self, launches: list[Launch]) -> None:
        """Kernels that wait for other ranks must also run in one order, not only be launched so."""
        if self._runners.is_staged(launches[0]):
            return
        last, self._order.last_stream = self._order.last_stream, (self._scheduler, self._gpu.stream)
        if last is not None and last[0] is not self._scheduler:
            (event := Event(self._gpu.device, last[1])).precede(self._gpu.stream)
            for launch in launches:
                launch.after = [event]

    def _settle(self) -> None:
        runs = self._runs
        if not (runs and runs[0].over) and monotonic() < self._check_at:
            return
        self._check_at = monotonic() + _CHECK_SECONDS
        # Counted first: the check vouches only for what had ended before it.
        ended = next((index for index, run in enumerate(runs) if not run.over), len(runs))
        self._check({run.runner for run in runs})
        for _ in range(ended):
            if runs[0].error is not None:
                raise runs[0].error
            if self._scheduler.ending is not None:
                return
            if runs[0].copies is not None:
                runs[0].copies.download()
            for launch in runs.popleft().launches:
                self._scheduler.confirm(launch)

    def _check(self, runners: set[Runner]) -> None:
        direct = self._direct.state()
        if self._runners.whole is not None and (direct.oldest >= 0 or direct.error):
            runners.add(self._runners.whole)
        if runners:
            with self._direct.holding_engine():
                for runner in runners:
                    runner.engine.check()
        self._direct.check()

    def _watch(self) -> None:
        with self._gpu.device.in_background():
            while (run := self._to_watch.get()) is not None:
                try:
                    run.done.wait()
                except Exception as error:
                    run.error = error
                run.over = True
                del run  # Or its arrays would live until the next one comes.
                self._scheduler.wake()

    def _suspect(self, error: Exception) -> None:
        if isinstance(error, PeerLostError) and error.ranks:
            return self._scheduler.break_group(error.ranks)
        if isinstance(error, StagingError) and isinstance(error.outcome, Gone | Lost):
            return self._scheduler.break_group(error.outcome.ranks)
        if not self._gpu.interrupted.wait(self._blame_seconds):
            self._scheduler.fail(error)

    def _shut_down(self) -> None:
        scheduler = self._scheduler
        self._to_watch.put(None)
        self._direct.stop()
        # Held to the end, or native code would ask the freed engine about a kernel that it ended.
        with self._direct.holding_engine():
            for runner in self._runners.opened():
                try:
                    runner.engine.close(abort=self._gpu.interrupted.is_set())
                except Exception:
                    _log.exception("group %r: its CUDA backend failed to close", scheduler.name)
            self._order.drop(scheduler)
            self._order.pass_turn(scheduler)
            if self._runs or self._direct.state().oldest >= 0:
                # An abort ends the engine's kernels, but not the copies that are queued among them.
                with suppress(Exception):
                    Event(self._gpu.device, self._gpu.stream).wait()
            self._direct.close()
        self._order.leave(scheduler)
        self._runs.clear()
        self._failure = scheduler.engine = scheduler.context = None
