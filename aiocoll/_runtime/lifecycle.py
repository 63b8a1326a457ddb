"""One rank's life in a group: its control channel, its backend, and how they end."""

import asyncio
import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from aiocoll._arrays.binding import Binding
from aiocoll._backends.selection import distinct
from aiocoll._control import ControlChannel
from aiocoll._control.deadline import until, with_grace
from aiocoll._control.labels import add_legend
from aiocoll._core import reactor
from aiocoll._core.errors import CollectiveError, RendezvousError
from aiocoll._core.future import Future, Promise, all_settled
from aiocoll._core.threads import run_alone, run_soon
from aiocoll._diagnostics import termination
from aiocoll._diagnostics.floods import report_floods
from aiocoll._diagnostics.trace import Trace
from aiocoll._log.collector import Collector
from aiocoll._log.endpoint import Threads
from aiocoll._log.link import LogLink
from aiocoll._log.opening import open_log
from aiocoll._ops.steps import RankInfo
from aiocoll._runtime.dispatcher import Dispatcher
from aiocoll._runtime.lazy_scheduler import SWITCH, LazyScheduler
from aiocoll._runtime.stalls import StallWatch, longest_waits

if TYPE_CHECKING:
    from aiocoll._cuda.stream_context import StreamContext

_log = logging.getLogger("aiocoll")

# After a join's deadline: the time for a step's own error, which says more, to reach every rank.
_REPORT_SECONDS = 0.5
# How long a close waits for the traces that dump_trace() is writing.
_DUMP_SECONDS = 10


@dataclass(frozen=True)
class Settings:
    """What a group hands on to those that are made from it."""

    backend: str
    cuda_backend: str | None
    on_gpu: bool
    ordinal: int | None
    check: bool
    op_timeout: float
    join_timeout: float
    heartbeat_timeout: float
    stall_seconds: float
    trace_folder: str | None


