"""`spawn`. What starts processes is imported only when it is called."""

import asyncio
import atexit
import contextvars
import inspect
import linecache
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from functools import partial
from typing import Any, Generic, TypeVar, overload

import anyio

from aiocoll._api import joining
from aiocoll._core.errors import CollectiveError, CollectiveTimeout, name_ranks
from aiocoll._core.future import Promise
from aiocoll._core.locks import InterruptSafeEvent
from aiocoll._core.threads import run_alone
from aiocoll._core.validation import check_count, check_seconds

T = TypeVar("T")

# How long a cancelled wait may take to see the processes gone.
_UNWIND_SECONDS = 10.0
# Set in a rank while it imports the function's module.
_rebuilding = threading.Event()


class SpawnError(CollectiveError):
    """A process of `spawn` failed, or could not start.

    ``rank`` raised, with the text ``traceback``, or its process ended with ``exit_code``.
    ``__cause__`` is the rank's exception, if it could be pickled.
    """

    rank: int | None = None
    traceback: str | None = None
    exit_code: int | None = None


class Spawn(Generic[T]):
    """The processes that `spawn` has started. Await it, or `wait`, for the results in rank order.

    Cancelling the wait, or Ctrl-C during it, ends the processes.
    """

    def __init__(self, function: Callable[[int], T], size: int, timeout: float) -> None:
        self._aborted = InterruptSafeEvent()
        self._outcome: Promise[list[T]] = Promise()
        _under_way.add(self)
        # A notebook tells by the context which cell the output belongs to.
        in_context = contextvars.copy_context().run
        run_alone(partial(in_context, self._run, function, size, timeout), "aiocoll-spawn")

    def __await__(self) -> Generator[Any, None, list[T]]:
        return self._wait().__await__()

    def wait(self, timeout: float | None = None) -> list[T]:
        """Block this thread until the processes have ended, and list their results in rank order.

        Args:
            timeout: Seconds to wait. None is no limit.

        Raises:
            TimeoutError: ``timeout`` has passed. The processes go on.
            SpawnError, CollectiveTimeout: As in `spawn`.
        """
        try:
            return self._outcome.wait(timeout)
        except BaseException as error:
            if not isinstance(error, Exception):
                self._abort_and_wait()
            raise

    def abort(self) -> None:
        """Kill the processes. A wait then raises `SpawnError`, once they are gone."""
        self._aborted.set()

    async def _wait(self) -> list[T]:
        try:
            return await self._outcome
        except (Exception, GeneratorExit):
            raise
        except BaseException:  # Ctrl-C, or either library's cancellation.
            self.abort()
            with anyio.move_on_after(_UNWIND_SECONDS, shield=True):
                await self._outcome._settled()
            raise

    def _abort_and_wait(self) -> None:
        self.abort()
        with suppress(Exception):
            self._outcome.wait(_UNWIND_SECONDS)

    def _run(self, function: Callable[[int], T], size: int, timeout: float) -> None:
        try:
            results = _results(function, size, timeout, self._aborted)
        except BaseException as error:
            _under_way.discard(self)
            self._outcome._fail(error, expected=self._aborted.is_set())
        else:
            _under_way.discard(self)
            self._outcome._succeed(results)


def _results(
    function: Callable[[int], T], size: int, timeout: float, aborted: threading.Event
) -> list[T]:
    """By the time that it returns or raises, the processes are gone."""
    from aiocoll._launch.processes.pool import Pool
    from aiocoll._launch.processes.start import private_meeting, rank_variables, threads_for_each

    try:
        with closing(Pool(threads_for_each(size), interrupt=aborted)) as pool:
            meeting = private_meeting(pool.folder)
            variables = [meeting | rank_variables(rank, size) for rank in range(size)]
            outcomes = pool.run(function, size, env=variables, timeout=timeout)
    except InterruptedError:
        raise SpawnError("the processes were aborted, or a wait for them cancelled") from None
    except (OSError, RuntimeError) as error:
        raise SpawnError(f"cannot start {size} processes: {error}") from error
    first = outcomes[0]
    if first.kind == "returned":
        return [each.value for each in outcomes]
    stopped = {each.rank: each.describe() for each in outcomes if each.kind == "stopped"}
    if first.kind == "stopped":
        headline = f"{name_ranks(list(stopped))} had not finished after {timeout:g} s"
        raise CollectiveTimeout("\n".join([headline, *stopped.values()]), list(stopped))
    # If it only lost a peer, where that peer was is the clue.
    clues = stopped.values() if first.consequence else ()
    failure = SpawnError("\n".join([first.describe(), *clues]))
    failure.rank = first.rank
    if first.kind == "raised":
        failure.traceback = first.where
    else:
        failure.exit_code = first.exit_code
    raise failure from first.value


