"""Opens a group's backend and its log, on all its ranks together."""

from contextlib import ExitStack, closing, nullcontext

from aiocoll._backends import discovery, selection
from aiocoll._backends.engine_thread import run_last
from aiocoll._backends.opening import OpenOnGpu, context_of, open_backend, open_best_backend
from aiocoll._control import ControlChannel
from aiocoll._core.errors import BackendError
from aiocoll._log.endpoint import Log, Threads
from aiocoll._log.host_opening import open_host
from aiocoll._log.link import LogLink
from aiocoll._log.shared_memory import SharedMemory
from aiocoll.backend import Backend, StreamBackend


async def open_log(
    control: ControlChannel,
    group: str,
    deadline: float,
    heartbeat_timeout: float,
    threads: Threads,
    open_on_gpu: OpenOnGpu | None,
) -> tuple[LogLink, str, StreamBackend | None]:
    """The log, the backend's name, and that backend if host arrays have to go by way of the GPU."""
    selection.wanted_for_cuda(group, control.offers)
    selection.choose(group, control.offers, control.hosts, {})  # A hopeless wish fails at once.
    memory, failed = None, {}
    if len(set(control.hosts)) == 1 and selection.all_share_memory(control.offers):
        try:
            memory = await open_backend(
                control, discovery.SHM, deadline, SharedMemory, SharedMemory.close, None
            )
        except BackendError as error:
            failed[discovery.SHM] = error
    with ExitStack() as undo, closing(memory) if memory else nullcontext():
        name, backend = await open_best_backend(control, group, deadline, failed, open_on_gpu)
        on_gpu = backend if isinstance(backend, StreamBackend) else None
        engine = backend if isinstance(backend, Backend) else None
        if engine is None and memory is None:
            engine = discovery.SoloBackend(context_of(control))
        if engine is not None:
            undo.callback(run_last, engine, engine.close, "aiocoll-close")
        undo.callback(_abort, on_gpu)
        bypass = all(offer.bypass for offer in selection.distinct(control.offers).values())
        host = None
        if isinstance(backend, Backend) and selection.all_share_memory(control.offers):
            host, threads = await open_host(control, name, backend, threads, deadline, undo)
        log = Log(control.rank, control.size, memory, engine, threads, bypass=bypass, host=host)
        undo.pop_all()
    link = LogLink(log, control, heartbeat_timeout)
    try:
        await link.connect(deadline)
    except BaseException:
        log.close()
        link.release()
        _abort(on_gpu)
        raise
    return link, name, on_gpu


def _abort(engine: StreamBackend | None) -> None:
    if engine is not None:
        run_last(engine, lambda: engine.close(abort=True), "aiocoll-close")
