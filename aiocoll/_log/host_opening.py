"""Opens the two levels of a group: each host's shared memory, and an engine among the leaders."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import count

from aiocoll._algorithms.compose import COLLECTIVES
from aiocoll._algorithms.topology import Topology
from aiocoll._backends import discovery
from aiocoll._backends.engine_thread import EngineThread
from aiocoll._backends.opening import open_backend
from aiocoll._backends.proof import Proof
from aiocoll._control import ControlChannel
from aiocoll._core.errors import BackendError
from aiocoll._log.endpoint import Log, Threads
from aiocoll._log.host import Host
from aiocoll._log.shared_memory import SharedMemory
from aiocoll.backend import Backend, Context

_log = logging.getLogger("aiocoll")


async def open_host(
    control: ControlChannel,
    name: str,
    engine: Backend,
    threads: Threads,
    deadline: float,
    undo: ExitStack,
) -> tuple[Host | None, Threads]:
    """None if there is only one level. ``engine`` works, so what fails here only costs speed."""
    topology = Topology(control.rank, control.hosts)
    if not topology.has_two_levels:
        return None, threads

    def share(context: Context) -> SharedMemory:
        return SharedMemory(_among(topology.neighbours, context, context.exchange))

    try:
        memory = await open_backend(
            control, discovery.SHM, deadline, share, SharedMemory.close, None
        )
    except BackendError as error:
        _log.warning("%s. Rank %d uses %r within its host too", error, control.rank, name)
        return None, threads
    with closing(memory):
        endpoint, size = None, len(topology.neighbours)
        if size > 1:
            own = topology.neighbours.index(control.rank)
            log = Log(own, size, memory, None, threads.among(topology.neighbours))
            undo.callback((endpoint := log.native).close, ())
            assert log.threads is not None
            threads = log.threads._replace(places=dict(zip(topology.neighbours, count())))
            log.threads = None  # The group's log keeps them.
    leaders = None
    if COLLECTIVES.intersection(engine.operations):
        thread = EngineThread.of(engine)
        make = partial(_open_among, topology.leaders, type(engine))
        try:
            opened = await open_backend(
                control,
                name,
                deadline,
                make,
                lambda opened: opened[0].close(),
                lambda opened, _: Proof(*opened, topology.leaders),
                thread=thread,
            )
        except BackendError as error:
            _log.warning("%s. Rank %d uses only its sends and receives", error, control.rank)
        else:
            leaders = opened[0]
            undo.callback(thread.submit, leaders.close)
    return Host(topology, endpoint, leaders), threads


def _among(
    ranks: Sequence[int], context: Context, exchange: Callable[[bytes], list[bytes]]
) -> Context:
    """The context of just these ranks, of which this is one."""

    def among_them(data: bytes) -> list[bytes]:
        parts = exchange(data)
        return [parts[rank] for rank in ranks]

    return dataclasses.replace(
        context,
        rank=ranks.index(context.rank),
        world_size=len(ranks),
        hosts=[context.hosts[rank] for rank in ranks],
        exchange=among_them,
    )


def _open_among(
    ranks: Sequence[int], plugin: type[Backend], context: Context
) -> tuple[Backend, Context]:
    """The other ranks attend each exchange, until one in which all are silent. They get a dummy."""
    if context.rank not in ranks:
        while any(context.exchange(b"")):
            pass
        alone = _among([context.rank], context, context.exchange)
        return discovery.SoloBackend(alone), alone

    def exchange(data: bytes) -> list[bytes]:
        return [part[1:] for part in context.exchange(b"+" + bytes(memoryview(data)))]

    theirs = _among(ranks, context, exchange)
    with ExitStack() as undo:
        engine = undo.enter_context(closing(plugin(theirs)))
        context.exchange(b"")
        undo.pop_all()
    return engine, theirs
