"""`ScopeCalls`: what one rank has started in a scope, and how it ends that."""

import math
from collections.abc import Callable
from traceback import format_exception
from typing import Any

from aiocoll._core.call_keys import END_OF_SCOPE, describe_scope, encode_key
from aiocoll._core.errors import CollectiveError, PeerLostError, ScopeWithdrawn
from aiocoll._core.future import Future, Promise, all_settled, unlogged
from aiocoll._core.outcomes import DONE
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Plan
from aiocoll._runtime.dispatcher import Dispatcher
from aiocoll._runtime.operation import Operation
from aiocoll._runtime.receive import Receive
from aiocoll.backend import Call

_FEW_FUTURES = 16
# With these, the reason for a withdrawal fits in a record.
_SUMMARY_BYTES, _TRACEBACK_BYTES = 1000, 7000


class ScopedKey(bytes):
    """An encoded key, which the fast path takes as it is."""

    __slots__ = ()


class ScopeCalls:
    """Stands in for the group's `FastPath` and `Dispatcher`, and adds the scope's name to each key.

    The matcher counts each rank's exits, to tell one use of a name from the next. So every call
    must reach the log before the exit does. The dispatcher's lock guards that.
    """

    exited = False
    has_children = False
    """Whether the scopes whose names start with its own end with it."""
    _holds = 0  # Calls that are on their way to the log.
    _held_exit: Promise[None] | None = None
    _exit_is_logged = False
    _departs = False  # The group is closing, and that is what the other ranks should hear.
    _has_receives = False
    _prune_at = 0
    _withdrawn = False

    def __init__(self, dispatcher: Dispatcher, name: bytes) -> None:
        self.name = name
        self._dispatcher = dispatcher
        self._prefix = ScopedKey(name + END_OF_SCOPE)
        self._futures: list[Any] = []

    @property
    def repeats(self) -> Any:
        return self._dispatcher.fast_path.repeats

    def offer(
        self,
        kind: str,
        peer: object,
        t: object,
        option: object,
        out: object,
        key: object,
        timeout: object,
        stream: object,
    ) -> Future[Any] | None:
        if key is None and self._dispatcher.counts_as(kind) == "barrier":
            scoped = self._prefix
        else:
            try:
                scoped = ScopedKey(self._prefix + encode_key(key))
            except (TypeError, ValueError):
                return None  # The plan raises it.
        offer = self._dispatcher.fast_path.offer
        return self._take(offer, kind, peer, t, option, out, scoped, timeout, stream)

    def offer_repeat(
        self, t: object, op: object, key: bytes, timeout: object
    ) -> Future[Any] | None:
        offer = self._dispatcher.fast_path.offer_repeat
        return self._take(offer, t, op, self._prefix + key, timeout)

    def start(
        self,
        kind: str,
        key: bytes,
        peer: int | None,
        plan: Plan[Any],
        timeout: object,
        operands: Operands | None,
        make: Callable[..., Operation[Any]] | None = None,
    ) -> Future[Any]:
        dispatcher = self._dispatcher
        with dispatcher.lock:
            if self.exited:
                raise RuntimeError(
                    f"group {dispatcher.name!r}: {describe_scope(self.name)} has been left on rank "
                    f"{dispatcher.rank}, so {kind} cannot start. Make its calls inside its block"
                )
            self._holds += 1
        try:
            key = self._prefix + key
            future: Any = dispatcher.start(kind, key, peer, plan, timeout, operands, make)
            with dispatcher.lock:
                self._add(future)
                if self.exited:  # By another thread, just now.
                    self._hold_for(future)
            if self._withdrawn and future in dispatcher.queued:
                future.withdraw()
            return future  # type: ignore[no-any-return]
        finally:
            self._end_hold()

    def watch(self, key: bytes) -> Future[None]:
        """Ask for the `OUTCOME` before the exit, or to hear that it has `DRAINED` after it."""
        dispatcher, scoped = self._dispatcher, ScopedKey(self._prefix + key)
        future = dispatcher.fast_path.offer(
            "barrier", None, None, None, None, scoped, math.inf, None
        )
        if future is not None:
            return future
        try:
            return dispatcher.start(
                "barrier", bytes(scoped), None, _watch(), math.inf, None, Operation
            )
        except (CollectiveError, ValueError) as error:
            failed: Promise[None] = Promise()
            failed.set_exception(error, expected=True)
            return failed

    def ban(self, why: str, *, late: bool = False) -> None:
        """Have the log fail its unmatched calls and all later ones, on every rank."""
        with self._dispatcher.lock:
            if self._dispatcher.closed and not (self._withdrawn or self._exit_is_logged):
                self._departs = True
            elif not self._withdrawn:
                reason = "deadline" if late else "scope"
                self._dispatcher.native.ban_scope(self.name, reason, why, self._exit_is_logged)
            self._withdrawn = True

    def withdraw(self, why: str | None, *, late: bool = False) -> None:
        """`ban` it, unless ``why`` is None, and withdraw this rank's calls, queued ones too."""
        if why is not None:
            self.ban(why, late=late)
        for future in self.unfinished():
            if not late:
                future.withdraw()
            elif future._deadline is None:
                future._expire()  # It also watches a call that has matched and stands still.
            else:
                future._withdraw("timeout")

    def unfinished(self) -> list[Any]:
        return [future for future in list(self._futures) if not future.done()]

    def withdraw_quietly(self) -> None:
        """Withdraw this rank's calls, with no `ban` now or later, and ignore how they end."""
        self._withdrawn = True
        self.withdraw(None)
        for future in self._futures:
            unlogged(future)

    def exit(self) -> list[Future[Any]]:
        """Tell the other ranks, once, that no call follows. Returns what is yet to end."""
        dispatcher = self._dispatcher
        with dispatcher.lock:
            first, self.exited = not self.exited, True
            if first and dispatcher.queued:
                for future in self._futures:
                    self._hold_for(future)
            if first and self._holds:
                self._held_exit = Promise()
            elif first:
                self._log_exit()
            futures = [each for each in self._futures if not _has_succeeded(each)]
        if first and self._has_receives:
            dispatcher.inbox.discard(self._prefix)
        if self._held_exit is not None:
            futures.append(self._held_exit)
        return futures and [each for each in futures if not each.done()]

    def settled(self, *others: Future[Any]) -> Future[None] | None:
        """Exit. Returns what resolves when its calls and ``others`` have ended, if any has not."""
        waiting = [*self.exit(), *(each for each in others if not each.done())]
        return all_settled(waiting) if waiting else None

    def unread_failures(self) -> list[BaseException]:
        """Those of its calls that nobody has read, but for messages that had no other end."""
        return [
            error
            for future in self._futures
            if future._failure is not None
            and not (future._failure.read or future._unlogged)
            and not _had_no_partner(future, error := future.exception())
        ]

    def raise_unread(self) -> None:
        if errors := self.unread_failures():
            raise errors[0]

    def release(self) -> list[BaseException]:
        """Let go of its calls and their arrays. Returns `unread_failures`."""
        errors = self.unread_failures()
        self._futures = []
        return errors

    def _take(self, offer: Callable[..., Future[Any] | None], *call: object) -> Future[Any] | None:
        with self._dispatcher.lock:
            future = None if self.exited else offer(*call)
            if future is not None:
                self._add(future)
        return future

    def _add(self, future: Future[Any]) -> None:
        if isinstance(future, Receive):
            future._scope, self._has_receives = self, True
        if len(self._futures) > self._prune_at:
            self._futures = list(filter(_still_matters, self._futures))
            left = len(self._futures)
            self._prune_at = 0 if left < _FEW_FUTURES else 2 * left
        self._futures.append(future)

    def _hold_for(self, future: Any) -> None:
        if future in self._dispatcher.queued:
            self._holds += 1
            self._dispatcher.admit(_Hold(future._queue, self._end_hold))

    def _end_hold(self) -> None:
        with self._dispatcher.lock:
            self._holds -= 1
            if self._holds or self._held_exit is None:
                return
            self._log_exit()
        self._held_exit.set_result(None)

    def _log_exit(self) -> None:
        self._exit_is_logged = True
        if not self._departs:
            self._dispatcher.native.exit_scope(self.name, self.has_children)


