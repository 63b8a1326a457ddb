"""c10d's ``Backend`` on an aiocoll group."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

import aiocoll
from aiocoll.lowlevel import set_timeout
from aiocoll.torch._process_group.batches import open_batch
from aiocoll.torch._process_group.calls import Calls
from aiocoll.torch._process_group.forming import abort, form
from aiocoll.torch._process_group.gpu import GpuWork
from aiocoll.torch._process_group.work import Work

NAME = "aiocoll"

_c10d: Any = torch._C._distributed_c10d
_log = logging.getLogger("aiocoll")

_SUM = dist.ReduceOp.SUM

NATIVE = hasattr(_c10d.Backend, "split")
"""Whether torch's C++ can call a ``Backend`` that is written in Python, as it can from 2.14."""

# Typed as Any because its methods are overloaded for C++ in ways that no override can match.
_Base: Any = _c10d.Backend if NATIVE else object


class Options(_c10d.Backend.Options):  # type: ignore[misc]
    """A group's name, global ranks and timeout. Unlike its base, ``split_group`` can copy it."""

    def __init__(self, name: str, global_ranks: Sequence[int], timeout: timedelta) -> None:
        super().__init__(NAME, timeout)
        self.group_name, self.global_ranks_in_group = name, global_ranks

    def __reduce__(self) -> tuple[Any, ...]:
        return Options, (self.group_name, self.global_ranks_in_group, self._timeout)


