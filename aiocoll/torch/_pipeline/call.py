"""One call of a pipeline on one rank, from its start to the outcome that the stages share.

Each stage sends every other a status: None once its part is done, or else the first failure that
it knows of. So a failure does not have to pass through a stage that is busy.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

from aiocoll import CollectiveError, CollectiveTimeout, Future, Group, PeerLostError, WithdrawnError
from aiocoll.lowlevel import Promise
from aiocoll.torch._pipeline.links import Transfers
from aiocoll.torch._pipeline.stage import CallSpec, StageRunner
from aiocoll.torch._pipeline.threads import Job, PassThreads

_LONGEST_MESSAGE = 4096


class StageError(CollectiveError):
    """A pipeline's stage raised. On its rank, ``__cause__`` is what it raised.

    Args:
        message: The error's text.
        stage: That rank. Also an attribute.
    """

    def __init__(self, message: str, stage: int = -1) -> None:
        super().__init__(message)
        self.stage = stage


_ERRORS = {e.__name__: e for e in (CollectiveTimeout, PeerLostError, WithdrawnError, StageError)}


class PipelineCall:
    """One ``train`` or ``forward``. ``worker`` advances it whenever a transfer or a pass ends.

    The passes run on ``threads``, so that no stage can keep it from its deadline.
    """

    def __init__(
        self,
        group: Group,
        spec: CallSpec,
        tag: str,
        label: str,
        worker: Executor,
        threads: PassThreads,
    ) -> None:
        self.ended: Promise[None] = Promise()
        """Set once nothing of it is left on its tag."""
        self._group, self._label, self._worker = group, label, worker
        self._peers = [rank for rank in range(group.world_size) if rank != group.rank]
        self._threads, self._scope = threads, spec.scope
        self._job: Job | None = None
        self._runner = StageRunner(spec, Transfers(group, tag, self._note_transfer))
        self._statuses = Transfers(group, f"{tag}/status", self._wake)
        self._reports: dict[int, Future[Any]] = {}  # The receive of each peer's status.
        self._error: BaseException | None = None
        self._raised: BaseException | None = None  # By a pass, until the worker takes note.
        self._due = self._withdrawn = self._reported = False
        self._may_step = True

    def begin(self, tag_is_free: Future[None], timeout: float | None) -> Future[Any]:
        # Nothing is sent to it: it ends at the deadline, which by default only the group knows.
        tag = "aiocoll.torch/pipeline deadline"
        self._deadline = self._group.recv(self._group.rank, tag=tag, timeout=timeout)
        outcome: Promise[Any] = Promise(self._withdraw)
        self._outcome: Promise[Any] | None = outcome  # Until it is set.
        self._steps, note_end = self._run(tag_is_free), self._statuses.note_end
        self._deadline.add_done_callback(note_end)
        tag_is_free.add_done_callback(note_end)
        return outcome

    def _withdraw(self) -> None:
        self._withdrawn = True
        self._wake()

    def _note_transfer(self) -> None:
        self._may_step = True
        self._wake()

    def _wake(self) -> None:
        if not self._due:
            self._due = True
            with suppress(RuntimeError):  # The interpreter is exiting.
                self._worker.submit(self._advance)

    def _advance(self) -> None:
        self._due = False
        next(self._steps, None)
        if self._outcome is not None and (reason := self._reason_to_give_up()):
            first = self._error is None
            self._fail(reason)
            if self._deadline.done() or not self._in_pass():
                self._settle()
            if first:
                self._wake()

    def _run(self, tag_is_free: Future[None]) -> Iterator[None]:
        """The whole call. It yields whenever it has to wait."""
        while not tag_is_free.done():
            yield
        self._attempt(self._start)
        while not self._has_failed() and (self._in_pass() or not self._runner.finished):
            if self._may_step and not self._in_pass():
                self._attempt(self._submit)
            yield
        while not (self._close_links() or self._has_failed()):
            yield
        sends = self._send_status()
        while True:
            idle = self._close_links()
            # Not before the status is delivered: the caller may close the group next.
            if all(send.done() for send in sends) and not self._in_pass():
                all_reported = all(report.done() for report in self._reports.values())
                if self._has_failed() or all_reported:
                    self._settle()
                if all_reported and idle:
                    break
            yield
        # They refer back to this, and would keep the batch until a collection.
        del self._runner, self._statuses, self._job, self._raised
        self.ended.set_result(None)

    def _start(self) -> None:
        for peer in self._peers:
            self._reports[peer] = self._statuses.start(self._group.recv_object, peer)
        for link in self._runner.links:
            link.listen()

    def _submit(self) -> None:
        job = Job(self._step, self._scope, self._wake)
        self._threads.submit(job)
        self._job = job

    def _step(self) -> bool:
        """On one of ``threads``: run the next pass, and tell whether another can follow at once."""
        self._may_step = False
        try:
            return self._raised is None and self._runner.step() and not self._runner.finished
        except BaseException as error:  # Even SystemExit: the other stages are waiting.
            self._raised = error
            return False

    def _in_pass(self) -> bool:
        """Whether a pass is running or is about to. The runner is then not the worker's to use."""
        return self._job is not None and not self._job.done

    def _close_links(self) -> bool:
        if self._in_pass():
            return False
        if self._error:
            self._runner.forget()
        closed = [link.close() for link in self._runner.links]
        return all(closed)

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._raised = error
            self._wake()

    def _has_failed(self) -> bool:
        ended = [report for report in self._reports.values() if report.done()]
        # A status comes first, since a stage that leaves because of it is not the cause.
        statuses = [report.result() for report in ended if not report.exception()]
        errors: list[BaseException] = [_ERRORS[s[0]](*s[1:]) for s in statuses if s is not None]
        errors += filter(None, (report.exception() for report in ended))
        errors += filter(None, (link.error for link in self._runner.links))
        if (error := self._raised) is not None:
            errors.append(error if isinstance(error, PeerLostError) else self._stage_error(error))
        if errors:
            self._fail(errors[0])
        return self._error is not None

    def _reason_to_give_up(self) -> BaseException | None:
        """Why not to wait for the other stages, which may never make this call."""
        rank = self._group.rank
        if self._withdrawn and (self._error or not self._reported):
            return WithdrawnError(f"{self._label}: stage {rank} withdrew it", [rank])
        if not self._deadline.done():
            return None
        if not isinstance(error := self._deadline.exception(), CollectiveTimeout):
            return error
        late = [p for p in self._peers if not (p in self._reports and self._reports[p].done())]
        where = f" {self._runner.doing}" if self._in_pass() else ""
        return CollectiveTimeout(
            f"{self._label}: stage {rank} timed out{where}; the other stages that had not finished "
            f"are {late}. Have each make the call, or allow longer",
            late,
        )

    def _stage_error(self, error: BaseException) -> StageError:
        wrapped = StageError(
            f"{self._label}: stage {self._group.rank} failed {self._runner.doing}: "
            f"{type(error).__name__}: {str(error)[:_LONGEST_MESSAGE]}",
            self._group.rank,
        )
        wrapped.__cause__ = error
        return wrapped

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
            if self._job is not None:
                self._threads.cancel(self._job)
            if not self._runner.finished:
                self._scope.withdraw()

    def _send_status(self) -> list[Future[None]]:
        status = _encode(self._error, self._group.rank) if self._error else None
        self._reported, sends = True, []
        for peer in self._peers:
            with suppress(CollectiveError, ValueError):  # The group is closed.
                sends.append(self._statuses.start(self._group.send_object, status, peer))
        return sends

    def _settle(self) -> None:
        # This may last far longer, and a failure is logged only once its future is dropped.
        outcome, self._outcome = self._outcome, None
        if outcome is None:
            return
        self._deadline.withdraw()
        self._runner.abandoned = True
        if self._error:
            outcome.set_exception(self._error, expected=isinstance(self._error, WithdrawnError))
        else:
            last = self._group.rank == self._group.world_size - 1
            outcome.set_result(self._runner.results if last else None)


def _encode(error: BaseException, rank: int) -> tuple[str, str, object]:
    """The name of its class in `_ERRORS`, and that class's arguments."""
    for kind in CollectiveTimeout, PeerLostError, WithdrawnError:
        if isinstance(error, kind):
            return kind.__name__, str(error), error.ranks
    if isinstance(error, StageError):
        return "StageError", str(error), error.stage
    return "StageError", f"stage {rank} failed: {error}", rank
