"""Chooses and opens the engine for a group's CUDA arrays, on all its ranks together."""

import asyncio
import logging
from functools import partial

import msgspec

from aiocoll._backends import discovery
from aiocoll._backends.engine_thread import EngineThread
from aiocoll._backends.opening import open_backend
from aiocoll._control import ControlChannel
from aiocoll._core.errors import BackendError, BackendUnavailableError
from aiocoll._core.threads import run_alone
from aiocoll._cuda.completing import CompletingEngine
from aiocoll._cuda.proof import GpuProof
from aiocoll._cuda.stream_context import StreamContext
from aiocoll.backend import Backend, Context, StreamBackend

_log = logging.getLogger("aiocoll")

_TAG = "choose cuda"


class _GpuOffer(msgspec.Struct, array_like=True):
    """A rank's GPU, and the backends that it can run there."""

    uuid: bytes
    offer: bytes


_gpu_offers = msgspec.msgpack.Decoder(_GpuOffer)


async def open_cuda_engine(
    control: ControlChannel,
    gpu: StreamContext,
    host: str,
    deadline: float,
    thread: EngineThread | None = None,
) -> tuple[str, StreamBackend | None]:
    """The backend's name and its engine. With no engine, arrays are staged through ``host``."""
    wanted = discovery.wanted_for_cuda(control.name, control.offers)
    offer = await asyncio.wrap_future(
        run_alone(lambda: discovery.make_cuda_offer(wanted), "aiocoll-plugins")
    )
    mine = msgspec.msgpack.encode(_GpuOffer(gpu.device.uuid, offer.encode()))
    found = list(map(_gpu_offers.decode, await control.exchange(_TAG, mine)))
    if wanted == discovery.AUTO and len({each.uuid for each in found}) < len(found):
        return host, None
    may_stage = wanted in (discovery.AUTO, host)
    offers = [each.offer for each in found]
    failed: dict[str, BackendError] = {}
    while True:
        try:
            name = discovery.choose(control.name, offers, control.hosts, failed, solo=False)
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


async def open_engine(
    control: ControlChannel,
    name: str,
    gpu: StreamContext,
    deadline: float,
    thread: EngineThread | None = None,
) -> StreamBackend:
    def construct(context: Context) -> StreamBackend:
        with gpu.device.in_background():
            engine = discovery.load(name)(context)
            if isinstance(engine, Backend):
                return CompletingEngine(context, engine, gpu.device)
        assert isinstance(engine, StreamBackend)
        return engine

    def discard(engine: StreamBackend) -> None:
        with gpu.device.in_background():
            engine.close(abort=True)

    prove, on_gpu = partial(GpuProof, gpu), gpu.for_engine(control)
    return await open_backend(control, name, deadline, construct, discard, prove, on_gpu, thread)