class Backend(Calls, _Base):  # type: ignore[misc]
    """What serves a torch process group. torch fixes the names of its methods."""

    supports_splitting = True
    supports_coalescing = supports_time_estimate = supports_shrinking = False

    def __init__(self, place: Any) -> None:
        if NATIVE:
            _Base.__init__(self, place.group_rank, place.group_size)
        Calls.__init__(self, form(place), place.timeout)
        self._rank, self._size = place.group_rank, place.group_size
        self.store = place.store
        self._monitored = 0
        self.global_ranks = place.global_ranks_in_group
        self._options = Options(place.group_id, self.global_ranks, place.timeout)

    def __repr__(self) -> str:
        return f"<torch.distributed backend {NAME!r}, rank {self._rank} of {self._size}>"

    @property
    def options(self) -> Options:
        return self._options

    def rank(self) -> int:
        return int(self._rank)

    def size(self) -> int:
        return int(self._size)

    def name(self) -> str:
        return NAME

    getBackendName = _get_backend_name = name

    allreduce_sparse = Calls.allreduce

    def try_sum(self, tensors: list[torch.Tensor], opts: Any, waits: bool = False) -> Any:
        """What `allreduce` does, in fewer steps, if it is a sum of one dense tensor on the CPU.

        Otherwise False. A caller that ``waits`` at once gets None if the sum has succeeded by then.
        """
        tensor = tensors[0]
        if not (
            tensor.is_cpu
            and tensor.layout is torch.strided
            and tensor.is_contiguous()
            and not (tensor.is_complex() or tensor.is_neg())
            and opts.reduceOp == _SUM
        ):
            return False
        data = tensor.data if tensor.ndim == 1 else tensor.data.view(-1)
        waits = waits and self._batch is None and self.late_failure is None
        # A deadline and a handle cost as much as a small sum, which mostly ends at once.
        seconds = None if waits else self._seconds(opts)
        try:
            future = (self._formed or self._group).allreduce(data, timeout=seconds)
        except (aiocoll.CollectiveError, ValueError, TypeError) as error:
            raise self.explain(error, self._seconds(opts)) from error.__cause__
        if seconds is None:
            try:
                future.wait(0)
            except (TimeoutError, aiocoll.CollectiveError):
                set_timeout(future, seconds := self._seconds(opts))
            else:
                self._issued += 1
                return None
        return self._issue(Work(self, future, tensors, seconds))

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        """A barrier that names the ranks which rank 0 has not heard from within the timeout.

        As over Gloo, only rank 0 applies it, and collectives that are under way do not matter.
        """
        asked = getattr(opts, "timeout", opts)
        seconds = self._timeout if asked is None or asked < timedelta(0) else asked.total_seconds()
        own = seconds if self.rank() == 0 else seconds + self._timeout
        self._issued += 1
        self._monitored += 1
        try:
            self._group.barrier(key=f"monitored_barrier {self._monitored}", timeout=own).wait()
        except (aiocoll.CollectiveTimeout, aiocoll.PeerLostError) as error:
            late = [str(self._global(rank)) for rank in error.ranks]
            who = f"Ranks {', '.join(late)}" if wait_all_ranks else f"Rank {''.join(late[:1])}"
            verdict = f"{who} failed to pass monitoredBarrier in {round(seconds * 1000)} ms"
            if self.rank() != 0:
                verdict = (
                    f"Rank {self._global(self.rank())} successfully reached monitoredBarrier, "
                    "but received errors while waiting for send/recv from rank "
                    f"{self._global(0)}: {verdict}"
                )
            elif not seconds:
                verdict = f"Rank {self._global(0)} timed out in monitoredBarrier: {verdict}"
            explained = self.explain(error, own)
            explained.args = (f"{verdict}. {explained}",)
            raise explained from None

    def start_coalescing(self) -> None:
        open_batch.start()
        self._batch = []

    def end_coalescing(self) -> Work:
        open_batch.end()
        works, self._batch = self._batch or [], None
        futures = [work._operation for work in works]
        if self._gpu is not None and any(isinstance(work, GpuWork) for work in works):
            return self._issue(self._gpu.batch(works, self._timeout), "a batch", futures)
        return self._work(futures, [], self._timeout, message="a batch", covers=futures)

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()
        self._options._timeout = timeout

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._issued

    def _set_sequence_number_for_group(self) -> None:
        """There is nothing to agree on: every rank counts from 0."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """A device's engine opens at the first call that needs it."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank that is not in a new group has no part in making it."""

    def get_error(self) -> Any:
        return _c10d.ErrorType.SUCCESS  # As over Gloo, a failure belongs to a call.

    def split(self, store: Store, ranks: Sequence[int], opts: Any) -> "Backend | None":
        """That of a group of these ranks, in this order, or None if this rank is not among them."""
        if self.rank() not in ranks:
            return None
        members = [self._global(rank) for rank in ranks]
        # The parts of one split may share a name and a store.
        store = _c10d.PrefixStore(f"{members}/", store)
        return _backend(store, opts, list(ranks).index(self.rank()), len(ranks), members)

    def merge(self, store: Store, opts: Any, rank: int, size: int) -> "Backend":
        """That of a group with the ranks of other jobs, which share ``store``."""
        return _backend(store, opts, rank, size, [])

    def shutdown(self) -> None:
        for future in self._outstanding.futures():  # Each has a deadline.
            try:
                future.wait()
            except aiocoll.CollectiveError as error:
                _log.error("nobody read this failure: %s: %s", type(error).__name__, error)
            self._outstanding.forget([future])
        if self._gpu is not None:
            self._gpu.settle()
            self._gpu.finish()
        with suppress(aiocoll.CollectiveError):  # It never formed, which each use of it has raised.
            self._group.close().wait()
        self.raise_late_failure()

    def abort(self) -> None:
        self._broken.acquire(blocking=False)  # What this fails on a GPU is no news to the caller.
        self.late_failure = None
        abort(self._join)

    def _global(self, rank: int) -> int:
        return self.global_ranks[rank] if self.global_ranks else rank


def _backend(store: Store, opts: Any, rank: int, size: int, members: list[int]) -> Backend:
    place = _c10d._DistributedBackendOptions()
    place.store, place.group_id, place.timeout = store, opts.group_name, opts._timeout
    place.group_rank, place.group_size, place.global_ranks_in_group = rank, size, members
    return Backend(place)
