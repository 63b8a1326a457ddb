"""Calls on CUDA tensors, for which a stream waits in place of the host, as on torch's NCCL."""

import atexit
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

import aiocoll
from aiocoll.lowlevel import derive, interrupt_safe_lock
from aiocoll.torch._process_group.futures import when_done
from aiocoll.torch._process_group.operands import Operands, share_memory
from aiocoll.torch._process_group.work import Issuer, Work, ends_within, unregister

_log = logging.getLogger("aiocoll")
_cuda: Any = torch.cuda
_in_use: WeakSet["GpuCalls"] = WeakSet()


class Steps:
    """What is left of a call after its operations, such as copies. They are queued once."""

    def __init__(self, gpu: "GpuCalls", parts: Sequence[Any], operands: Operands) -> None:
        self._gpu = gpu
        self._left: tuple[Sequence[Any], Operands] | None = parts, operands
        self._lock = interrupt_safe_lock()
        self._end: Any = None

    def queue(self) -> Any:
        """For when the operations are on a stream. Returns the event after the last step."""
        with self._lock:
            if self._left is not None:
                parts, operands = self._left
                with self._gpu.own_stream() as stream:
                    for part in parts:
                        part.on_stream(stream).wait()
                    for tensor in operands.used:  # Or torch would reuse its memory too soon.
                        tensor.record_stream(stream)
                    operands.finish()
                    self._end, self._left = stream.record_event(), None
        return self._end


class GpuWork(Work):
    """The handle on a call whose operations, ``parts``, are on a GPU."""

    def __init__(
        self,
        gpu: "GpuCalls",
        parts: Sequence[Any],
        steps: Sequence[Steps],
        outputs: list[Tensor],
        seconds: float,
    ) -> None:
        future = parts[0] if len(parts) == 1 else derive(parts, lambda _: None)
        super().__init__(gpu.issuer, future, outputs, seconds)
        self._gpu, self.parts, self.steps = gpu, parts, steps
        self._ordered = False

    def queued(self) -> aiocoll.Future[None]:
        """Resolves when a stream can be made to wait for the call, or that has failed."""
        stream = _cuda.current_stream(self._gpu.device)
        return derive([part.on_stream(stream).ready() for part in self.parts], lambda _: None)

    def _wait(self, timeout: timedelta | None) -> None:
        if timeout:
            self._wait_at_most(timeout.total_seconds())
        elif self.message is not None and not ends_within(self.queued(), self._seconds):
            with self._withdrawing():
                self._order()
        self._order()
        if timeout:
            self.finish()

    def _order(self) -> None:
        """Have the current stream wait for the call. The host waits only for the ranks' match."""
        stream = _cuda.current_stream(self._gpu.device)
        for part in self.parts:
            part.on_stream(stream).wait()
        for steps in self.steps:
            stream.wait_event(steps.queue())
        if not self._ordered:
            self._ordered = True
            self._gpu.watch(self._operation, self._seconds, self.covers)

    def finish(self) -> None:
        """Once its operations have succeeded, wait on the host for the steps after them."""
        for steps in self.steps:
            steps.queue().synchronize()

    def _seen(self) -> None:
        if self._ordered:
            handles, self.registered = self.registered, ()
            for handle in handles:
                unregister(handle)
        super()._seen()

    def is_success(self) -> bool:
        return super().is_success() and all(steps.queue().query() for steps in self.steps)

    def result(self) -> list[Tensor]:
        if not self._ordered:
            super().result()
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        if self._ordered:  # A receive tells only at its end.
            self.wait(timedelta(seconds=self._seconds))
        return super().source_rank()

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self._is_probed():
            return torch.futures.Future()
        # Only with devices does it record events, on the current stream, for the tensors that it is
        # given. Its callbacks and its waiters follow those, and the futures of then() inherit this.
        ordered: Any = torch.futures.Future(devices=[self._gpu.device])
        errors: list[BaseException] = []

        def complete() -> None:
            with self._gpu.own_stream():
                try:
                    self._order()
                    self._issuer.raise_late_failure()
                except Exception as error:
                    errors.append(self._issuer.explain(error, self._seconds))
                self._seen()
                ordered.set_result(self._outputs)

        def outcome(_: object) -> list[Tensor]:
            if errors:  # C++ sees an error that is raised in then(), but not one that is set.
                raise errors[0]
            return self._outputs

        chained = ordered.then(outcome)
        when_done(self.queued(), complete)
        return chained


