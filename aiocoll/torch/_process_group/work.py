"""torch.distributed's handle on a call, and the calls whose outcomes are yet to be seen."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import aiocoll
from aiocoll.lowlevel import Promise, derive
from aiocoll.torch._process_group.errors import translate
from aiocoll.torch._process_group.futures import end_of, typed

_c10d: Any = torch._C._distributed_c10d
_init_handle = dist.Work.__init__
unregister = dist.Work.synchronize  # That is all that the base class's does.


class Work(dist.Work):
    """The handle on one call, whose timeout is ``seconds``."""

    covers: Sequence[Any] = ()
    """The earlier calls whose outcomes this one's includes."""
    message: str | None = None
    """Describes a send or a receive. That has no deadline itself, so `wait` applies the timeout."""
    registered: tuple[dist.Work, ...] = ()
    """Handles on this call that torch keeps for ``wait_tensor``, until it has been waited for."""

    def __init__(
        self, issuer: "Issuer", future: Any, outputs: list[torch.Tensor], seconds: float
    ) -> None:
        _init_handle(self)
        self._issuer = issuer
        self._operation = future
        self._outputs = outputs
        self._seconds = seconds

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            self._wait(timeout)
        except aiocoll.CollectiveError as error:
            self._issuer.raise_late_failure()  # It came first.
            ran_out = timeout and not self._operation.done()
            seconds = timeout.total_seconds() if timeout and ran_out else self._seconds
            raise self._issuer.explain(error, seconds) from error.__cause__
        finally:
            self._seen()
        if self._issuer.late_failure is not None:
            self._issuer.raise_late_failure()
        return True

    def _wait(self, timeout: timedelta | None) -> None:
        if timeout:  # Zero is torch's word for none.
            self._wait_at_most(timeout.total_seconds())
        elif self.message is None:
            self._operation.wait()
        elif not ends_within(self._operation, self._seconds):
            with self._withdrawing():
                self._operation.wait()

    def _wait_at_most(self, seconds: float) -> None:
        if not ends_within(self._operation, seconds):
            raise aiocoll.CollectiveTimeout(
                f"{self.message or 'the operation'} is not done after {seconds:g} s. "
                "It goes on: wait again"
            )

    @contextlib.contextmanager
    def _withdrawing(self) -> Iterator[None]:
        """Around a last wait for a message whose time is up. It may have matched just now."""
        self._operation.withdraw()
        try:
            yield
        except aiocoll.WithdrawnError:
            raise aiocoll.CollectiveTimeout(
                f"{self.message} was not answered within {self._seconds:g} s, and "
                "is withdrawn. Check the other rank's call and its tag, or raise the timeout"
            ) from None

    def _seen(self) -> None:
        """The caller has been given the outcome, if there is one."""
        self._issuer._outstanding.forget((self._operation, *self.covers))
        if self.registered and self._operation.done():
            handles, self.registered = self.registered, ()
            for handle in handles:
                unregister(handle)

    def is_completed(self) -> bool:
        # Reading the outcome puts staged results in place.
        return self.is_success() or (
            self._operation.done() and self._operation.exception() is not None
        )

    def is_success(self) -> bool:
        return bool(self._operation.done()) and self._operation.exception() is None

    def exception(self) -> Any:
        if not self._operation.done():
            return None
        self._seen()
        error = self._operation.exception()
        return None if error is None else self._issuer.explain(error, self._seconds)

    def result(self) -> list[torch.Tensor]:
        if (error := self.exception()) is not None:
            raise error
        self._operation.result()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        source: int | None = self._operation.source
        if source is None:
            raise RuntimeError("only a receive that has finished has a source rank")
        return source

    _source_rank = source_rank

    def _is_probed(self) -> bool:
        """Whether it is `behind` that calls ``get_future``."""
        if _probe.found is None:
            return False
        _probe.found.append(self)
        return True

    def get_future(self) -> Any:
        if self._is_probed():
            return torch.futures.Future()
        # C++, such as DDP's reducer, sees an error raised in then(), but not one that is set.
        outcome = end_of(self._operation).then(lambda _: self.result())
        # DDP's built-in FP16_COMPRESS hook is the one caller that insists on a typed future. The
        # callbacks of those share torch's few threads, so Python's, which may block, get none.
        if self._outputs and self._outputs[0].dtype is torch.float16 and _called_from_cpp():
            return typed(outcome, self._outputs)
        return outcome

    def end(self, event: Any) -> None:
        """Have the profiler's ``event`` last until the call is done."""
        ended: Any = torch.futures.Future()
        event._call_end_callbacks_on_future(ended)
        self._operation.add_done_callback(lambda _: ended.set_result(None))

    def for_cpp(self) -> Any:
        """C++ holds only its own half of a handle, so it needs one that holds all of this."""
        return _c10d.PythonCallbackWork(self.wait)

    def boxed(self) -> Any:
        return self.for_cpp().boxed()


