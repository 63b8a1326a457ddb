"""The result of work that is already under way."""

import itertools
import logging
import os
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Final, Generic, Self, TypeVar

from aiocoll._core.errors import WithdrawnError
from aiocoll._core.locks import locks_released, new_lock
from aiocoll._core.validation import stream_handle
from aiocoll._core.wakeups import Alarm, OnLoop, yield_to_loop

T = TypeVar("T")
Handoff = tuple[Callable[[int], None], Any]
"""Of an operation that is on a GPU's stream: what makes a stream wait for it, and its result."""

StreamUse = Callable[[int, object], None]
"""Tells a new CUDA array's library of a stream that uses it: the handle, and what the user gave."""

# The modes in which a future is driven, as in Endpoint::Mode.
PEEK: Final = 0
"""Look, and return at once."""
SPIN: Final = 1
"""The caller has nothing else to do: take less than a millisecond, then do as `WATCH`."""
WATCH: Final = 2
"""Return at once. The caller is going to sleep, so report without delay."""

_log = logging.getLogger("aiocoll")

# Small operations end without sleeping, so a tight loop of them has to yield on purpose.
_TURN_SECONDS = 0.0005
_yield_at = 0.0
# A signal that lands just before a sleep, or on another thread, does not end it. So the main thread
# wakes this often, to run the handler that other ranks may be waiting for.
_SIGNAL_SECONDS = 0.1

_lock = new_lock()
_reporting = threading.local()


def _end_of_turn(now: float) -> float:
    # By the host's clock, so that its ranks yield together and not each in turn while all wait.
    return now - now % _TURN_SECONDS + _TURN_SECONDS


def in_callback() -> bool:
    """Whether this thread is running a done callback."""
    return bool(getattr(_reporting, "depth", 0))


def _is_asyncios(callback: object) -> bool:
    return getattr(callback, "__module__", None) == "asyncio.tasks"


class _Failure:
    """Holds an error, and logs it if it is dropped unread."""

    __slots__ = ("error", "pid", "read", "traceback")

    def __init__(self, error: BaseException, read: bool) -> None:
        self.error = error
        self.traceback = error.__traceback__
        self.read = read
        self.pid = os.getpid()

    def __del__(self) -> None:
        with suppress(Exception):  # The interpreter may be half gone.
            if not self.read and self.pid == os.getpid():
                _log.error(
                    "nobody read this failure: %s: %s", type(self.error).__name__, self.error
                )


