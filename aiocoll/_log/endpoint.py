"""`Log`: where a rank submits its calls, to be matched with those of the other ranks."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from aiocoll import _native
from aiocoll._algorithms.compose import COLLECTIVES, Composer
from aiocoll._algorithms.levels import TwoLevels
from aiocoll._arrays.abridging import abridge
from aiocoll._backends.launcher import Launcher
from aiocoll._core import limits, outcomes
from aiocoll._core.outcomes import DONE, Outcome
from aiocoll._log.collector import Collector
from aiocoll._log.host import Host, NeighbourLeftError
from aiocoll._log.messenger import Messenger
from aiocoll._log.shared_memory import SharedMemory
from aiocoll.backend import Backend, Buffer, Call

_log = logging.getLogger("aiocoll")

# How much a collector takes from one log before it looks at the others.
_TURN = range(64)


class Ticket(Protocol):
    """Whatever the log reports to: a `Call`, or a future of the fast path."""

    @property
    def finish(self) -> Callable[[Outcome], None]: ...


class Waiting(Struct, frozen=True, eq=False):
    """A call that has not been reported, and the ranks that it waits for."""

    ticket: Ticket
    seconds: float
    matched: bool
    ranks: tuple[int, ...]


class Threads(NamedTuple):
    """The threads that a rank of a group has, which the group hands on to its subgroups."""

    collector: Collector
    # The progress thread of a log in shared memory, and each rank's place in that log.
    progress: object = None
    places: Mapping[int, int] = {}

    def among(self, ranks: Sequence[int]) -> "Threads":
        """For a group of these ranks."""
        places = {new: self.places[old] for new, old in enumerate(ranks) if old in self.places}
        return self._replace(places=places)


class Log:
    """One rank's native endpoint, and the threads that call Python on its behalf. For any thread.

    Each call is reported once: by ``native.poll`` returning its outcome, or else through its
    ``finish``. Without ``memory`` the log goes over the network, once a `LogLink` has connected it.
    Without an ``engine``, large arrays go through ``memory`` too. With a ``host``, they go through
    its shared memory, and through the engine only between hosts.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        memory: SharedMemory | None,
        engine: Backend | None,
        threads: Threads,
        *,
        bypass: bool = True,
        host: Host | None = None,
    ) -> None:
        self._host = host
        self.rank, self.size = rank, size
        self.shared = memory is not None
        self.on_engine_error: Callable[[Exception], None] = lambda _: self.close([rank])
        self.blamed_errors: list[Exception] = []
        """The engine's error, if it is why the group broke and not a result of that."""
        array_route = "cells" if engine is None or (memory and size == 1) else "engine"
        number, inherits = threads.collector.new_number(), len(threads.places) == size
        self.native = _native.Endpoint(
            memory.fd if memory else -1,
            rank,
            size,
            salt=memory.salt if memory else 0,
            key_memory=limits.KEY_MEMORY_SECONDS,
            max_pending=limits.MAX_PENDING,
            crowded=memory is not None and memory.cores < size,
            bypass=bypass,
            neighbours=host.topology.neighbours if host else (),
            array_route=array_route,
            object_route="log" if memory is None else "cells" if bypass else array_route,
            done=DONE,
            describe=partial(_describe, self.blamed_errors),
            abridge=abridge,
            work=threads.collector.queue,
            number=number,
            threads=threads.progress if inherits else None,
            places=list(threads.places.values()),
        )
        if memory is not None:
            places = {each: each for each in range(size)}
            threads = Threads(threads.collector, self.native.threads(), places)
        self.threads: Threads | None = threads
        """For subgroups. It keeps shared memory mapped, so it is dropped when the group ends."""
        # By whether they are for data that must be encrypted.
        self._launchers: dict[bool, Launcher] = {}
        self._composers: dict[bool, Composer | TwoLevels] = {}
        if engine is not None:
            self._add_engine(engine, encrypted=False)
        self.moving: set[int] = set()
        """The slices that an engine has been given, and has not finished with success."""
        self.closed = False
        threads.collector.add(number, self._take_turn)

    def waiting(self) -> list[Waiting]:
        return [Waiting(*entry) for entry in self.native.waiting()]

    def close(self, lost: Sequence[int] = ()) -> None:
        """End every call, as `Aborted` here and `Gone` elsewhere, and close the engine.

        With ``lost``, the group is broken, and calls end as `Lost` on every rank.
        """
        self.closed = True
        self.native.close(lost)
        if self._host is not None:
            self._host.close()
        for launcher in self.launchers():
            launcher.close(in_mid_transfer=bool(self.moving))

    def launchers(self) -> list[Launcher]:
        return list(self._launchers.values())

    def _add_engine(self, engine: Backend, *, encrypted: bool) -> None:
        if (host := self._host) is None:
            native = COLLECTIVES.intersection(engine.operations if self.size > 1 else ())
            self._composers[encrypted] = Composer(self.rank, self.size, type(engine), native)
            self._launchers[encrypted] = Launcher(engine)
        else:
            router = host.router(engine, encrypted=encrypted)
            self._composers[encrypted] = TwoLevels(host.topology, type(engine), router.collectives)
            self._launchers[encrypted] = Launcher(engine, router)

    def _take_turn(self) -> bool:
        try:
            for _ in _TURN:
                if not (self._launch_one() or self._report_one()):
                    break
        except Exception as error:  # It breaks this group. The others need the thread.
            _log.exception("rank %d could not pass an operation on", self.rank)
            self.on_engine_error(error)
        return self.native.end_turn()

    # Functions of their own, so that the sleeping collector holds on to no arrays.

    def _report_one(self) -> bool:
        if (launched := self.native.take_launched()) is not None:
            launched.finish(outcomes.LAUNCHED)
            return True
        if (finished := self.native.take_finished()) is not None:
            finished[0].finish(finished[1])
        return finished is not None

    def _launch_one(self) -> bool:
        if (taken := self.native.take_slice()) is None:
            return False
        number, kind, op, peer, inputs, outputs, extent, scattered, encrypted = taken
        self.moving.add(number)
        if encrypted not in self._launchers:
            self._add_engine(Messenger(self.native), encrypted=encrypted)
            if self.closed:
                self._launchers[encrypted].close()
        call = Call(
            kind,
            [Buffer(*each) for each in inputs],
            [Buffer(*each) for each in outputs],
            op,
            None if peer < 0 else peer,
        )
        stages = self._composers[encrypted].stages(call, extent, scattered=scattered)
        self._launchers[encrypted].launch(stages, partial(self._end_slice, number))
        return True

    def _end_slice(self, number: int, outcome: Outcome = DONE, /) -> None:
        self.native.end_slice(number, not isinstance(outcome, Exception))
        if not isinstance(outcome, Exception):
            self.moving.discard(number)
        elif not isinstance(outcome, NeighbourLeftError):
            self.on_engine_error(outcome)


def _describe(
    errors: list[Exception],
    code: str,
    rank: int,
    reason: str,
    ranks: tuple[int, ...],
    texts: tuple[str, ...],
    data: npt.NDArray[np.uint8] | None,
    order: int,
    of_send: bool,
) -> Any:
    match code:
        case "done":
            return outcomes.Done(order)
        case "received":
            return outcomes.Received(rank, texts[0], data, None if order < 0 else order)
        case "mismatch":
            return outcomes.Mismatch(tuple(zip(ranks, texts, strict=True)))
        case "withdrawn":
            return outcomes.Withdrawn(rank, reason, ranks, "".join(texts), of_send)
        case "gone":
            return outcomes.Gone(ranks)
        case "engine failed" if errors:
            return errors[0]
        case "lost" | "engine failed":
            return outcomes.Lost(ranks)
        case "aborted":
            return outcomes.Aborted()
    error = MemoryError(f"there is no memory for the message from rank {rank}")
    return outcomes.Undelivered(rank, error)
