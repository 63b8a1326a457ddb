"""The thread that runs a group's matched CUDA calls, and the one that sleeps until they end."""

import logging
import os
import queue
from collections import deque
from contextlib import suppress
from time import monotonic

from aiocoll._arrays.binding import Binding
from aiocoll._backends.engine_thread import EngineThread
from aiocoll._core import reactor
from aiocoll._core.errors import BackendError, BackendUnavailableError, PeerLostError
from aiocoll._core.outcomes import Gone, Lost
from aiocoll._core.threads import run_alone
from aiocoll._cuda.completing import BlockingEngine
from aiocoll._cuda.device import Event
from aiocoll._cuda.engines import open_cuda_engine
from aiocoll._cuda.launch_order import Launch
from aiocoll._cuda.running import Run, Runner
from aiocoll._cuda.scheduler import Scheduler
from aiocoll._cuda.staging import StagingEngine, StagingError
from aiocoll._cuda.stream_context import StreamContext
from aiocoll.backend import StreamBackend

_log = logging.getLogger("aiocoll")

_CHECK_SECONDS = 0.025
# An engine often fails because a peer has died. The control plane gets this long to name it.
_BLAME_SECONDS = 0.5

# The launch threads that have work on a plugin's stream.
_busy: set["LaunchThread"] = set()
_warned = False


class LaunchThread:
    """Runs one rank's launches in order. Made on the only thread that calls the engine."""

    def __init__(
        self,
        scheduler: Scheduler,
        binding: Binding,
        host_backend: str,
        heartbeat_timeout: float,
        join_timeout: float,
    ) -> None:
        self._scheduler = scheduler
        self._control = scheduler.control
        self._gpu = scheduler.context or StreamContext(binding, scheduler.interrupted)
        self._host_backend = host_backend
        self._blame_seconds = min(_BLAME_SECONDS, heartbeat_timeout)
        self._join_timeout = join_timeout
        self._runner: Runner | None = None
        # Such an engine would keep the thread from reporting what it has finished.
        self._blocks = True
        self._runs: deque[Run] = deque()
        self._to_watch: queue.SimpleQueue[Run | None] = queue.SimpleQueue()
        self._check_at = 0.0
        self._failure: Exception | None = None

    def serve(self) -> None:
        """Run until the group ends."""
        with self._gpu.device.in_background():
            run_alone(self._watch, "aiocoll-cuda-waiter")
            try:
                if self._scheduler.engine is not None:
                    self._use(self._scheduler.engine)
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
        due = None if self._blocks and self._runs else self._scheduler.next_launch()
        if due is not None:
            self._launch(due)
        else:
            self._scheduler.sleep(_CHECK_SECONDS if self._runs else None)

    def _launch(self, launch: Launch) -> None:
        if launch.peer is None and self._scheduler.backend_name is None:
            try:
                self._open()
            except (BackendError, BackendUnavailableError) as error:
                # Every rank has heard the same, and nothing was launched: the group is usable.
                launch.parts[0].outcome = error
                return self._scheduler.report(launch)
        runner = self._runner or self._use(None)
        self._runs.append(run := Run(launch))
        launch.started = True
        if not self._blocks:
            self._note_busy()
        runner.launch(run)
        self._to_watch.put(run)

    def _open(self) -> None:
        scheduler, thread = self._scheduler, EngineThread()
        deadline = monotonic() + self._join_timeout
        opening = reactor.spawn(
            open_cuda_engine(self._control, self._gpu, self._host_backend, deadline, thread)
        )
        opening.add_done_callback(lambda _: thread.stop())
        thread.serve()
        scheduler.backend_name, engine = opening.result()
        if engine is not None:
            self._use(engine)

    def _use(self, engine: StreamBackend | None) -> Runner:
        """With no engine, arrays are staged. That holds nothing, so an engine may replace it."""
        context = self._gpu.for_engine(self._control)
        engine = engine or StagingEngine(context, self._scheduler.log)
        self._blocks = isinstance(engine, BlockingEngine)
        self._runner = Runner(self._gpu, context, engine)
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
            if self._scheduler.ending is not None:
                return
            if runs[0].stand_ins is not None:
                runs[0].stand_ins.download()
            launch = runs.popleft().launch
            if not runs:
                _busy.discard(self)
            self._scheduler.report(launch)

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
        _busy.discard(self)
        self._to_watch.put(None)
        try:
            if self._scheduler.awaits_roll_call and not self._blocks:
                self._scheduler.notices.roll_call().result()
            if self._runner is not None:
                self._runner.engine.close(abort=self._gpu.interrupted.is_set())
        except Exception:
            _log.exception("group %r: its CUDA backend failed to close", self._control.name)
        finally:
            self._scheduler.released.set_result(None)
        if self._runs:
            # An abort ends the engine's kernels, but not the copies that are queued among them.
            with suppress(Exception):
                Event(self._gpu.device, self._gpu.stream).wait()
            self._runs.clear()
        self._runner = self._failure = self._scheduler.engine = self._scheduler.context = None

    def _note_busy(self) -> None:
        global _warned
        _busy.add(self)
        if _warned or len(_busy) == 1:
            return
        ordinal = self._gpu.device.ordinal
        for other in _busy.copy():
            beside = other._gpu.device.ordinal == ordinal and other._control.id != self._control.id
            if beside and other._scheduler.ending is None:
                _warned = True
                return _log.warning(
                    "groups %r and %r both have work outstanding on cuda:%d. That can deadlock. "
                    "Await one group's work before starting the other's",
                    other._scheduler.name,
                    self._scheduler.name,
                    ordinal,
                )


os.register_at_fork(after_in_child=_busy.clear)
