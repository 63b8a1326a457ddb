"""Chooses and opens the engine for a group's CUDA arrays, on all its ranks together."""

import asyncio
import concurrent.futures
import logging
from functools import partial
from time import monotonic

from aiocoll._backends import discovery, selection
from aiocoll._backends.engine_thread import EngineThread
from aiocoll._backends.opening import open_backend
from aiocoll._backends.proof import Proof
from aiocoll._control import ControlChannel
from aiocoll._core.errors import BackendError, BackendUnavailableError
from aiocoll._core.threads import run_alone
from aiocoll._cuda.completing import CompletingEngine
from aiocoll._cuda.join_turn import JoinTurn
from aiocoll._cuda.memory import DeviceMemory
from aiocoll._cuda.running import DeviceCopies
from aiocoll._cuda.stream_context import StreamContext
from aiocoll.backend import Backend, Call, Context, StreamBackend

_log = logging.getLogger("aiocoll")

_ABORT_SECONDS = 10.0


class _GpuProof(Proof):
    """A proof in device memory. An engine that was given up may use that until it is closed."""

    def __init__(
        self, gpu: StreamContext, turn: JoinTurn | None, engine: StreamBackend, context: Context
    ) -> None:
        super().__init__(engine, context)
        self._turn = turn
        self._gpu, self._stream_engine, self._context = gpu, engine, context
        self._copies = DeviceCopies(gpu.device, gpu.stream)

    def run(self) -> None:
        if self._turn is not None:
            self._turn.take(self._context)
        super().run()
        if self._turn is not None:
            self._turn.leave()

    def stop(self) -> None:
        self._context.interrupted.set()

    def _transfer(self, calls: list[Call]) -> None:
        device, engine = self._gpu.device, self._stream_engine
        upload = partial(self._copies.replace, read=True, written=True)

        def on_device(call: Call) -> Call:
            inputs, outputs = list(map(upload, call.inputs)), list(map(upload, call.outputs))
            return Call(call.kind, inputs, outputs, call.op, call.peer)

        with device.in_background():
            engine.launch(list(map(on_device, calls)))
            # A copy to unpinned memory would wait for the stream, and could not be interrupted.
            DeviceMemory(self._context, engine.check).drain()
            engine.check()
            self._copies.download()
            self._copies.pairs.clear()


async def open_cuda_engine(
    control: ControlChannel,
    gpu: StreamContext,
    host: str,
    deadline: float,
    thread: EngineThread | None = None,
) -> tuple[str, StreamBackend | None]:
    """The backend's name and its engine. With no engine, arrays are staged through ``host``."""
    wanted = selection.wanted_for_cuda(control.name, control.offers)
    offer = await asyncio.wrap_future(
        run_alone(lambda: selection.make_cuda_offer(wanted), "aiocoll-plugins")
    )
    uuid = gpu.device.uuid
    infos = await control.exchange("choose cuda", uuid + offer.encode())
    if wanted == discovery.AUTO and len({info[: len(uuid)] for info in infos}) < len(infos):
        if control.rank == 0:
            _warn_of_sharing(control.name, [info[: len(uuid)] for info in infos])
        return host, None
    may_stage = wanted in (discovery.AUTO, host)
    offers = [info[len(uuid) :] for info in infos]
    # Only between hosts, and on a backend that encrypts, does staging hide more than an engine.
    hides = len(set(control.hosts)) > 1 and not selection.sends_in_the_clear(host, control.offers)
    ips = control.ips if hides else ()
    failed: dict[str, BackendError] = {}
    while True:
        try:
            name = selection.choose(
                control.name, offers, control.hosts, failed, ips=ips, solo=False
            )
        except (BackendError, BackendUnavailableError) as error:
            if may_stage:
                _log.info("rank %d stages CUDA arrays through %r. %s", control.rank, host, error)
                return host, None
            raise
        try:
            return name, await open_engine(control, name, gpu, deadline, thread)
        except BackendError as error:
            failed[name] = error
            # Many builds of a backend for both kinds of memory lack CUDA, which is no surprise.
            if issubclass(discovery.load(name), Backend):
                may_stage = True
            elif may_stage:
                _log.warning("%s. Rank %d falls back to a slower backend", error, control.rank)


def _warn_of_sharing(group: str, uuids: list[bytes]) -> None:
    first: dict[bytes, int] = {}
    second = next(rank for rank, uuid in enumerate(uuids) if first.setdefault(uuid, rank) != rank)
    _log.warning(
        "group %r: ranks %d and %d share a GPU, so the CUDA arrays of all %d ranks go through host "
        "memory, which is slow. Give each rank a GPU of its own with device=, or name a host "
        "backend as backend={'cuda': ...} if this is meant",
        *(group, first[uuids[second]], second, len(uuids)),
    )


async def open_engine(
    control: ControlChannel,
    name: str,
    gpu: StreamContext,
    deadline: float,
    thread: EngineThread | None = None,
) -> StreamBackend:
    has_launched = False
    discarded: concurrent.futures.Future[None] = concurrent.futures.Future()

    def construct(context: Context) -> StreamBackend:
        with gpu.device.in_background():
            engine = discovery.load(name)(context)
            if isinstance(engine, Backend):
                return CompletingEngine(context, engine)
        assert isinstance(engine, StreamBackend)
        return engine

    def discard(engine: StreamBackend) -> None:
        try:
            with gpu.device.in_background():
                engine.close(abort=True)
        finally:
            if turn is not None:
                turn.leave()
            discarded.set_result(None)

    def prove(engine: StreamBackend, context: Context) -> Proof:
        nonlocal has_launched
        has_launched = True
        return _GpuProof(gpu, turn, engine, context)

    # A launch thread opens an engine within the turn of the launch that needs it.
    turn = None if thread else JoinTurn(control.id, gpu)
    on_gpu = gpu.for_engine(control)
    try:
        return await open_backend(
            control, name, deadline, construct, discard, prove, on_gpu, thread
        )
    except BackendError:
        # Until it is aborted, it may still be putting a launch on the stream, which is used again.
        if has_launched:
            seconds = min(deadline - monotonic(), _ABORT_SECONDS)
            await asyncio.wait([asyncio.wrap_future(discarded)], timeout=seconds)
        raise
