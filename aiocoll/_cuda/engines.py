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


class _Bid(msgspec.Struct, array_like=True):
    uuid: bytes
    offer: bytes


_bids = msgspec.msgpack.Decoder(_Bid)


async def open_cuda_engine(
    team: ControlChannel,
    site: StreamContext,
    host: str,
    deadline: float,
    thread: EngineThread | None = None,
) -> tuple[str, StreamBackend | None]:
    """The backend's name and its engine. With no engine, arrays are staged through ``host``."""
    wanted = discovery.wanted_for_cuda(team.name, team.offers)
    offer = await asyncio.wrap_future(
        run_alone(lambda: discovery.make_cuda_offer(wanted), "aiocoll-plugins")
    )
    mine = msgspec.msgpack.encode(_Bid(site.device.uuid, offer.encode()))
    bids = list(map(_bids.decode, await team.exchange(_TAG, mine)))
    if wanted == discovery.AUTO and len({bid.uuid for bid in bids}) < len(bids):
        return host, None
    may_stage = wanted in (discovery.AUTO, host)
    offers = [bid.offer for bid in bids]
    failed: dict[str, BackendError] = {}
    while True:
        try:
            name = discovery.choose(team.name, offers, team.hosts, failed, solo=False)
        except (BackendError, BackendUnavailableError) as error:
            if may_stage:
                _log.info("rank %d stages CUDA arrays through %r. %s", team.rank, host, error)
                return host, None
            raise
        try:
            return name, await open_engine(team, name, site, deadline, thread)
        except BackendError as error:
            failed[name] = error
            # Many builds of a backend for both kinds of memory lack CUDA, which is no surprise.
            if issubclass(discovery.load(name), Backend):
                may_stage = True
            elif may_stage:
                _log.warning("%s. Rank %d falls back to a slower backend", error, team.rank)


async def open_engine(
    team: ControlChannel,
    name: str,
    site: StreamContext,
    deadline: float,
    thread: EngineThread | None = None,
) -> StreamBackend:
    def construct(context: Context) -> StreamBackend:
        with site.device.in_background():
            engine = discovery.load(name)(context)
            if isinstance(engine, Backend):
                return CompletingEngine(context, engine, site.device)
        assert isinstance(engine, StreamBackend)
        return engine

    def discard(engine: StreamBackend) -> None:
        with site.device.in_background():
            engine.close(abort=True)

    prove = partial(GpuProof, site)
    return await open_backend(team, name, deadline, construct, discard, prove, site, thread)
