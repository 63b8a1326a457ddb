"""`LazyScheduler`: keeps CUDA code unloaded until one of a rank's calls needs a GPU."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Final

from aiocoll._arrays.binding import Binding
from aiocoll._control import ControlChannel
from aiocoll._core import reactor
from aiocoll._core.locks import new_lock
from aiocoll._core.outcomes import Aborted, Lost
from aiocoll._core.threads import run_soon
from aiocoll._log.endpoint import Waiting
from aiocoll._log.link import LogLink

if TYPE_CHECKING:
    from aiocoll._cuda.scheduler import Scheduler

SWITCH: Final = b"\xc1"
"""Through the hub to all: a rank's device has another group now. No msgpack is this byte."""


class LazyScheduler:
    """Stands for the `Scheduler` until `load` makes it.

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
        self._closed: set[int] = set()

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
                    self._closed,
                    self.break_group,
                    lambda: reactor.loop().call_soon_threadsafe(self._ask_to_switch),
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
        loaded = self.loaded
        return loaded.backend_name or loaded.pair_backend_name if loaded else None

    @property
    def released(self) -> concurrent.futures.Future[None] | None:
        """After its end: done once nothing of the group runs on the GPU."""
        return self.loaded.released if self.loaded and self.loaded.started else None

    def pending(self) -> int:
        return self.loaded.parts if self.loaded else 0

    def moves(self) -> int:
        return self.loaded.finished + self.loaded.direct.state().taken if self.loaded else 0

    def progress(self, finish: object) -> tuple[int, tuple[int, ...]]:
        return self.loaded.progress(finish) if self.loaded else (0, ())

    def waiting(self) -> list[Waiting]:
        return self.loaded.waiting() if self.loaded else []

    def peer_closed(self, rank: int) -> None:
        self._closed.add(rank)
        if self.loaded is not None:
            self.loaded.peer_closed()

    def switch(self) -> None:
        """Some rank has asked for it. Workers may be waiting for the GPU, so they only load."""
        if self.loaded is not None:
            return self.loaded.switch()
        run_soon(lambda: self.load().switch())

    def broken(self, lost: Sequence[int]) -> None:
        self._end(Lost(tuple(lost)))

    def close(self) -> None:
        self._end(Aborted())

    def announce(self) -> None:
        """After `close`, which may have reached the link before a break did."""
        if isinstance(self._ending, Lost):
            self._link.announce(self._ending.ranks)

    async def wait_released(self) -> None:
        """After `close`: wait a little for the engine to close."""
        if self.loaded is not None:
            await self.loaded.wait_released()

    def disown(self) -> None:
        """In a forked child, which has no launch thread."""
        self._lock, self._ending = new_lock(), Aborted()
        if self.loaded is not None:
            self.loaded.disown()

    def _ask_to_switch(self) -> None:
        # If the hub has gone, this rank's own call fails, and that is all that it waits for.
        self._control.send_to_hub(SWITCH)
        self.switch()

    def _end(self, ending: Aborted | Lost) -> None:
        with self._lock:
            self._ending = self._ending or ending
        if self.loaded is not None:
            self.loaded.end(self._ending)

    def _run_launch_thread(self) -> None:
        from aiocoll._cuda.launch_thread import LaunchThread

        times = self._heartbeat_timeout, self._join_timeout
        LaunchThread(self.load(), self._binding, self._host_backend, *times).serve()
