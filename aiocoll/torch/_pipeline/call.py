"""One call of a pipeline on one rank, from its start to the outcome that the stages share.

Each stage sends every other a status: None once its part is done, or else the first failure that
it knows of. So a failure does not have to pass through a stage that is busy.
"""

import concurrent.futures
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiocoll import (
    CollectiveError,
    CollectiveTimeout,
    Future,
    Group,
    PeerLostError,
    WithdrawnError,
)
from aiocoll.lowlevel import Promise
from aiocoll.torch._pipeline.stage import CallSpec, StageRunner
from aiocoll.torch._pipeline.streams import TransferContext

_LONGEST_MESSAGE = 4096


class StageError(CollectiveError):
    """The pipeline's stage on rank ``stage`` raised. There, ``__cause__`` is what it raised."""

    def __init__(self, message: str, stage: int = -1) -> None:
        super().__init__(message)
        self.stage = stage


_ABOUT_RANKS = {kind.__name__: kind for kind in (CollectiveTimeout, PeerLostError, WithdrawnError)}


class Call:
    """One ``train`` or ``forward``. ``worker`` advances it by a pass whenever a transfer ends."""

    def __init__(
        self,
        group: Group,
        spec: CallSpec,
        *,
        tag: str,
        label: str,
        timeout: float | None,
        worker: concurrent.futures.Executor,
        on_end: Callable[[], None],
    ) -> None:
        self._outcome: Promise[Any] | None = None  # From `begin` until it is set.
        self._group, self._worker, self._on_end = group, worker, on_end
        self._label, self._status_tag = label, f"{tag}/status"
        self._peers = [rank for rank in range(group.world_size) if rank != group.rank]
        mode = f"train() with schedule {spec.schedule!r}" if spec.schedule else "forward()"
        self._runner = StageRunner(spec, TransferContext(group, tag, mode, self.wake))
        self._status_receives: list[Future[Any]] = []
        self._status_sends: list[Future[None]] | None = None
        self._error: BaseException | None = None
        self._may_start = self._started = self._ended = self._due = self._withdrawn = False
        # Nothing is sent to it: it ends at the deadline, which by default only the group knows.
        self._deadline = group.recv(
            group.rank, tag="aiocoll.torch/pipeline deadline", timeout=timeout
        )

    def begin(self) -> Future[Any]:
        outcome = self._outcome = Promise(self._withdraw)
        self._deadline.add_done_callback(self._note_end)
        return outcome

    def allow_start(self) -> None:
        """No earlier call is using the tag."""
        self._may_start = True
        self.wake()

    def _withdraw(self) -> None:
        self._withdrawn = True
        self.wake()

    def wake(self, _: object = None) -> None:
        if not self._due and not self._ended:
            self._due = True
            with suppress(RuntimeError):  # The interpreter is exiting.
                self._worker.submit(self._advance)

    def _note_end(self, future: Future[Any]) -> None:
        future.exception()  # The call reports what matters, so this one stays out of the log.
        self.wake()

    def _advance(self) -> None:
        self._due = False
        if self._ended:
            return
        try:
            self._proceed()
        except BaseException as error:  # Even SystemExit: the other stages are waiting.
            self._fail(self._stage_error(error))
        if self._started:
            self._finish()
        if self._outcome is not None and (reason := self._reason_to_give_up()):
            self._fail(reason)
            self._settle()
            self.wake()

    def _proceed(self) -> None:
        if self._may_start and not self._started:
            self._started = True
            try:
                for peer in self._peers:
                    status = self._group.recv_object(peer, tag=self._status_tag, timeout=math.inf)
                    self._status_receives.append(status)
                    status.add_done_callback(self._note_end)
            finally:
                self._runner.start()
        if not self._started:
            return
        self._read_failures()
        if not self._error and not self._runner.finished and self._runner.step():
            self.wake()

    def _read_failures(self) -> None:
        ended = [status for status in self._status_receives if status.done()]
        # A status comes first, since a stage that leaves because of it is not the cause.
        errors = [_decode(*v.result()) for v in ended if not v.exception() and v.result()]
        errors += filter(None, (status.exception() for status in ended))
        errors += filter(None, (inbox.error for inbox in self._runner.inboxes))
        if errors:
            self._fail(errors[0])

    def _reason_to_give_up(self) -> BaseException | None:
        """Why not to wait for the other stages, which may never make this call."""
        rank = self._group.rank
        if self._withdrawn and (self._status_sends is None or self._error):
            return WithdrawnError(f"{self._label}: stage {rank} withdrew it", [rank])
        if not self._deadline.done():
            return None
        if not isinstance(error := self._deadline.exception(), CollectiveTimeout):
            return error
        late = [p for p, s in zip(self._peers, self._status_receives, strict=False) if not s.done()]
        return CollectiveTimeout(
            f"{self._label}: stage {rank} timed out; the other stages that had not finished are "
            f"{late if self._started else self._peers}. Have each make the call, or allow longer",
            late if self._started else self._peers,
        )

    def _stage_error(self, error: BaseException) -> BaseException:
        self._read_failures()
        if isinstance(error, PeerLostError):
            return error
        rank = self._group.rank
        wrapped = StageError(
            f"{self._label}: stage {rank} failed {self._runner.doing}: "
            f"{type(error).__name__}: {str(error)[:_LONGEST_MESSAGE]}",
            rank,
        )
        wrapped.__cause__ = error
        return wrapped

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
            self._runner.forget()

    def _finish(self) -> None:
        runner = self._runner
        if not self._error and not runner.finished:
            return
        for outbox in runner.outboxes:
            with suppress(CollectiveError, ValueError):  # The group is closed.
                outbox.end(complete=False)
        busy = [not inbox.drain() for inbox in runner.inboxes]
        busy += [outbox.backlog() > 0 for outbox in runner.outboxes]
        if self._status_sends is None:
            if any(busy) and not self._error:
                return
            self._send_status()
        # Not before the status is delivered: the caller may close the group next.
        if not all(send.done() for send in self._status_sends or ()):
            return
        all_reported = all(status.done() for status in self._status_receives)
        self._read_failures()
        if self._error or all_reported:
            self._settle()
        if all_reported and not any(busy):
            self._ended = True
            del self._runner  # It refers back to this, and would keep the batch until a collection.
            self._on_end()

    def _send_status(self) -> None:
        status = _encode(self._error, self._group.rank) if self._error else None
        self._status_sends = []
        for peer in self._peers:
            with suppress(CollectiveError, ValueError):
                send = self._group.send_object(status, peer, tag=self._status_tag, timeout=math.inf)
                self._status_sends.append(send)
                send.add_done_callback(self._note_end)

    def _settle(self) -> None:
        # This may last far longer, and a failure is logged only once its future is dropped.
        outcome, self._outcome = self._outcome, None
        if outcome is None:
            return
        self._deadline.withdraw()
        if self._error:
            outcome.set_exception(self._error, expected=isinstance(self._error, WithdrawnError))
        else:
            last = self._group.rank == self._group.world_size - 1
            outcome.set_result(self._runner.results if last else None)


def _encode(error: BaseException, rank: int) -> tuple[str, str, list[int]]:
    if isinstance(error, CollectiveTimeout | PeerLostError | WithdrawnError):
        return type(error).__name__, str(error), list(error.ranks)
    if isinstance(error, StageError):
        return "StageError", str(error), [error.stage]
    return "StageError", f"stage {rank} failed: {error}", [rank]


def _decode(kind: str, message: str, ranks: list[int]) -> BaseException:
    if kind in _ABOUT_RANKS:
        return _ABOUT_RANKS[kind](message, ranks)
    return StageError(message, ranks[0])
