"""Waits for a call on every rank, and says which rank is to blame when it fails."""

import concurrent.futures
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import anyio
import ray
from ray.exceptions import RayActorError, RayError

import aiocoll
from aiocoll.lowlevel import Promise

# How soon a wait notices that it was cancelled.
POLL_SECONDS = 0.2
# How long the failure of a lost rank may lag behind the complaints of the others.
_BLAME_SECONDS = 5.0

T = TypeVar("T")


class WorkerError(aiocoll.CollectiveError):
    """A worker died, or its function raised. ``__cause__`` is Ray's error.

    Args:
        message: The error's text.
        rank: The worker that was the cause, not one that only lost a peer. Also an attribute.
    """

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank


class Deadline:
    """A time limit for a wait, which also ends when the caller has left."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self.cancelled = False
        self._end = time.monotonic() + seconds

    def has_time_left(self) -> bool:
        """It raises `concurrent.futures.CancelledError` once the wait is ``cancelled``."""
        if self.cancelled:
            raise concurrent.futures.CancelledError
        return time.monotonic() < self._end


def results(refs: Sequence[Any], name: str, deadline: Deadline) -> list[Any]:
    """The value of each rank's ref. The first failure ends the wait."""
    values: dict[int, Any] = {}
    pending = {ref: rank for rank, ref in enumerate(refs)}
    while pending:
        ready, _ = ray.wait(list(pending), timeout=POLL_SECONDS)
        if not ready and not deadline.has_time_left():
            silent = ", ".join(f"rank {rank}" for rank in pending.values())
            raise aiocoll.RendezvousError(
                f"group {name!r} did not form within {deadline.seconds:g} s: no answer from"
                f" {silent}. Such an actor is still starting, busy"
                " with another call, or waiting for resources. Free it, or allow more time"
            )
        for ref in ready:
            rank = pending.pop(ref)
            try:
                values[rank] = ray.get(ref)
            except RayError as error:
                rank, cause = _origin(refs, rank, error)
                verb = "died" if isinstance(cause, RayActorError) else "failed"
                raise WorkerError(f"rank {rank} of group {name!r} {verb}: {cause}", rank) from cause
    return [values[rank] for rank in range(len(refs))]


def _origin(refs: Sequence[Any], rank: int, error: RayError) -> tuple[int, RayError]:
    """Follow complaints about other ranks back to a rank that failed for a reason of its own."""
    seen = {rank}
    while peers := _complained_of(getattr(error, "cause", None)):
        lost = next((peer for peer in peers if peer < len(refs) and peer not in seen), None)
        if lost is None or not ray.wait([refs[lost]], timeout=_BLAME_SECONDS)[0]:
            break
        seen.add(lost)
        try:
            ray.get(refs[lost])
        except RayError as earlier:
            rank, error = lost, earlier
        else:
            break
    return rank, error


def _complained_of(error: BaseException | None) -> list[int]:
    """The ranks whose failure this one follows from. Empty if it has a reason of its own."""
    if isinstance(error, BaseExceptionGroup):
        each = list(map(_complained_of, error.exceptions))
        return [rank for ranks in each for rank in ranks] if all(each) else []
    if isinstance(error, TimeoutError):
        return []
    if isinstance(error, aiocoll.PeerLostError | aiocoll.WithdrawnError):
        return list(error.ranks)
    return []


async def in_thread(work: Callable[[Deadline], T], seconds: float = math.inf) -> T:
    """Ray's calls block. When cancelled, this returns only once ``work`` has cleaned up."""
    deadline = Deadline(seconds)
    thread = concurrent.futures.ThreadPoolExecutor(1, "aiocoll-ray")
    outcome = thread.submit(work, deadline)
    thread.shutdown(wait=False)
    finished: Promise[object] = Promise()
    outcome.add_done_callback(finished.set_result)
    try:
        await finished
    except (anyio.get_cancelled_exc_class(), KeyboardInterrupt):
        deadline.cancelled = True
        with anyio.CancelScope(shield=True):
            await finished
        raise
    return outcome.result()