class GpuCalls:
    """One group's GPU, and the calls that are unfinished there."""

    def __init__(self, issuer: Issuer, device: torch.device) -> None:
        self.issuer, self.device = issuer, device
        self.watched: dict[aiocoll.Future[Any], float] = {}
        """Those that the caller has been told to go on from, with their timeouts."""
        self._collectives: dict[aiocoll.Future[Any], list[Tensor]] = {}
        self._with_steps: dict[GpuWork, None] = {}
        self._stream = _cuda.Stream(device)
        _in_use.add(self)

    @contextmanager
    def own_stream(self) -> Iterator[Any]:
        # Leaving a stream sets the device from before, and would start a context on an unused one.
        with _cuda.device(self.device), _cuda.stream(self._stream):
            yield self._stream

    def work(
        self,
        parts: Sequence[Any],
        operands: Operands | None,
        outputs: list[Tensor],
        seconds: float,
        *,
        collective: bool,
    ) -> GpuWork:
        steps = [Steps(self, parts, operands)] if operands is not None and operands.steps else []
        work = GpuWork(self, parts, steps, outputs, seconds)
        if steps:
            self._with_steps[work] = None
        elif collective:
            for part in parts:
                self._collectives[part] = outputs
                part.add_done_callback(self._collectives.pop)
        return work

    def batch(self, works: Sequence[Work], seconds: float) -> GpuWork:
        parts, steps = list[Any](), list[Steps]()
        for work in works:
            parts += work.parts if isinstance(work, GpuWork) else [work._operation]
            steps += getattr(work, "steps", ())
        return GpuWork(self, parts, steps, [t for work in works for t in work._outputs], seconds)

    def follow(self, tensors: Sequence[Any], *, direct: bool) -> None:
        """Order a call on these after the collectives that write them, as NCCL's one stream would.

        The group orders its own operations. That leaves an earlier call's steps, and, unless this
        call is ``direct``, what it does on the current stream before its operations.
        """
        with suppress(aiocoll.CollectiveError):  # The earlier call's handle has that.
            for work in list(self._with_steps):
                if work.is_completed():  # That also queues the steps of one that was dropped.
                    self._with_steps.pop(work, None)
                elif work.message is None and share_memory(work._outputs, tensors):
                    work._order()
            for part, outputs in () if direct else self._collectives.copy().items():
                if share_memory(outputs, tensors):
                    part.on_stream(_cuda.current_stream(self.device)).wait()

    def finish(self, _results: object = None) -> None:
        """Wait on the host for the steps of the calls whose operations have succeeded."""
        for work in list(self._with_steps):
            if Work.is_success(work):
                work.finish()
                self._with_steps.pop(work, None)

    def watch(self, future: aiocoll.Future[Any], seconds: float, covers: Sequence[Any]) -> None:
        """The caller goes on without its outcome, so a failure must reach it in another way."""
        self.watched[future] = seconds
        self.issuer._outstanding.drop((future, *covers))
        future.add_done_callback(self._ended)

    def settle(self) -> None:
        """Wait for the watched calls, which closing the group would fail on every rank."""
        for future, seconds in self.watched.copy().items():
            with suppress(aiocoll.CollectiveError):
                if not ends_within(future, seconds):
                    return
            self._ended(future)

    def _ended(self, future: aiocoll.Future[Any]) -> None:
        error, seconds = future.exception(), self.watched.get(future)
        if error is not None and seconds is not None and self.issuer.fail_late(error, seconds):
            _log.error(
                "a call failed on the GPU after wait() had returned, so work that followed it may "
                "have used wrong data: %s: %s",
                type(error).__name__,
                error,
            )
        self.watched.pop(future, None)


def device_in_use() -> torch.device | None:
    """This thread's GPU, unless the process has done nothing there."""
    index = _cuda.current_device()
    if torch._C._cuda_hasPrimaryContext(index):  # type: ignore[attr-defined]
        return torch.device("cuda", index)
    return None


@atexit.register
def _settle_all() -> None:
    if not hasattr(sys, "last_value") or hasattr(sys, "ps1"):  # Not after an uncaught exception.
        for gpu in list(_in_use):
            gpu.settle()


os.register_at_fork(after_in_child=_in_use.clear)
