"""Opens the same working backend on every rank of a group, or fails on all of them."""

import asyncio
import concurrent.futures
import dataclasses
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import msgspec

from aiocoll._backends import discovery, selection
from aiocoll._backends.engine_thread import EngineThread, run_last
from aiocoll._backends.proof import Engine, Proof, ProofError
from aiocoll._control import ControlChannel
from aiocoll._control.deadline import ANSWER_SECONDS
from aiocoll._core import reactor
from aiocoll._core.errors import BackendError, CollectiveError, PeerLostError, name_ranks
from aiocoll._core.threads import run_alone
from aiocoll.backend import Context, SharedMemoryBackend, StreamBackend

T = TypeVar("T")
OpenOnGpu = Callable[[str], Awaitable[StreamBackend]]

_log = logging.getLogger("aiocoll")

_TAG = "open"
# Bad news takes the place of a rank's data, so that it reaches the others at any of their
# exchanges. It sorts after all plain data, so a rank rules it out without a loop over the ranks.
_MARK = b"\xff" * 8
_QUOTED, _FAILED, _LEFT = _MARK + b"+", _MARK + b"-", _MARK + b"?"
_BUSY, _WAITING = _MARK + b"b", _MARK + b"w"
# How long an engine may keep its rank from the next round. It doubles from one to the next.
_FIRST_PATIENCE_SECONDS, _LONGEST_PATIENCE_SECONDS = 1.0, 4.0
# Beyond this many ranks, a healthy opening takes that long, and each round costs more.
_PATIENT_RANKS = 100
# What a named engine gets to connect, and again to move data, unless the deadline comes first.
_LEAST_SECONDS = 5.0
# Before its first exchange an engine loads its libraries, which says nothing about the network.
_LOADING_SECONDS = 120.0
_PROOF_SECONDS = 60.0
_MAX_REASONS = 5
# A rank may leave over a failure that this one is about to hear of, and that says more.
_DEPARTURE_GRACE_SECONDS = 0.25


async def open_best_backend(
    control: ControlChannel,
    group: str,
    deadline: float,
    failed: dict[str, BackendError],
    open_on_gpu: OpenOnGpu | None,
) -> tuple[str, Engine | None]:
    """All ranks hear of a failure to open at the same exchange, so all move on together."""
    told: set[str] = set()
    while True:
        name = selection.choose(group, control.offers, control.hosts, failed, ips=control.ips)
        for each in failed.keys() - told:
            _log.warning("%s. Rank %d falls back to %r", failed[each], control.rank, name)
            told.add(each)
        plugin: Any = discovery.load(name)
        try:
            if issubclass(plugin, SharedMemoryBackend):
                return name, None
            if open_on_gpu is not None and discovery.needs_gpu(plugin):
                return name, await open_on_gpu(name)
            return name, await open_backend(control, name, deadline, plugin, plugin.close, Proof)
        except BackendError as error:
            failed[name] = error


def context_of(control: ControlChannel) -> Context:
    """For what is opened by one rank alone."""
    return Context(
        rank=control.rank,
        world_size=control.size,
        hosts=control.hosts,
        address=control.local_address,
        exchange=_no_exchange,
    )


def _no_exchange(data: bytes) -> list[bytes]:
    raise RuntimeError("the other ranks are not opening this backend")