class Future(Generic[T]):
    """The result of work that is under way. Await it, any number of times, or `wait` for it.

    It works on asyncio and trio, and from any thread. Cancelling a task that awaits it ends only
    the wait, except for a receive. asyncio's ``wait``, ``gather``, ``as_completed``, ``wait_for``
    and ``shield`` take it as it is.
    """

    # No slots, so that the fast path's compiled class can be mixed in.
    _callbacks: list[Callable[[Any], object]] | None = None
    _cancel_called = False
    _done = False
    _failure: _Failure | None = None
    _handoff: "Future[Handoff] | None" = None  # Only an operation that may be on a GPU has one.
    _left_pending = False  # By the latest asyncio.wait.
    _made: "Sequence[StreamUse]" = ()
    _unlogged = False
    _value: Any = None

    def __init__(self) -> None:
        # Python 3.11 would make the dict at some later assignment, and can lose what another
        # thread assigns meanwhile.
        vars(self)

    @property
    def source(self) -> int | None:
        """The rank that a finished receive got its message from. Otherwise None."""
        return None

    def done(self) -> bool:
        """Whether it has ended, with a result or a failure. It never blocks."""
        if not self._done:
            self._drive(PEEK)
        return self._done

    def result(self) -> T:
        """Return the result or raise the failure. RuntimeError if it is not done."""
        self._prepare_outcome()
        if (failure := self._failure) is not None:
            failure.read = True
            raise failure.error.with_traceback(failure.traceback)
        return self._value  # type: ignore[no-any-return]

    def exception(self) -> BaseException | None:
        """Return the failure, or None after success. RuntimeError if it is not done."""
        self._prepare_outcome()
        if (failure := self._failure) is None:
            return None
        failure.read = True
        return failure.error

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Have ``callback(future)`` called when it is done, or at once if it is.

        Args:
            callback: It runs on any thread, and must not block. What it raises is logged.
        """
        if not callable(callback):
            raise TypeError(f"a callback must be callable, not {type(callback).__name__}")
        # asyncio.wait gives a callback that is not thread-safe. A user's cannot be put off in the
        # same way, since the loop's thread may be blocked until it has run.
        if _is_asyncios(callback):
            callback = OnLoop(callback)
        self._subscribe(callback)
        if not self._done:
            self._drive(WATCH)

    def remove_done_callback(self, callback: Callable[[Self], object]) -> int:
        """Take back a callback that has not been called. Returns how often it had been added.

        Args:
            callback: As given to `add_done_callback`.
        """
        if _is_asyncios(callback):
            self._left_pending = not self.done()
        with _lock:
            added = list(self._callbacks or ())
        found = [c for c in added if (c.callback if type(c) is OnLoop else c) == callback]
        return sum(map(self._unsubscribe, found))

    def cancel(self, msg: object = None) -> bool:
        """As `withdraw`, for what ``asyncio.wait`` leaves pending. False if it is too late.

        Awaiting it then raises `WithdrawnError`, unless it had matched. A receive with no ``out``
        leaves its message for the next one.

        Args:
            msg: Ignored. asyncio passes it.
        """
        # Unlike asyncio's own, it can end between the wait and this call, with a message unseen.
        if self.done() and not self._left_pending:
            return False
        self._cancel_called, self._left_pending = True, False
        self._wait_cancelled()
        self.withdraw()
        return not self._done or self.cancelled()

    def cancelled(self) -> bool:
        """Whether `cancel` has ended it."""
        if not (self._cancel_called and self.done()):
            return False
        self._prepare_outcome()
        return self._failure is not None and isinstance(self._failure.error, WithdrawnError)

    def withdraw(self) -> None:
        """Call the operation off on every rank, unless it has matched. Awaiting it tells which."""

    def on_stream(self, stream: Any) -> "OnStream[T]":
        """Await this for the result as soon as a CUDA stream has been made to wait for it.

        That does not prove success, and only that stream's later work may use the arrays.

        Args:
            stream: A torch or CuPy stream, anything with ``__cuda_stream__``, or a handle.

        Example::

            pending = group.allreduce(gradients)
            await pending.on_stream(consumer)
            ...
            await pending
        """
        return OnStream(self, stream)

    def wait(self, timeout: float | None = None) -> T:
        """Block this thread until it is done, and return the result or raise the failure.

        Args:
            timeout: Seconds to wait. None is no limit.

        Raises:
            TimeoutError: ``timeout`` has passed. The work goes on.
            RuntimeError: It would block a done callback.
        """
        if not self._done:
            self._drive(SPIN)
        if not self._done and not self._block(timeout):
            raise TimeoutError(f"not done after {timeout} s; the operation goes on")
        return self.result()

    def __await__(self) -> Generator[Any, None, T]:
        global _yield_at
        try:
            if monotonic() > _yield_at:
                yield from yield_to_loop()
                _yield_at = _end_of_turn(monotonic())
            if not self._done:
                self._drive(SPIN)
                if not self._done:
                    yield from self._sleep().__await__()
        except GeneratorExit:
            raise
        except BaseException:
            self._wait_cancelled()
            raise
        return self.result()

    def _drive(self, mode: int) -> None:
        """Give the work a chance to finish on this thread."""

    def _wait_cancelled(self) -> None:
        """A task that awaited it was cancelled."""

    def _prepare_outcome(self) -> None:
        """Runs before every read of the result or the failure."""
        if not self._done and not self.done():
            raise RuntimeError("the future is not done yet: await it, or call wait()")

    async def _settled(self) -> None:
        """Wait until it is done, without reading the outcome."""
        if not self._done:
            self._drive(WATCH)
        if not self._done:
            await self._sleep()

    async def _sleep(self) -> None:
        global _yield_at
        alarm = Alarm()
        self._subscribe(alarm.ring)
        try:
            await alarm.sleep()
        finally:
            self._unsubscribe(alarm.ring)
        # Not before it is up: a loop that wakes often would extend another thread's turn for ever.
        if (now := monotonic()) > _yield_at:
            _yield_at = _end_of_turn(now)

    def _block(self, timeout: float | None) -> bool:
        # A callback may run on the very thread that would have to produce the result.
        if in_callback():
            raise RuntimeError("wait() in a done callback could deadlock: use add_done_callback()")
        limit = threading.TIMEOUT_MAX if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        nap = _SIGNAL_SECONDS if threading.current_thread() is threading.main_thread() else limit
        gate = threading.Lock()
        gate.acquire()

        def release(_: object) -> None:
            gate.release()

        self._subscribe(release)
        try:
            with locks_released():
                end = monotonic() + limit
                while (left := end - monotonic()) > 0 and not gate.acquire(timeout=min(left, nap)):
                    pass
        finally:
            self._unsubscribe(release)
        return self.done()

    def _subscribe(self, callback: Callable[[Any], object]) -> None:
        with _lock:
            if self._callbacks is None:
                self._callbacks = []
            self._callbacks.append(callback)
        # Whoever finishes sets _done and then looks for callbacks, so one of us runs this one.
        if self._done:
            self._run_callbacks()

    def _unsubscribe(self, callback: Callable[[Any], object]) -> bool:
        with _lock:
            if self._callbacks and callback in self._callbacks:
                self._callbacks.remove(callback)
                return True
        return False

    def _succeed(self, value: T) -> None:
        self._value = value
        self._complete()

    def _fail(self, error: BaseException, *, expected: bool = False) -> None:
        """End with an error. One that the user brought about on purpose is never logged."""
        failure = _Failure(error, read=True)
        # With no call in between, during which another thread could fail it too, or could find
        # a failure on a future that is not done.
        if self._failure is None:
            self._failure, failure.read = failure, expected
        self._done, self._value = True, None
        self._complete()

    def _fail_instead(self, error: BaseException) -> None:
        """End with an expected error, whatever it has ended with. Neither is logged."""
        failure = _Failure(error, read=True)
        earlier, self._failure = self._failure, failure
        if earlier is not None:
            earlier.read = True
        self._done, self._value = True, None
        self._complete()

    def _complete(self) -> None:
        self._done = True
        if self._callbacks is not None:
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        with _lock:
            callbacks, self._callbacks = self._callbacks, None
        _reporting.depth = getattr(_reporting, "depth", 0) + 1
        interrupted = False
        try:
            for callback in callbacks or ():
                try:
                    callback(self)
                except KeyboardInterrupt:
                    interrupted = True  # The other callbacks may be all that wakes a waiter.
                except BaseException:  # Even SystemExit: other operations need this thread.
                    _log.exception("the done callback %r failed", callback)
        finally:
            _reporting.depth -= 1
        if interrupted and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt


class Promise(Future[T]):
    """A future that plain code ends, once, from any thread.

    Args:
        on_withdraw: Called by `withdraw`, until the promise has ended.
    """

    _claimed = False

    def __init__(self, on_withdraw: Callable[[], object] | None = None) -> None:
        super().__init__()
        self._on_withdraw = on_withdraw

    def set_result(self, value: T) -> None:
        """End with a result.

        Args:
            value: What awaiting it gives.

        Raises:
            RuntimeError: It has ended already.
        """
        self._claim()
        self._succeed(value)

    def set_exception(self, error: BaseException, *, expected: bool = False) -> None:
        """End with an error.

        Args:
            error: What awaiting it raises.
            expected: Whether to keep it out of the log if nobody reads it.

        Raises:
            RuntimeError: It has ended already.
        """
        if not isinstance(error, BaseException):
            raise TypeError(f"error must be an exception, not {type(error).__name__}")
        self._claim()
        self._fail(error, expected=expected)

    def withdraw(self) -> None:
        """Call ``on_withdraw``, unless it has ended. That alone does not end it."""
        if (on_withdraw := self._on_withdraw) is not None:
            on_withdraw()

    def _claim(self) -> None:
        with _lock:
            if self._claimed or self._done:
                raise RuntimeError("the promise has its outcome already")
            self._claimed = True
        self._on_withdraw = None  # It may refer back to this, and keep the work's memory.


class OnStream(Generic[T]):
    """What `Future.on_stream` gives. The thread that awaits it makes the stream wait."""

    def __init__(self, future: Future[T], stream: object) -> None:
        self._future = future
        self._handle = stream_handle(stream)
        self._stream = stream  # It may be all that keeps the handle valid.
        self._handoff = future._handoff

    def ready(self) -> Future[None]:
        """Resolves once waiting for this would not block. It never fails, and orders nothing."""
        return first_settled([self._handoff or self._future, self._future])

    def wait(self, timeout: float | None = None) -> T:
        """Block this thread instead. A TimeoutError from ``timeout`` withdraws nothing."""
        if self._handoff is None:
            return self._used(self._future.wait(timeout))
        self.ready().wait(timeout)
        return self._result(self._handoff)

    def __await__(self) -> Generator[Any, None, T]:
        if self._handoff is None:
            return self._used((yield from self._future.__await__()))
        try:
            yield from self.ready().__await__()
        except GeneratorExit:
            raise
        except BaseException:
            self._future._wait_cancelled()
            raise
        return self._result(self._handoff)

    def _result(self, handoff: Future[Handoff]) -> T:
        if self._future.done():
            return self._used(self._future.result())
        precede, result = handoff.result()
        precede(self._handle)
        return self._used(result)

    def _used(self, result: T) -> T:
        for note in self._future._made:
            note(self._handle, self._stream)
        return result


def unlogged(future: Future[T]) -> Future[T]:
    """Keep a future's failure out of the log if nobody reads it, and return the future.

    Args:
        future: One whose failure is expected, or is reported in another way.
    """
    future._unlogged = True  # Another thread may see the failure before the callback has read it.
    future.add_done_callback(lambda done: done.exception())
    return future


def all_settled(futures: Sequence[Future[Any]]) -> Future[None]:
    """Resolves when all are done, without reading their outcomes."""
    settled: Promise[None] = Promise()
    countdown = itertools.count(len(futures), -1)

    def count(_: object = None) -> None:
        if not next(countdown):
            settled._succeed(None)

    for future in futures:
        future.add_done_callback(count)
    count()
    return settled


def first_settled(futures: Sequence[Future[Any]]) -> Future[None]:
    """Resolves when any is done, without reading its outcome."""
    settled: Promise[None] = Promise()
    for future in futures:
        future.add_done_callback(lambda _: settled._succeed(None))
    return settled


def _renew_lock() -> None:
    global _lock
    _lock = new_lock()


os.register_at_fork(after_in_child=_renew_lock)
