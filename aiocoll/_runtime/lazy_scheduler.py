"""`LazyScheduler`: keeps CUDA code unloaded until one of a rank's calls needs a GPU."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from aiocoll._arrays.binding import Binding
from aiocoll._control import ControlChannel
from aiocoll._core.locks import new_lock
from aiocoll._core.outcomes import Aborted, Done, Lost, Received
from aiocoll._log.abort_notices import AbortNotice, AbortNotices
from aiocoll._log.endpoint import Waiting
from aiocoll._log.link import LogLink
from aiocoll.backend import Call

if TYPE_CHECKING:
    from aiocoll._cuda.scheduler import Scheduler


class LazyScheduler:
    """Stands for the `Scheduler` until `load` makes it, and tells other ranks of this one's end.

    For any thread. With ``carries_host``, the log only matches, and host buffers use the GPU too.
    """

    def __init__(
        self,
        name: str,
        control: ControlChannel,
        link: LogLink,
        host_backend: str,
        binding: Binding,
        *,
        heartbeat_timeout: float,
        join_timeout: float,
        carries_host: bool,
    ) -> None:
        self.carries_host = carries_host
        self.notices = AbortNotices(control, heartbeat_timeout)
        self.break_group: Callable[[Sequence[int]], None] = self.broken
        self.loaded: Scheduler | None = None
        self._name = name
        self._control = control
        self._link = link
        self._host_backend = host_backend
        self._binding = binding
        self._heartbeat_timeout = heartbeat_timeout
        self._join_timeout = join_timeout
        self._lock = new_lock()
        self._ending: Aborted | Lost | None = None
        self._doubtful: set[int | None] = set()

    def load(self) -> "Scheduler":
        if self.loaded is not None:
            return self.loaded
        from aiocoll._cuda.scheduler import Scheduler

        with self._lock:
            if self.loaded is None:
                scheduler = Scheduler(
                    self._name,
                    self._control,
                    self._link.log,
                    self.notices,
                    self.break_group,
                    self._run_launch_thread,
                    carries_host=self.carries_host,
                )
                scheduler.ending = self._ending
                self.loaded = scheduler
            return self.loaded

    @property
    def started(self) -> bool:
        return self.loaded is not None and self.loaded.started

    @property
    def backend_name(self) -> str | None:
        return self.loaded.backend_name if self.loaded else None

    def stand_in(self, call: Call) -> Call:
        return self.load().stand_in(call)

    def run(self, call: Call, match: Done | Received) -> None:
        self.load().run(call, match)

    def pending(self) -> int:
        return self.loaded.order.parts if self.loaded else 0

    def moves(self) -> int:
        return self.loaded.order.finished.total() if self.loaded else 0

    def progress(self, finish: object) -> tuple[int, tuple[int, ...]]:
        return self.loaded.progress(finish) if self.loaded else (0, ())

    def waiting(self) -> list[Waiting]:
        return self.loaded.waiting() if self.loaded else []

    def broken(self, lost: Sequence[int]) -> None:
        self._end(Lost(tuple(lost)))
        self.notices.roll_call()

    def close(self, doubtful: Iterable[int | None]) -> None:
        """``doubtful``: the peers of calls that may have matched unheard. None stands for any."""
        if self._ending is None:
            self._doubtful = set(doubtful)
        self._end(Aborted())

    async def announce(self) -> None:
        """After `close`: tell the ranks whose GPUs may wait for this one, and let them hear it."""
        scheduler, rank = self.loaded, self._control.rank
        if isinstance(self._ending, Lost):  # The close may have reached the link first.
            self._link.announce(self._ending.ranks)
        if scheduler is not None and scheduler.awaits_roll_call:
            self._link.announce([rank])  # Unless a break is known already.
            await asyncio.wrap_future(self.notices.roll_call())
        elif self._doubtful:
            finished = dict(scheduler.order.finished) if scheduler else {}
            peers = [peer for peer in self._doubtful if peer is not None]
            audience = None if None in self._doubtful else peers
            await self.notices.send(AbortNotice(rank, finished, audience))

    async def released(self) -> None:
        """After `close`: wait a little for the engine to close."""
        if self.loaded is not None:
            await self.loaded.wait_released()

    def disown(self) -> None:
        """In a forked child, which has no launch thread."""
        self._lock, self._ending = new_lock(), Aborted()
        if self.loaded is not None:
            self.loaded.disown()

    def _end(self, ending: Aborted | Lost) -> None:
        with self._lock:
            self._ending = self._ending or ending
        if self.loaded is not None:
            self.loaded.end(self._ending)

    def _run_launch_thread(self) -> None:
        from aiocoll._cuda.launch_thread import LaunchThread

        times = self._heartbeat_timeout, self._join_timeout
        LaunchThread(self.load(), self._binding, self._host_backend, *times).serve()