async def open_backend(
    control: ControlChannel,
    name: str,
    deadline: float,
    make: Callable[[Context], T],
    discard: Callable[[T], None],
    prove: Callable[[T, Context], Proof] | None,
    on_gpu: Context | None = None,
    thread: EngineThread | None = None,
) -> T:
    """Make an engine, and prove that its data crosses. It is discarded if any rank failed.

    ``make`` runs on a new thread. The proof runs on ``thread``, or else on the new one, which then
    stays for `run_last`.
    """
    rounds = _Rounds(control, name, deadline)
    offers = selection.distinct(control.offers).values()
    named = any(name in (offer.wanted, offer.wanted_for_cuda) for offer in offers)
    least = _LEAST_SECONDS if named else ANSWER_SECONDS
    seconds = max((deadline - monotonic()) / 2, least)  # The other half is for the next backend.

    def exchange_data(data: bytes) -> list[bytes]:
        part = bytes(memoryview(data))
        return reactor.spawn(rounds.exchange(part if part < _MARK else _QUOTED + part)).result()

    context = dataclasses.replace(on_gpu or context_of(control), exchange=exchange_data)

    def construct() -> T:
        if monotonic() >= deadline:
            raise RuntimeError("nothing is left of join_timeout")
        try:
            return make(context)
        except Exception:
            raise
        except BaseException as error:  # Raised in a task, SystemExit would stop the reactor.
            raise RuntimeError(f"it raised {error!r}") from error

    async def agree(
        step: concurrent.futures.Future[Any], limit: float, proof: Proof | None
    ) -> None:
        """Return once the step has succeeded on every rank."""
        # An engine that waits for a dead rank to connect may never return.
        if gone := await _wait_for_step(step, control, rounds, limit):
            control.contribute(_TAG, _LEFT + msgspec.msgpack.encode(gone))
            raise _ranks_left(control, name, gone)
        if not step.done():
            what = proof.outstanding() if proof else "connecting"
            span = "join_timeout" if monotonic() >= deadline else f"{limit:.0f} s"
            error: BaseException | None = ProofError(f"{what} did not end within {span}")
        elif isinstance(error := step.exception(), _Reported):
            raise error
        try:
            await rounds.exchange(
                b"" if error is None else _FAILED + _explain(error, name, context)
            )
        except _Reported as reported:
            raise reported from error

    own = EngineThread.start()
    opening, proof = own.submit(construct), None
    try:
        await agree(opening, seconds, None)
        engine = opening.result()
        if control.size > 1 and prove is not None:
            proof = prove(engine, context)
            if thread is None:
                own.keep_for(engine)
            proving = (thread or own).submit(proof.run)
            await agree(proving, min(seconds, _PROOF_SECONDS), proof)
    except BaseException as error:
        context.interrupted.set()
        if proof is None:
            opening.add_done_callback(partial(_discard, discard))
        else:
            proof.stop()
            close = partial(_close_after, proof, discard, engine)
            thread.submit(close) if thread else run_last(engine, close, "aiocoll-close")
        if isinstance(error, _Reported):
            raise BackendError(*error.args) from error.__cause__
        raise
    finally:
        if proof is None or thread is not None:
            own.stop()
    return engine


def _explain(error: BaseException, name: str, context: Context) -> bytes:
    """What this rank tells the others of its failure."""
    why = str(error) if isinstance(error, ProofError) else f"{type(error).__name__}: {error}"
    if isinstance(error, ProofError | ConnectionError | TimeoutError):
        with suppress(Exception):  # The others wait for this, whatever the plugin does.
            why = f"over {discovery.load(name).describe_interface(context)}, {why}"
    return discovery.one_line(why).encode()