_under_way: set[Spawn[Any]] = set()
os.register_at_fork(after_in_child=_under_way.clear)


@atexit.register
def _end_all() -> None:
    for each in list(_under_way):
        if not each._aborted.is_set():
            logging.getLogger("aiocoll").warning(
                "the program is ending, and spawn's processes with it. To let them finish, await"
                " what spawn returned or call its wait()"
            )
        each._abort_and_wait()


@overload
def spawn(
    fn: Callable[..., Awaitable[T]],
    n: int,
    *,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    timeout: float | None = None,
    join: bool = True,
    **options: Any,
) -> Spawn[T]: ...
@overload
def spawn(
    fn: Callable[..., T],
    n: int,
    *,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    timeout: float | None = None,
    join: bool = True,
    **options: Any,
) -> Spawn[T]: ...
def spawn(
    fn: Callable[..., Any],
    n: int,
    *,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    timeout: float | None = None,
    join: bool = True,
    **options: Any,
) -> Spawn[Any]:
    """Start ``fn(*args, **kwargs)`` on ``n`` new processes of this host, as the ranks of a group.

    Await the result, or call its ``wait()``, for what they return, in rank order.

    Args:
        fn: A plain or async function, which may be defined in a notebook. It travels by
            cloudpickle, as do its arguments and results.
        n: How many processes.
        args, kwargs: The function's arguments, the same on every rank.
        timeout: Seconds from when the processes are up, after which they are killed.
        join: With True, ``fn`` finds its group with `get_group`. With False, it calls a bare `join`
            itself.
        options: For each rank's `join`, apart from ``rank``, ``world_size``, ``address`` and
            ``token``.

    Raises:
        TypeError, ValueError: At the call, for a bad argument or one that cannot be pickled.
        SpawnError: From the wait, if a rank failed. The others have been stopped.
        CollectiveTimeout: From the wait, with the stacks of the ranks that had not finished.

    Example::

        async def total():
            return await aiocoll.get_group().allreduce(1)

        aiocoll.spawn(total, 3).wait()  # [3, 3, 3]
    """
    from aiocoll._launch.processes.pickling import pack

    if not callable(fn):
        hint = ": pass the function, and do not call it" if inspect.iscoroutine(fn) else ""
        raise TypeError(f"fn must be callable, not {type(fn).__name__}{hint}")
    size, seconds = check_count(n, "n"), check_seconds(timeout, "timeout")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}: args=(x,)")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    for name in options:
        if name in ("rank", "world_size", "address", "token"):
            raise TypeError(f"spawn chooses {name} itself: leave it out")
        if name not in inspect.signature(joining.join).parameters:
            raise TypeError(f"{name} is no option of spawn or join. Give fn's own in kwargs=")
        if not join:
            raise TypeError(f"with join=False, give {name} to the join that fn calls")
    if _rebuilding.is_set():
        raise RuntimeError(
            "the function's module calls spawn when it is imported, so every rank would start"
            " ranks of its own. Move that call into a function, or into the main script"
        )
    # Pickled at once, so that errors come at the call and later changes do not reach the ranks.
    parts = {
        "The function, or something that it refers to,": fn,
        "An argument": (args, dict(kwargs or {})),
        "An option": options if join else None,
    }
    pickled = {what: pack(part, what) for what, part in parts.items()}
    # A notebook's cells have no files, and without them the ranks' tracebacks would show no code.
    cached: dict[str, Any] = linecache.cache.copy()
    cells = {name: entry for name, entry in cached.items() if len(entry) == 4 and entry[1] is None}
    return Spawn(partial(_be_rank, pickled, cells), size, seconds)


def _be_rank(pickled: dict[str, bytes], cells: dict[str, Any], _rank: int) -> object:
    from aiocoll._launch.processes.pickling import unpack

    linecache.cache.update(cells)
    _rebuilding.set()
    function, (args, kwargs), options = (unpack(data, what) for what, data in pickled.items())
    _rebuilding.clear()
    with nullcontext() if options is None else joining.join(**options):
        value = function(*args, **kwargs)
        # wait_for makes a coroutine of any awaitable.
        return asyncio.run(asyncio.wait_for(value, None)) if inspect.isawaitable(value) else value