class _Hold:
    """A place in a queue of operations, which tells when those before it have reached the log."""

    _ready = True

    def __init__(self, queue: object, reached: Callable[[], None]) -> None:
        self._queue, self._reached = queue, reached

    def _enter_log(self) -> None:
        self._reached()

    def _drive(self, mode: int) -> None:
        pass


def explain_exit(error: BaseException | None, *, traceback: bool = False) -> str:
    """What the other ranks are told: a line that sums an error up, and then its traceback.

    It is empty for a cancellation.
    """
    if error is None or is_cancellation(error):
        return ""
    try:
        message = " ".join(str(error).split())
    except Exception:
        message = ""
    name = type(error).__name__
    summary = _abridge(f"{name}: {message}" if message else name, _SUMMARY_BYTES)
    if not traceback or (isinstance(error, ScopeWithdrawn) and error.reason != "left"):
        return summary  # Such an error only follows from another rank's.
    return f"{summary}\n{_abridge(''.join(format_exception(error)), _TRACEBACK_BYTES)}"


def is_cancellation(error: BaseException) -> bool:
    """Of either library. Trio's task groups pass theirs on in an exception group."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cancellation, error.exceptions))
    return type(error).__name__ in ("CancelledError", "Cancelled")


def unwrap_loss(error: BaseException) -> BaseException:
    """A `PeerLostError` for an exception group that has only those, and cancellations.

    Whether a loss reaches a task before the cancellation that it causes is chance, and the same
    ``except`` should run either way.
    """
    if not isinstance(error, BaseExceptionGroup):
        return error
    causes = [unwrap_loss(each) for each in error.exceptions if not is_cancellation(each)]
    is_loss = causes and all(isinstance(each, PeerLostError) for each in causes)
    return causes[0] if is_loss else error


def _abridge(text: str, most: int) -> str:
    data = text.encode(errors="backslashreplace")
    if len(data) > most:
        data = data[: most // 2] + b" [...] " + data[-most // 2 :]
    return data.decode(errors="ignore")


def _watch() -> Plan[None]:
    yield Call("barrier", signature="barrier()", encrypted=True)


def _has_succeeded(future: Any) -> bool:
    """Without a look at the log. An `await` on the fast path leaves only its ``_outcome``."""
    return getattr(future, "_outcome", None) is DONE or (future._done and future._failure is None)


def _still_matters(future: Any) -> bool:
    if (failure := future._failure) is None:
        return not _has_succeeded(future)
    return not (failure.read or _had_no_partner(future, failure.error))


def _had_no_partner(future: Any, error: BaseException) -> bool:
    if future._dispatcher.counts_as(future._kind) == "barrier":
        return False
    if dropped := isinstance(error, ScopeWithdrawn) and error.reason == "left":
        future.exception()
    return dropped
