"""The shared-memory backend: the default when all ranks are on one host."""

import functools
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from aiocoll import backend
from aiocoll.backend import (
    Call,
    Context,
    Counters,
    MatchingBackend,
    Outcome,
    Shortcut,
    Ticket,
    Waiting,
)

__all__ = ["ShmBackend"]


class ShmBackend(MatchingBackend):
    api_version = 1
    priority = 100
    crosses_hosts = False

    @classmethod
    def unavailable(cls) -> str | None:
        if sys.platform != "linux":
            return "shared memory is supported on Linux only"
        try:
            from . import _engine
        except ImportError as error:
            return f"its compiled engine does not load ({error}); reinstall aiocoll"
        wanted = os.environ.get("AIOCOLL_SHM_SIMD", "").strip().lower()
        if _engine.select_simd(wanted or None) is None:
            return (
                f"AIOCOLL_SHM_SIMD={wanted} is not avx512, avx2 or portable, or this CPU lacks it"
            )
        return None

    def __init__(self, context: Context) -> None:
        from . import _engine
        from ._memory import share_memory

        super().__init__(context)
        cores = context.count_cores()
        fd, salt = share_memory(context, _engine.segment_bytes(context.world_size))
        try:
            self._engine = _engine.Engine(
                fd,
                context.rank,
                context.world_size,
                salt,
                key_memory=backend.KEY_MEMORY_SECONDS,
                max_pending=backend.MAX_PENDING,
                crowded=context.world_size > cores,
                done=backend.DONE,
                describe=_describe,
                abridge=backend.abridge,
            )
        finally:
            os.close(fd)
        # This is much of a small operation, so the core calls the engine directly.
        self.poll = self._engine.poll  # type: ignore[method-assign,assignment]
        threading.Thread(target=self._collect, name="aiocoll-shm-collector", daemon=True).start()

    def submit(self, call: Call) -> object:
        return self._engine.submit(call)

    def shortcut(self, base: Any) -> Shortcut:
        self._engine.use_futures(_future_type(base), base.__await__)
        return self._engine.offer

    def withdraw(self, handle: object, reason: str) -> None:
        self._engine.withdraw(handle, reason)

    def refuse(self, kind: str, key: bytes, peer: int | None, why: str) -> None:
        self._engine.refuse(kind, key, peer, why)

    def ban(self, key: bytes) -> None:
        self._engine.ban(key)

    def pending(self) -> int:
        return self._engine.pending()

    def waiting(self) -> list[Waiting]:
        return [Waiting(*entry) for entry in self._engine.waiting()]

    def counters(self) -> Counters:
        return Counters(*self._engine.counters())

    def close(self, lost: Sequence[int] = ()) -> None:
        self._engine.close(lost)

    def _collect(self) -> None:
        # The engine's own thread never takes the GIL; this one does, on its behalf.
        while self._engine.await_finished():
            while _report(self._engine.take_finished()):
                pass


@functools.cache
def _future_type(base: type) -> type[Any]:
    from . import _engine

    return type(base.__name__, (_engine.Taken, base), {"__slots__": ()})


def _report(finished: tuple[Ticket, Outcome] | None) -> bool:
    # A function of its own, so that the sleeping collector holds on to no arrays.
    if finished is None:
        return False
    ticket, outcome = finished
    ticket.finish(outcome)
    return True


def _describe(
    code: str,
    rank: int,
    reason: str,
    ranks: tuple[int, ...],
    texts: tuple[str, ...],
    data: npt.NDArray[np.uint8] | None,
    turn: int,
) -> Outcome:
    match code:
        case "done":
            return backend.Done(turn)
        case "received":
            return backend.Received(rank, texts[0], data, None if turn < 0 else turn)
        case "mismatch":
            return backend.Mismatch(tuple(zip(ranks, texts, strict=True)))
        case "withdrawn":
            return backend.Withdrawn(rank, reason, ranks, texts[0])
        case "gone":
            return backend.Gone(ranks)
        case "lost":
            return backend.Lost(ranks)
        case "aborted":
            return backend.Aborted()
    return MemoryError(f"there is no memory for the message from rank {rank}")
