"""`Runners`: a rank's engines for CUDA arrays, each opened when a launch first needs it."""

from collections.abc import Coroutine
from time import monotonic
from typing import Any

from aiocoll._backends.engine_thread import EngineThread
from aiocoll._core import reactor
from aiocoll._core.errors import PeerLostError
from aiocoll._cuda.engines import open_cuda_engine
from aiocoll._cuda.launch_order import Launch
from aiocoll._cuda.running import Runner
from aiocoll._cuda.scheduler import Scheduler
from aiocoll._cuda.staging import StagingEngine
from aiocoll._cuda.stream_context import StreamContext
from aiocoll.backend import DONE, StreamBackend

_Opened = tuple[str, StreamBackend | None]


class Runners:
    """For the launch thread. An engine is opened within a launch's turn, so by all its ranks.

    The group's engine needs every rank, and only a collective shows that all have a GPU. Until then
    a message opens an engine for its two ends.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        gpu: StreamContext,
        host_backend: str,
        heartbeat_timeout: float,
        join_timeout: float,
    ) -> None:
        self.whole: Runner | None = None
        self._scheduler, self._control = scheduler, scheduler.control
        self._gpu = gpu
        self._host_backend = host_backend
        self._heartbeat_timeout, self._join_timeout = heartbeat_timeout, join_timeout
        context = gpu.for_engine(self._control)
        self._staging = Runner(gpu, context, StagingEngine(context, scheduler.log))
        self._pairs: dict[int | None, Runner] = {self._control.rank: self._staging}

    def adopt_joined(self) -> None:
        """Use what the ranks chose at the join, if they did."""
        if self._scheduler.backend_name is not None:
            self._use(self._scheduler.engine)

    def opened(self) -> set[Runner]:
        return {each for each in (self.whole, *self._pairs.values()) if each is not None}

    def is_staged(self, launch: Launch) -> bool:
        return self._runner_of(launch) is self._staging

    def connected(self, launch: Launch) -> Runner | None:
        """The runner of a message, if it has carried one to or from that peer before.

        A first one connects, in a handshake for which both ends must launch the same calls.
        """
        runner, part = self._runner_of(launch), launch.parts[0]
        if runner is None or runner.blocks or part.outcome is not DONE:
            return None
        return runner if (part.call.kind, part.peer) in runner.connections else None

    def open_for(self, launch: Launch) -> Runner:
        if (runner := self._runner_of(launch)) is not None:
            return runner
        deadline, thread = monotonic() + self._join_timeout, EngineThread()
        if (peer := launch.peer) is None:
            opening = open_cuda_engine(
                self._control, self._gpu, self._host_backend, deadline, thread
            )
            self._scheduler.backend_name, engine = _serve(opening, thread)
            return self._use(engine)
        name, engine = _serve(self._open_pair(peer, deadline, thread), thread)
        self._scheduler.pair_backend_name = name
        runner = self._staging
        if engine is not None:
            numbers = {peer: int(peer > self._control.rank)}
            runner = Runner(self._gpu, self._gpu.for_engine(self._control), engine, numbers)
        self._pairs[peer] = runner
        return runner

    def _runner_of(self, launch: Launch) -> Runner | None:
        return self.whole or self._pairs.get(launch.peer)

    def _use(self, engine: StreamBackend | None) -> Runner:
        self.whole = self._staging
        if engine is not None:
            self.whole = Runner(self._gpu, self._gpu.for_engine(self._control), engine)
            self._scheduler.direct.open(self._gpu, engine)
        return self.whole

    async def _open_pair(self, peer: int, deadline: float, thread: EngineThread) -> _Opened:
        ends = sorted([self._control.rank, peer])
        name = f"{self._control.name}/ranks {ends[0]} and {ends[1]}"
        pair = self._control.subgroup(ends, name, self._heartbeat_timeout)
        # It is no part of the group's own channel, whose end would otherwise not reach it.
        self._scheduler.on_end(lambda: reactor.spawn(pair.close(clean=False)))
        try:
            await pair.once_connected(deadline)
            return await open_cuda_engine(pair, self._gpu, self._host_backend, deadline, thread)
        except PeerLostError as error:
            raise PeerLostError(str(error), [ends[rank] for rank in error.ranks]) from None
        finally:
            self._scheduler.on_end(None)
            await pair.close()


def _serve(opening: Coroutine[Any, Any, _Opened], thread: EngineThread) -> _Opened:
    """The engine is to know one thread, so this one makes the opening's calls to it."""
    outcome = reactor.spawn(opening)
    outcome.add_done_callback(lambda _: thread.stop())
    thread.serve()
    return outcome.result()
