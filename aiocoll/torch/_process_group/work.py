"""torch.distributed's handle on a call, and the calls whose outcomes are yet to be seen."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import aiocoll
from aiocoll.lowlevel import Promise, derive
from aiocoll.torch._process_group.errors import translate

_c10d: Any = torch._C._distributed_c10d

# Threads start only while all the others are busy.
_MOST_BLOCKED_CALLBACKS = 256


class Work(dist.Work):
    """The handle on one call.

    ``seen`` is called when the caller has been given the outcome. ``message_timeout`` is how many
    seconds `wait` gives a message, which has no deadline itself.
    """

    terms: tuple[Sequence[int], float] = (), 0
    """What `translate` needs for an error: the group's global ranks, and the call's timeout."""

    def __init__(
        self,
        future: Any,
        outputs: list[torch.Tensor],
        seen: Callable[[], None],
        label: str = "the operation",
        message_timeout: float | None = None,
    ) -> None:
        super().__init__()
        self._future = future
        self._outputs = outputs
        self._seen = seen
        self._label = label
        self._message_timeout = message_timeout

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            self._wait(timeout)
        except aiocoll.CollectiveError as error:
            ranks, seconds = self.terms
            seconds = timeout.total_seconds() if timeout and not self._future.done() else seconds
            raise translate(error, ranks, seconds) from error.__cause__
        finally:
            self._seen()
        return True

    def _wait(self, timeout: timedelta | None) -> None:
        if timeout:  # Zero is torch's word for none.
            if not ends_within(self._future, seconds := timeout.total_seconds()):
                raise aiocoll.CollectiveTimeout(
                    f"{self._label} is not done after {seconds:g} s. It goes on: wait again"
                )
        elif not ends_within(self._future, self._message_timeout):
            self._future.withdraw()
            try:
                self._future.wait()  # It may have matched just now.
            except aiocoll.WithdrawnError:
                raise aiocoll.CollectiveTimeout(
                    f"{self._label} was not answered within {self._message_timeout:g} s, and "
                    "is withdrawn. Check the other rank's call and its tag, or raise the timeout"
                ) from None

    def is_completed(self) -> bool:
        # Reading the outcome puts staged results in place.
        return self.is_success() or (self._future.done() and self._future.exception() is not None)

    def is_success(self) -> bool:
        return bool(self._future.done()) and self._future.exception() is None

    def exception(self) -> Any:
        if not self._future.done():
            return None
        self._seen()
        error = self._future.exception()
        return None if error is None else translate(error, *self.terms)

    def result(self) -> list[torch.Tensor]:
        if (error := self.exception()) is not None:
            raise error
        self._future.result()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        source: int | None = self._future.source
        if source is None:
            raise RuntimeError("only a receive that has finished has a source rank")
        return source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        # C++, such as DDP's reducer, sees an error raised in then(), but not one that is set.
        ended: Any = torch.futures.Future()
        outcome: torch.futures.Future[list[torch.Tensor]] = ended.then(lambda _: self.result())
        if self._future.done():
            ended.set_result(None)
        else:
            self._future.add_done_callback(lambda _: _complete_off_thread(ended))
        return outcome

    def boxed(self) -> Any:
        # A box holds only the C++ half of a handle, so it gets one that holds all of this.
        return _c10d.PythonCallbackWork(self.wait).boxed()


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

    def __init__(self, group: aiocoll.Group, timeout: timedelta) -> None:
        self._group = group
        self._timeout = timeout.total_seconds()
        self._outstanding = Outstanding()
        self._batch: list[Any] | None = None

    def _issue(
        self,
        future: Any,
        outputs: list[torch.Tensor],
        message: str | None = None,
        covers: Sequence[Any] = (),
        seconds: float | None = None,
    ) -> Work:
        """``covers`` are the earlier calls whose outcomes this one's includes."""
        if self._batch is not None:
            self._batch.append(future)
        seen = functools.partial(self._outstanding.forget, (future, *covers))
        if message is None:
            self._outstanding.add(future)
            work = Work(future, outputs, seen)
        else:
            label = f"group {self._group.name!r}: {message}"
            work = Work(future, outputs, seen, label, self._timeout)
        work.terms = self.global_ranks, seconds or self._timeout
        return work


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


def _give_to_reducer(reducer: Any, work: dist.Work, static_world_size: bool) -> None:
    """Hand DDP's reducer a handle that is all C++.

    It keeps no reference to the Python half of this one, and calls ``result()``, which torch does
    not pass on to a Python class.
    """
    if isinstance(work, Work):
        work = _c10d._create_work_from_future(work.get_future())
    _set_forward_pass_work_handle(reducer, work, static_world_size)


_set_forward_pass_work_handle = _c10d.Reducer._set_forward_pass_work_handle
_c10d.Reducer._set_forward_pass_work_handle = _give_to_reducer


def ends_within(future: Any, seconds: float | None) -> bool:
    """Wait for it. Its own failure is raised, even if that is a timeout."""
    try:
        future.wait(seconds)
    except TimeoutError as error:
        if isinstance(error, aiocoll.CollectiveError):
            raise
        return False
    return True


def _complete_off_thread(ended: Any) -> None:
    """torch's callbacks may block, as PowerSGD's do, so they stay off aiocoll's threads."""
    try:
        _callback_threads(os.getpid()).submit(ended.set_result, None)
    except RuntimeError:  # The interpreter is exiting.
        ended.set_result(None)


@functools.cache
def _callback_threads(pid: int) -> ThreadPoolExecutor:
    """A forked child needs its own."""
    return ThreadPoolExecutor(_MOST_BLOCKED_CALLBACKS, "aiocoll-torch")