class _Rounds:
    """The exchanges of one opening. For the reactor.

    An engine may wait, by its own means, for a rank that has failed. So a rank whose engine is slow
    takes part as busy, to hear any bad news, and the others go round again until it has its data.
    """

    def __init__(self, control: ControlChannel, name: str, deadline: float) -> None:
        self._deadline = deadline
        self._control = control
        self._name = name
        self._lock = asyncio.Lock()
        self._early: list[bytes] = []  # What each rank gave in the rounds so far.
        self._verdict: CollectiveError | None = None
        self._began = monotonic()
        self._exchanged: float | None = None

    def seconds_left(self, limit: float) -> float:
        """The time left to an engine that has ``limit`` from one exchange to the next."""
        if self._lock.locked():  # It is waiting for the others.
            return limit
        if self._exchanged is None:
            end = self._began + max(limit, _LOADING_SECONDS)
        else:
            end = self._exchanged + limit
        return min(end, self._deadline) - monotonic()

    async def exchange(self, part: bytes) -> list[bytes]:
        async with self._lock:
            while (parts := await self._round(part)) is None:
                part = _WAITING
            self._exchanged = monotonic()
            return parts

    async def attend_as_busy(self) -> None:
        if not self._lock.locked():
            async with self._lock:
                await self._round(_BUSY)

    async def _round(self, part: bytes) -> list[bytes] | None:
        """Every rank's data, or None while some is still to come."""
        # An engine may swallow the error and go on, when the others no longer take part.
        if self._verdict is None:
            parts = await self._control.exchange(_TAG, part)
            if max(parts) < _MARK:
                return parts
            if any(each.startswith((_FAILED, _LEFT)) for each in set(parts)):
                self._verdict = _bad_news(self._control, self._name, parts)
        if self._verdict is not None:
            raise self._verdict
        earlier = self._early or parts
        self._early = [a if b == _WAITING else b for a, b in zip(earlier, parts, strict=True)]
        if _BUSY in parts:
            return None
        parts, self._early = self._early, []
        return [each.removeprefix(_QUOTED) for each in parts]


async def _wait_for_step(
    step: concurrent.futures.Future[Any], control: ControlChannel, rounds: _Rounds, limit: float
) -> list[int]:
    """Wait for a step to end or run out of time, or else list the ranks that left before that."""
    awaited = asyncio.wrap_future(step)
    patience, scale = _FIRST_PATIENCE_SECONDS, max(1, len(control.hosts) / _PATIENT_RANKS)
    try:
        while True:
            seconds = min(patience * scale, rounds.seconds_left(limit))
            ended, _ = await asyncio.wait(
                [awaited, control.departed], timeout=seconds, return_when=asyncio.FIRST_COMPLETED
            )
            if ended:
                break
            if rounds.seconds_left(limit) <= 0:
                return []
            with suppress(PeerLostError):  # The departure tells of it.
                await rounds.attend_as_busy()
            patience = min(2 * patience, _LONGEST_PATIENCE_SECONDS)
        if not step.done():
            await asyncio.wait([awaited], timeout=_DEPARTURE_GRACE_SECONDS)
        return [] if step.done() else await control.departure()
    finally:
        if not awaited.cancel():
            awaited.exception()  # The caller reads it from the original.


def _bad_news(control: ControlChannel, name: str, parts: list[bytes]) -> CollectiveError:
    failures: dict[str, list[int]] = {}
    for rank, part in enumerate(parts):
        if part.startswith(_FAILED):
            failures.setdefault(part.removeprefix(_FAILED).decode(), []).append(rank)
        elif part.startswith(_LEFT) and not failures:
            gone = msgspec.msgpack.decode(part.removeprefix(_LEFT), type=list[int])
            return _ranks_left(control, name, gone)
    reasons = [f"on {name_ranks(ranks)}: {why}" for why, ranks in failures.items()]
    if len(reasons) > _MAX_REASONS:
        reasons[_MAX_REASONS:] = [f"and in {len(reasons) - _MAX_REASONS} more ways"]
    return _Reported(
        f"group {control.name!r}: backend {name!r} failed to open {'; '.join(reasons)}"
    )


def _ranks_left(control: ControlChannel, name: str, ranks: list[int]) -> PeerLostError:
    return PeerLostError(
        f"group {control.name!r}: {name_ranks(ranks)} closed or died while backend {name!r} was "
        "opening. Look there for the cause, and join again",
        ranks,
    )


class _Reported(CollectiveError):
    """A failure to open that every rank has heard of."""


def _discard(discard: Callable[[T], None], opening: concurrent.futures.Future[T]) -> None:
    with suppress(Exception):
        run_alone(partial(discard, opening.result()), "aiocoll-close")


def _close_after(proof: Proof, discard: Callable[[T], None], engine: T) -> None:
    """``proof`` is passed to keep its buffers alive until the engine is closed."""
    discard(engine)
