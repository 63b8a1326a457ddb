"""One call of `spawn`: what the parent does, and what each rank does."""

import asyncio
import contextlib
import inspect
import linecache
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aiocoll._api.joining import join
from aiocoll._core.errors import CollectiveTimeout, name_ranks
from aiocoll._launch.processes.error import SpawnError
from aiocoll._launch.processes.outcome import Outcome, first_failure
from aiocoll._launch.processes.pickling import pack, unpack
from aiocoll._launch.processes.pool import Pool
from aiocoll._launch.processes.start import rank_variables, threads_for_each
from aiocoll._launch.processes.worker import awaited

# Set in a rank while it imports the function's module.
_rebuilding = threading.Event()


class SpawnCall:
    """A function to run on new processes, with its arguments.

    It pickles at once, so that errors come at the call and later changes do not reach the ranks.
    """

    def __init__(
        self,
        function: Callable[..., object],
        size: int,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        timeout: float,
        options: Mapping[str, object] | None,
    ) -> None:
        if _rebuilding.is_set():
            raise RuntimeError(
                "the function's module calls spawn when it is imported, so every rank would start"
                " ranks of its own. Move that call into a function, or into the main script"
            )
        self._size = size
        self._timeout = timeout
        self._pickled = (
            pack(function, "The function, or something that it refers to,"),
            pack((args, kwargs), "An argument"),
            pack(options, "An option"),
            _sources_without_files(),
        )
        self._pool: Pool | None = None
        self.aborted = False

    def abort(self) -> None:
        self.aborted = True
        if self._pool is not None:
            self._pool.interrupt()

    def run(self) -> list[Any]:
        """By the time that it returns or raises, the processes are gone."""
        try:
            outcomes = self._outcomes()
        except InterruptedError:
            raise SpawnError("the processes were aborted, or a wait for them cancelled") from None
        except (OSError, RuntimeError) as error:
            raise SpawnError(f"cannot start {self._size} processes: {error}") from error
        finally:
            self._pickled = (b"", b"", b"", {})
        if (first := first_failure(outcomes)) is None:
            return [each.value for each in outcomes]
        stopped = [each for each in outcomes if each.kind == "stopped"]
        if first.kind == "stopped":
            ranks = [each.rank for each in stopped]
            headline = f"{name_ranks(ranks)} had not finished after {self._timeout:g} s"
            raise CollectiveTimeout("\n".join([headline, *map(Outcome.describe, stopped)]), ranks)
        # If it only lost a peer, where that peer was is the clue.
        told = [first, *(stopped if first.consequence else ())]
        raise SpawnError(
            "\n".join(map(Outcome.describe, told)),
            first.rank,
            first.traceback or None,
            first.exit_code,
        ) from first.exception

    def _outcomes(self) -> list[Outcome]:
        size = self._size
        pool = self._pool = Pool({"OMP_NUM_THREADS": str(threads_for_each(size))})
        with contextlib.closing(pool):
            if self.aborted:
                raise InterruptedError
            meeting = {
                "AIOCOLL_ADDRESS": f"ipc://{pool.folder}/rendezvous",
                "AIOCOLL_TOKEN": secrets.token_hex(32),
            }
            return pool.run(
                _be_rank,
                [self._pickled] * size,
                env_for_each_rank=[meeting | rank_variables(r, size, r, size) for r in range(size)],
                timeout=self._timeout,
            )


def _sources_without_files() -> dict[str, Any]:
    """A notebook's cells, without which the ranks' tracebacks would show no code."""
    cached: dict[str, Any] = linecache.cache.copy()
    return {name: entry for name, entry in cached.items() if len(entry) == 4 and entry[1] is None}


def _be_rank(function: bytes, arguments: bytes, options: bytes, sources: dict[str, Any]) -> object:
    linecache.cache.update(sources)
    _rebuilding.set()
    call = unpack(function, "The function")
    args, kwargs = unpack(arguments, "An argument")
    for_join = unpack(options, "An option")
    _rebuilding.clear()
    with contextlib.nullcontext() if for_join is None else join(**for_join):
        value = call(*args, **kwargs)
        return asyncio.run(awaited(value)) if inspect.isawaitable(value) else value
