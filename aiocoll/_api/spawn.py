"""`spawn`. What starts processes is imported only when it is called."""

import atexit
import contextvars
import inspect
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import anyio

from aiocoll._api import joining
from aiocoll._core.future import Promise
from aiocoll._core.limits import MAX_RANKS
from aiocoll._core.validation import check_seconds

if TYPE_CHECKING:
    from aiocoll._api.spawn_call import SpawnCall

T = TypeVar("T")

# How long a cancelled wait may take to see the processes gone.
_UNWIND_SECONDS = 10.0
_CHOSEN_BY_SPAWN = ("rank", "world_size", "address", "token")


class Spawn(Generic[T]):
    """The processes that `spawn` has started. Await it, or `wait`, for the results in rank order.

    Cancelling the wait, or Ctrl-C during it, ends the processes.
    """

    def __init__(self, call: "SpawnCall") -> None:
        self._call = call
        self._outcome: Promise[list[T]] = Promise()
        _under_way.add(self)
        # A notebook tells by the context which cell the output belongs to.
        in_context = contextvars.copy_context().run
        threading.Thread(
            target=in_context, args=(self._run,), name="aiocoll-spawn", daemon=True
        ).start()

    def __await__(self) -> Generator[Any, None, list[T]]:
        return self._wait().__await__()

    def wait(self, timeout: float | None = None) -> list[T]:
        """Block this thread for the results. After this ``timeout`` the processes go on."""
        try:
            return self._outcome.wait(timeout)
        except BaseException as error:
            if not isinstance(error, Exception):
                self._abort_and_wait()
            raise

    def abort(self) -> None:
        """Kill the processes. A wait then raises `SpawnError`, once they are gone."""
        self._call.abort()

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

    def _run(self) -> None:
        try:
            results = self._call.run()
        except BaseException as error:
            _under_way.discard(self)
            self._outcome._fail(error, expected=self._call.aborted)
        else:
            _under_way.discard(self)
            self._outcome._succeed(results)


_under_way: set[Spawn[Any]] = set()
os.register_at_fork(after_in_child=_under_way.clear)


@atexit.register
def _end_all() -> None:
    for each in list(_under_way):
        if not each._call.aborted:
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
    """Start ``fn(*args, **kwargs)``, plain or async, on ``n`` new processes of this host.

    ``fn`` finds its group with `get_group`; ``options`` go to `join`. With ``join=False``, it
    calls a bare `join` itself. ``timeout`` counts from when the processes are up.
    """
    if not callable(fn):
        hint = ": pass the function, and do not call it" if inspect.iscoroutine(fn) else ""
        raise TypeError(f"fn must be callable, not {type(fn).__name__}{hint}")
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be an integer, not {type(n).__name__}")
    if not 1 <= n <= MAX_RANKS:
        raise ValueError(f"n must be from 1 to {MAX_RANKS}, not {n}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}: args=(x,)")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    seconds = check_seconds(timeout, "timeout")
    _check_options(options, join)

    from aiocoll._api.spawn_call import SpawnCall

    return Spawn(
        SpawnCall(fn, int(n), args, dict(kwargs or {}), seconds, options if join else None)
    )


def _check_options(options: Mapping[str, object], join: bool) -> None:
    for name in options:
        if name in _CHOSEN_BY_SPAWN:
            raise TypeError(f"spawn chooses {name} itself: leave it out")
        if name not in inspect.signature(joining.join).parameters:
            raise TypeError(f"{name} is no option of spawn or join. Give fn's own in kwargs=")
        if not join:
            raise TypeError(f"with join=False, give {name} to the join that fn calls")
