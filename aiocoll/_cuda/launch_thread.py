"""The thread that runs a group's matched CUDA calls, and the one that sleeps until they end."""

import concurrent.futures
import logging
import os
import queue
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from aiocoll._backends.engine_thread import EngineThread
from aiocoll._backends.opening import context_of
from aiocoll._core import reactor
from aiocoll._core.errors import BackendError, BackendUnavailableError, PeerLostError
from aiocoll._core.outcomes import Gone, Lost
from aiocoll._core.threads import run_alone
from aiocoll._cuda.completing import CompletingEngine
from aiocoll._cuda.device import Event
from aiocoll._cuda.engines import open_cuda_engine
from aiocoll._cuda.launch_order import Job
from aiocoll._cuda.running import Run, Runner
from aiocoll._cuda.staging import StagingEngine, StagingError
from aiocoll._cuda.stream_context import StreamContext
from aiocoll.backend import StreamBackend

if TYPE_CHECKING:
    from aiocoll._cuda.scheduler import Scheduler

_log = logging.getLogger("aiocoll")

_CHECK_SECONDS = 0.025
# An engine often fails because a peer has died. The control plane gets this long to name it.
_BLAME_SECONDS = 0.5

# The lanes that have work on a plugin's stream.
_busy: dict["LaunchThread", tuple[int, str, str]] = {}
_warned = False


class LaunchThread:
    """Made on its own thread, which makes every call to the engine."""

    def __init__(
        self, relay: "Scheduler", site: StreamContext, released: concurrent.futures.Future[None]
    ):
        self._relay = relay
        self._team = relay.team
        self._site = site
        self._released = released
        self._runner: Runner | None = None
        self._chosen = False
        # Such an engine would keep the thread from reporting what it has finished.
        self._blocks = True
        self._runs: deque[Run] = deque()
        self._to_watch: queue.SimpleQueue[Run | None] = queue.SimpleQueue()
        self._check_at = 0.0
        self._failure: Exception | None = None

    def serve(self, engine: StreamBackend | None) -> None:
        """Run until the group ends. ``engine`` is the one that was opened at the join, if any."""
        with self._site.device.in_background():
            run_alone(self._watch, "aiocoll-cuda-waiter")
            try:
                if self._relay.backend_name is not None:
                    self._adopt(engine)
                while self._relay.ending is None:
                    self._step()
            except Exception as error:
                # Its frames hold the scratch of a launch that the engine may yet put on the stream.
                self._failure = error
                self._suspect(error)
            finally:
                self._shut_down()

    def _step(self) -> None:
        self._settle()
        due = None if self._blocks and self._runs else self._relay.next_job()
        if due is not None:
            self._launch(*due)
        else:
            self._relay.sleep(_CHECK_SECONDS if self._runs else None)

    def _launch(self, turn: int, job: Job) -> None:
        if job.peer is None and not self._chosen:
            try:
                self._open()
            except (BackendError, BackendUnavailableError) as error:
                # Every rank has heard the same, and nothing was launched: the group is usable.
                job.parts[0].outcome = error
                return self._relay.report(turn, job)
        runner = self._runner or self._use(None)
        self._runs.append(run := Run(turn, job))
        if not self._blocks:
            self._note_busy()
        runner.launch(run)
        self._to_watch.put(run)

    def _open(self) -> None:
        relay, thread = self._relay, EngineThread()
        deadline = monotonic() + relay.join_timeout
        opening = reactor.spawn(
            open_cuda_engine(self._team, self._site, relay.host_name, deadline, thread)
        )
        opening.add_done_callback(lambda _: thread.stop())
        thread.serve()
        relay.backend_name, engine = opening.result()
        self._adopt(engine)

    def _adopt(self, engine: StreamBackend | None) -> None:
        self._chosen = True
        if engine is not None:
            staging = self._runner
            self._use(engine)
            if staging is not None:
                staging.engine.close(abort=False)

    def _use(self, engine: StreamBackend | None) -> Runner:
        team, site = self._team, self._site
        engine = engine or StagingEngine(context_of(team, site), self._relay.host, site.device)
        self._blocks = isinstance(engine, StagingEngine | CompletingEngine)
        self._runner = Runner(team.rank, team.size, site, engine)
        return self._runner

    def _settle(self) -> None:
        runs = self._runs
        if not runs or not (runs[0].over or monotonic() >= self._check_at):
            return
        assert self._runner is not None
        # Counted first: the check vouches only for what had ended before it.
        ended = next((index for index, run in enumerate(runs) if not run.over), len(runs))
        self._runner.engine.check()
        self._check_at = monotonic() + _CHECK_SECONDS
        for _ in range(ended):
            if runs[0].error is not None:
                raise runs[0].error
            if self._relay.ending is not None:
                return
            self._runner.collect(runs[0])
            turn, job = runs[0].turn, runs.popleft().job
            if not runs:
                _busy.pop(self, None)
            self._relay.report(turn, job)

    def _watch(self) -> None:
        with self._site.device.in_background():
            while (run := self._to_watch.get()) is not None:
                try:
                    assert run.done is not None
                    run.done.wait()
                except Exception as error:
                    run.error = error
                run.over = True
                del run  # Or its arrays would live until the next one comes.
                self._relay.wake()

    def _suspect(self, error: Exception) -> None:
        if isinstance(error, PeerLostError) and error.ranks:
            return self._relay.break_group(error.ranks)
        if isinstance(error, StagingError) and isinstance(error.outcome, Gone | Lost):
            return self._relay.break_group(error.outcome.ranks)
        if not self._site.interrupted.wait(min(_BLAME_SECONDS, self._relay.heartbeat_timeout)):
            self._relay.fail(error)

    def _shut_down(self) -> None:
        _busy.pop(self, None)
        self._to_watch.put(None)
        try:
            if self._relay.roll_call is not None and not self._blocks:
                concurrent.futures.wait([self._relay.roll_call])
            if self._runner is not None:
                self._runner.engine.close(abort=self._site.interrupted.is_set())
        except Exception:
            _log.exception("group %r: its CUDA backend failed to close", self._team.name)
        finally:
            self._released.set_result(None)
        if self._runs:
            # An abort ends the engine's kernels, but not the copies that are queued among them.
            with suppress(Exception):
                Event(self._site.device, self._site.stream).wait()
            self._runs.clear()
        self._runner = self._failure = None

    def _note_busy(self) -> None:
        global _warned
        ordinal, team = self._site.device.ordinal, self._team
        _busy[self] = ordinal, team.id, self._relay.name
        if _warned or len(_busy) == 1:
            return
        for lane, (device, group, name) in _busy.copy().items():
            if device == ordinal and group != team.id and lane._relay.ending is None:
                _warned = True
                return _log.warning(
                    "groups %r and %r both have work outstanding on cuda:%d. That can deadlock. "
                    "Await one group's work before starting the other's",
                    name,
                    self._relay.name,
                    ordinal,
                )


os.register_at_fork(after_in_child=_busy.clear)
