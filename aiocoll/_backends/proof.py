"""The transfers with known results by which a new backend proves that data crosses."""

import hashlib
import queue
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from aiocoll._core.errors import name_ranks
from aiocoll._core.outcomes import Received
from aiocoll.backend import DONE, Backend, Buffer, Call, Context, Done, Outcome, StreamBackend

Engine = Backend | StreamBackend

# More than a jumbo frame, since a link with a wrong MTU carries short messages.
_MESSAGE_BYTES = 10_000
_ALL_PAIRS_RANKS = 16
_SUM_DTYPES = ("int32", "float32", "int64", "float64")

# An engine may use a buffer until it finishes the call, however long ago it was given up.
_unfinished: set[Call] = set()


class ProofError(Exception):
    """A transfer failed, or succeeded without its data."""


class Proof:
    """One rank's part in the transfers. `run` blocks, and is for the engine's thread.

    If the engine has only some of the group's ranks, ``ranks`` gives their numbers in the group.
    """

    def __init__(self, engine: Engine, context: Context, ranks: Sequence[int] = ()) -> None:
        self._describe = partial(_describe, ranks or range(context.world_size))
        self._engine = engine
        self._rank, self._size = context.rank, context.world_size
        self._running: list[Call] = []
        self._reports: queue.SimpleQueue[tuple[Call, Outcome] | None] = queue.SimpleQueue()

    def run(self) -> None:
        dtype = self._sum_dtype()
        # A sum needs every rank. Other engines would pay for connections that few programs use.
        if dtype is None or isinstance(self._engine, Backend):
            self._check(self._messages())
        if dtype is not None:
            ones = Buffer(np.ones(1, dtype), dtype)
            self._check({Call("allreduce", [ones], op="sum"): np.full(1, self._size, dtype)})

    def stop(self) -> None:
        """Make `run` give up. For any thread."""
        self._reports.put(None)

    def outstanding(self) -> str:
        """Say what has not finished. For any thread."""
        return self._describe(self._running.copy())

    def _sum_dtype(self) -> str | None:
        engine = self._engine
        if "allreduce" not in engine.operations:
            return None
        return next((dtype for dtype in _SUM_DTYPES if engine.reduces(dtype, "sum")), None)

    def _messages(self) -> dict[Call, npt.NDArray[Any]]:
        """Each call, with what its buffer must hold afterwards."""
        expected = {}
        for source, target in pairs_of(self._rank, self._size):
            data = hashlib.shake_128(b"%d %d" % (source, target)).digest(_MESSAGE_BYTES)
            array = np.frombuffer(data, np.uint8)
            if source == self._rank:
                call = Call("send", inputs=[Buffer(array.copy(), "uint8")], peer=target)
            else:
                call = Call("recv", outputs=[Buffer(~array, "uint8")], peer=source)
            expected[call] = array
        return expected

    def _check(self, expected: dict[Call, npt.NDArray[Any]]) -> None:
        self._running = list(expected)
        try:
            self._transfer(list(expected))
        except ProofError:
            raise
        except BaseException as error:  # Raised in a task, SystemExit would stop the reactor.
            raise self._failure(self._running, error) from error
        wrong = [
            call
            for call, array in expected.items()
            if not np.array_equal((call.inputs or call.outputs)[0].array, array)
        ]
        if wrong:
            raise ProofError(f"{self._describe(wrong)} reported success, with wrong data")

    def _transfer(self, calls: list[Call]) -> None:
        """Run the calls to their end."""
        for call in calls:
            self._start(call)
        while self._running:
            if (report := self._reports.get()) is None:
                raise InterruptedError
            call, outcome = report
            if not isinstance(outcome, Done | Received):
                cause = outcome if isinstance(outcome, Exception) else RuntimeError(repr(outcome))
                raise self._failure([call], cause) from cause
            self._running.remove(call)

    def _start(self, call: Call) -> None:
        engine = self._engine
        assert not isinstance(engine, StreamBackend)
        _unfinished.add(call)
        call.finish = partial(_finish, call, self._reports)
        try:
            engine.start(call)
        except Exception as error:
            call.finish(error)
            raise self._failure([call], error) from error

    def _failure(self, calls: Iterable[Call], error: BaseException) -> ProofError:
        return ProofError(f"{self._describe(calls)} failed with {type(error).__name__}: {error}")


def pairs_of(rank: int, size: int) -> list[tuple[int, int]]:
    """The source and target of each of a rank's messages, in an order that all ranks share."""
    # In a large group, the ring joins all ranks, and half way round lies another host.
    distances = range(1, size) if size <= _ALL_PAIRS_RANKS else (1, size // 2)
    pairs = []
    for distance in distances:
        # Every other rank sends first, or an engine that blocks would run the ring hop by hop.
        sources = sorted([rank, (rank - distance) % size], key=lambda r: (r // distance % 2, r))
        pairs += [(source, (source + distance) % size) for source in sources]
    return pairs


def _finish(
    call: Call,
    reports: "queue.SimpleQueue[tuple[Call, Outcome] | None]",
    outcome: Outcome = DONE,
    /,
) -> None:
    if call in _unfinished:
        _unfinished.discard(call)
        reports.put((call, outcome))


def _describe(numbers: Sequence[int], calls: Iterable[Call]) -> str:
    peers: dict[str, list[int]] = {}
    for call in calls:
        if call.peer is None:
            return "a sum over all ranks"
        verb = "receiving from" if call.outputs else "sending to"
        peers.setdefault(verb, []).append(numbers[call.peer])
    described = (f"{verb} {name_ranks(set(ranks))}" for verb, ranks in sorted(peers.items()))
    return " and ".join(described) or "the first transfer"