class _Probe(threading.local):
    found: list[Work] | None = None


_probe = _Probe()


def behind(handle: object) -> Work | None:
    """The `Work` inside a handle that C++ has put around it, if ``handle`` is one.

    Of the two calls that such a handle passes on, ``get_future`` is harmless on any other.
    """
    if type(handle) is not dist.Work:
        return None
    found: list[Work] = []
    _probe.found = found
    try:
        with contextlib.suppress(RuntimeError):  # Some handles have no future.
            handle.get_future()
    finally:
        _probe.found = None
    return found[0] if found else None


def _called_from_cpp() -> bool:
    """For ``get_future``: whether the Python code above it has no call by that name."""
    above = sys._getframe(1).f_back
    return above is None or "get_future" not in above.f_code.co_names


class Outstanding:
    """The collectives that are under way, or have failed without the caller being told."""

    def __init__(self) -> None:
        self._futures: dict[aiocoll.Future[Any], None] = {}
        self._sweep_at = 1

    def add(self, future: aiocoll.Future[Any]) -> None:
        # A caller may drop a handle unread, and its tensors must not be kept for long.
        if len(self._futures) >= self._sweep_at:
            self.forget([f for f in self.futures() if f.done() and f.exception() is None])
            self._sweep_at = 2 * len(self._futures) or 1
        self._futures[future] = None

    def futures(self) -> list[aiocoll.Future[Any]]:
        return list(self._futures)

    def drop(self, futures: Iterable[aiocoll.Future[Any]]) -> None:
        for future in futures:
            self._futures.pop(future, None)

    def forget(self, futures: Iterable[aiocoll.Future[Any]]) -> None:
        """The caller has seen the outcome of those that are done."""
        for future in futures:
            if future.done():
                self._futures.pop(future, None)
        if not self._futures:
            self._sweep_at = 1


class Issuer:
    """Makes the handles on one group's calls, and keeps track of them."""

    global_ranks: Sequence[int] = ()
    """Empty for the default group."""
    late_failure: BaseException | None = None
    """That of a call on a GPU whose ``wait`` had returned, until the caller has been told."""
    _formed: aiocoll.Group | None = None

    def __init__(self, join: aiocoll.Join[aiocoll.Group], timeout: timedelta) -> None:
        self._join = join
        self._timeout = timeout.total_seconds()
        self._outstanding = Outstanding()
        self._batch: list[Work] | None = None
        self._broken = threading.Lock()
        self._issued = 0

    @property
    def _group(self) -> aiocoll.Group:
        """A subgroup's first use waits until it has formed."""
        return self._formed or self._await_group()

    def _await_group(self) -> aiocoll.Group:
        self._formed = self._join.wait()
        return self._formed

    def _issue(self, work: Work, message: str | None = None, covers: Sequence[Any] = ()) -> Work:
        self._issued += 1
        if self._batch is not None:
            self._batch.append(work)
        if covers:
            work.covers = covers
        if message is None:
            self._outstanding.add(work._operation)
        else:
            work.message = f"group {self._group.name!r}: {message}"
        return work

    def explain(self, error: BaseException, seconds: float) -> BaseException:
        return translate(error, self.global_ranks, seconds)

    def fail_late(self, error: BaseException, seconds: float) -> bool:
        """Keep it if it is the first. It has broken the group, so any others follow from it."""
        if first := self._broken.acquire(blocking=False):
            self.late_failure = self.explain(error, seconds)
        return first

    def raise_late_failure(self) -> None:
        if (error := self.late_failure) is not None:
            self.late_failure = None
            error.add_note("It is the failure of an earlier call, whose wait() had returned.")
            raise error


def barrier_after(
    barrier: aiocoll.Future[None], earlier: Sequence[aiocoll.Future[Any]]
) -> aiocoll.Future[None]:
    """A future that fails as soon as ``barrier`` does, and otherwise also waits for ``earlier``."""
    if not earlier:
        return barrier
    rest = derive(earlier, lambda _: None)
    over: Promise[None] = Promise()

    def follow(_: object) -> None:
        last = barrier if barrier.exception() else rest
        last.add_done_callback(lambda _: over.set_result(None))

    barrier.add_done_callback(follow)
    return derive([over, barrier], lambda _: rest.result())


def ends_within(future: Any, seconds: float | None) -> bool:
    """Wait for it. Its own failure is raised, even if that is a timeout."""
    try:
        future.wait(seconds)
    except TimeoutError as error:
        if isinstance(error, aiocoll.CollectiveError):
            raise
        return False
    return True