class GroupRuntime:
    """Hears the control channel's events on the reactor. `close` and `abort` are for any thread."""

    def __init__(
        self,
        control: ControlChannel,
        name: str,
        settings: Settings,
        backend_name: str,
        link: LogLink,
        gpu: Binding,
        *,
        carries_host: bool = False,
    ) -> None:
        self._link = link
        self.control = control
        self._settings = settings
        self.backend_name = backend_name
        self._scheduler = LazyScheduler(
            name,
            control,
            link,
            backend_name,
            gpu,
            heartbeat_timeout=settings.heartbeat_timeout,
            join_timeout=settings.join_timeout,
            carries_host=carries_host,
        )
        self.dispatcher = Dispatcher(
            name,
            RankInfo(control.rank, control.size, gpu, link.log.native),
            link,
            self._scheduler,
            op_timeout=settings.op_timeout,
            heartbeat_timeout=settings.heartbeat_timeout,
            check=settings.check,
        )
        self.trace = Trace(
            settings.trace_folder,
            name,
            control.id,
            control.rank,
            control.labels,
            self.dispatcher.recent,
        )
        if self.trace.folder:
            termination.save_on_sigterm(self.trace)
        self.checks = settings.check
        self.dispatcher.labels = control.labels
        StallWatch(self.dispatcher, settings.stall_seconds)
        self.ended: Promise[None] = Promise()
        self.regrouping: str | None = None  # A shrink or grow that is under way, or has succeeded.
        self._endless_wait: Future[int] | None = None
        self._aborted = self._leaving = False
        self._splits = all_settled([])
        control.listen(self)

    @property
    def settings(self) -> Settings:
        return replace(self._settings, ordinal=self.dispatcher.gpu.ordinal)

    @property
    def cuda_backend_name(self) -> str | None:
        """None until the ranks have chosen."""
        return self._scheduler.backend_name

    @classmethod
    async def open(
        cls,
        control: ControlChannel,
        name: str,
        settings: Settings,
        deadline: float,
        threads: Threads | None = None,
    ) -> "GroupRuntime":
        """Takes over the control channel, and closes it on failure."""
        try:
            return await cls.open_on(control, name, settings, deadline, threads)
        except BaseException as error:
            add_legend(error, control.labels)
            await control.close()
            raise

    @classmethod
    async def open_on(
        cls,
        control: ControlChannel,
        name: str,
        settings: Settings,
        deadline: float,
        threads: Threads | None = None,
    ) -> "GroupRuntime":
        """Leaves the control channel open on failure."""
        deadline = with_grace(deadline)
        local_rank = control.hosts[: control.rank].count(control.hosts[control.rank])
        gpu = Binding(local_rank, settings.ordinal)
        timeout, threads = settings.heartbeat_timeout, threads or Threads(Collector())
        open_its_log = partial(open_log, control, name, deadline, timeout, threads)
        async with control.within(deadline + _REPORT_SECONDS, "opening its backend"):
            if settings.on_gpu:
                opening = run_alone(partial(_context_on, gpu), "aiocoll-open")
                context = await asyncio.wrap_future(opening)
            # Otherwise some rank cannot know its device until it has seen an array.
            if not all(offer.has_device for offer in distinct(control.offers).values()):
                link, chosen, _ = await open_its_log(None)
                return cls(control, name, settings, chosen, link, gpu)
            from aiocoll._cuda.engines import open_cuda_engine, open_engine

            with ExitStack() as undo:
                undo.callback(context.interrupted.set)
                on_gpu = partial(open_engine, control, gpu=context, deadline=deadline)
                link, chosen, engine = await open_its_log(on_gpu)
                undo.callback(link.release)
                undo.callback(link.log.close)
                for_cuda, carries_host = chosen, engine is not None
                if not carries_host:
                    for_cuda, engine = await open_cuda_engine(control, context, chosen, deadline)
                undo.pop_all()
            runtime = cls(control, name, settings, chosen, link, gpu, carries_host=carries_host)
            runtime._scheduler.load().start(for_cuda, context, engine)
            return runtime

    async def split(
        self, agreed: Future[None], color: int | str | None, order: int | None, deadline: float
    ) -> "tuple[GroupRuntime, list[int]] | None":
        # Splits that overlap reach the channel in the order of their calls, cancelled ones too.
        answered: Promise[None] = Promise()
        earlier, self._splits = self._splits, all_settled([self._splits, answered])

        async def matched() -> bool:
            await agreed._settled()
            if agreed.exception() is None:
                await earlier._settled()
            return agreed.exception() is None

        async def decline() -> None:
            with suppress(CollectiveError):
                if await matched():  # Too late to withdraw: the others count on an answer.
                    await self.control.split(None, None, deadline)
            answered._succeed(None)

        try:
            async with until(with_grace(deadline) + _REPORT_SECONDS):
                await matched()
        except (asyncio.CancelledError, TimeoutError) as error:
            agreed.withdraw()
            reactor.start(decline())
            if isinstance(error, asyncio.CancelledError):
                raise
            raise RendezvousError(
                f"group {self.dispatcher.name!r}: split() timed out, and rank {self.control.hub} "
                "did not say who is missing. Look there for the cause, or raise join_timeout"
            ) from None
        try:
            agreed.result()
            threads = self._link.log.threads
            formed = await self.control.split(color, order, deadline)
        finally:
            answered._succeed(None)
        if formed is None:
            return None
        control, members = formed
        assert threads is not None  # Or the channel would have been closed.
        theirs = threads.among(members)
        return await self.open(control, control.name, self.settings, deadline, theirs), members

    async def subgroup(
        self, members: Sequence[int], name: str, settings: Settings, deadline: float
    ) -> "GroupRuntime":
        """Form a group of these ranks, which alone take part. The others may even be dead."""
        control = self.control.subgroup(members, name, settings.heartbeat_timeout)
        assert self._link.log.threads is not None
        threads = self._link.log.threads.among(members)
        await control.once_connected(deadline)
        return await self.open(control, name, settings, deadline, threads)

    def wait_joiners(self, timeout: float) -> Future[int]:
        counted: Promise[int] = Promise()
        if timeout == math.inf:
            # Shared, or those whose tasks were cancelled would pile up.
            if self._endless_wait is not None and not self._endless_wait.done():
                return self._endless_wait
            self._endless_wait = counted

        async def count() -> None:
            try:
                counted._succeed(await self.control.wait_joiners(timeout))
            except Exception as error:
                counted._fail(error, expected=self.dispatcher.closed)

        reactor.start(count())
        return counted

    def close(self, timeout: float) -> Future[None]:
        if not self.dispatcher.closed:
            try:
                self.dispatcher.stop_admitting()
                self.dispatcher.losses.close()
                reactor.start(self._finish_and_abort(timeout))
            except BaseException:  # From a signal handler. Half closed, it would never end.
                run_soon(self.abort)
                raise
        return self.ended

    def abort(self) -> None:
        is_first = False
        try:
            with self.dispatcher.lock:
                is_first, self._aborted = not self._aborted, True
            if is_first:
                self._abort()
        except BaseException:  # As in `close`. Each step may be repeated.
            if is_first:
                run_soon(self._abort)
            raise

    def _abort(self) -> None:
        self.dispatcher.stop_admitting()
        self.dispatcher.losses.close()
        self.dispatcher.close()
        reactor.start(self._leave())

    def disown(self) -> None:
        """In a forked child: close without touching anything that the parent uses."""
        self._aborted = True
        self.dispatcher.disown()
        self.ended = Promise()
        self.ended._succeed(None)

    def peer_closed(self, rank: int) -> None:
        self._link.peer_closed(rank)
        self._scheduler.peer_closed(rank)
        # A rank that is first to finish a shrink or a grow closes this group, and is not lost.
        if self.regrouping is None or not self.control.has_successor:
            self.dispatcher.losses.add([rank])

    def peers_lost(self, ranks: Sequence[int]) -> None:
        self.dispatcher.losses.add(ranks)
        self.dispatcher.break_group(ranks)
        if self.trace.folder:  # A launcher may kill this rank before it closes.
            run_alone(partial(self.trace.save, hurry=False), "aiocoll-trace")

    def evicted(self) -> None:
        self._link.log.blamed_errors.clear()  # The engine failed because the others hung up.
        self.dispatcher.losses.add([self.control.rank])
        self.dispatcher.give_up()

    def report(self) -> list[tuple[str, float, list[int]]]:
        return longest_waits(self.dispatcher)

    def asked(self, data: bytes) -> bool:
        return self._link.asked(data)

    def hub_changed(self, hub: int) -> None:
        self._link.hub_changed(hub)

    def from_rank(self, rank: int, data: bytes) -> None:
        if data == SWITCH:
            self.control.send_from_hub(range(self.control.size), data)
        else:
            self._link.from_rank(rank, data)

    def from_hub(self, data: bytes) -> None:
        self._scheduler.switch() if data == SWITCH else self._link.from_hub(data)

    async def _finish_and_abort(self, timeout: float) -> None:
        end = monotonic() + timeout
        try:
            unfinished = self.dispatcher.unfinished()
            receives = [each for each in unfinished if each._receives]
            others = [each for each in unfinished if not each._receives]
            await _until_done([*others, self._splits], end)
            # Last, since a peer's send may need one before that peer takes our send. A message that
            # is already on its way gets to finish, or its sender would find the group broken.
            for receive in receives:
                receive._withdraw_for_close()
            await _until_done(receives, end)
        finally:
            self.abort()

    async def _leave(self) -> None:
        if self._leaving:
            return
        self._leaving = True
        try:
            self._scheduler.announce()
            await self._link.flush()
            await asyncio.gather(self.control.close(), self._scheduler.wait_released())
            # Whoever has awaited the close finds every operation ended.
            await _until_done(self.dispatcher.unfinished(), monotonic() + 1)
            if self.trace.folder:
                save = partial(self.trace.save, hurry=self.dispatcher.exiting)
                await asyncio.wrap_future(run_alone(save, "aiocoll-trace"))
            await _until_done(list(self.trace.dumps), monotonic() + _DUMP_SECONDS)
        except Exception:
            _log.exception("group %r did not close cleanly", self.dispatcher.name)
        termination.forget(self.trace)
        report_floods()  # A forked worker ends with no exit handlers.
        self._link.release()
        self.dispatcher.deadlines.close()
        self.ended._succeed(None)


def _context_on(gpu: Binding) -> "StreamContext":
    # Imported late, and off the reactor: a group of host arrays never needs them.
    from aiocoll._cuda import arrays, launch_thread  # noqa: F401
    from aiocoll._cuda.stream_context import Interruption, StreamContext

    return StreamContext(gpu, Interruption())


async def _until_done(futures: Sequence[Future[Any]], end: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(min(end - monotonic(), 1e9)):
            await all_settled(futures)
