"""The one thread that posts and polls requests, for every group of the process."""

import atexit
import ctypes
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from mpi4py import MPI

# Polling is flat out for this long, and for as long as the bytes would take at this speed.
_SPIN_SECONDS = 0.001
_BYTES_A_SECOND = 5e8
_LONGEST_NAP_SECONDS = 0.005
# A finished send may still sit in MPI's own queue, so a few ever rarer polls follow the last one.
_LINGER_SECONDS = 1.0


@dataclass(eq=False)
class Work:
    owner: object
    post: Callable[[list[MPI.Request]], None]
    finish: Callable[..., None]
    nbytes: int = 0
    requests: list[MPI.Request] = field(default_factory=list)


class _Progress:
    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._running: list[Work] = []
        # What closed groups left. It may never end, so it is no reason to poll.
        self._left: list[Work] = []
        self._failed: list[Work] = []
        self._busy_until = self._left_due = 0.0
        self._finalised = threading.Event()
        self._keyval_lock = threading.Lock()
        self._keyval: int | None = None
        self._thread = threading.Thread(target=self._run, name="aiocoll-mpi", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def watch_finalize(self) -> None:
        """No thread may be inside MPI when it ends. It first deletes COMM_SELF's attributes."""
        with self._keyval_lock:
            if self._keyval is None:
                self._keyval = MPI.Comm.Create_keyval(delete_fn=self._leave_mpi)
                MPI.COMM_SELF.Set_attr(self._keyval, True)

    def submit(self, work: Work) -> None:
        self._inbox.put(partial(self._post, work))

    def close(self, owner: object, last: Work) -> None:
        def close() -> None:
            self._post(last)
            self._left += [work for work in self._running if work.owner is owner]
            self._running = [work for work in self._running if work.owner is not owner]

        self._inbox.put(close)

    def _run(self) -> None:
        while self._run_jobs():
            if self._running:
                self._running = [work for work in self._running if not self._ended(work)]
            elif not self._finalised.is_set():
                MPI.COMM_SELF.Iprobe()
            if self._left and monotonic() > self._left_due and not self._finalised.is_set():
                self._left = [work for work in self._left if not self._ended(work)]
                self._left_due = monotonic() + _LONGEST_NAP_SECONDS

    def _run_jobs(self) -> bool:
        """Wait until the next poll is due, or a job comes. False means stop."""
        quiet = monotonic() - self._busy_until
        nap: float | None
        if self._running:
            nap = min(max(quiet / 20, 0), _LONGEST_NAP_SECONDS)
        else:
            nap = max(quiet, _SPIN_SECONDS) if quiet < _LINGER_SECONDS else None
        if nap == 0:
            os.sched_yield()
        with suppress(queue.Empty):
            job = self._inbox.get(nap != 0, nap)
            while job is not None:
                job()
                job = self._inbox.get_nowait()
            return False
        return True

    def _post(self, work: Work) -> None:
        try:
            self._require_mpi()
            work.post(work.requests)
        except Exception as error:
            return self._fail(work, error)
        self._running.append(work)
        spin = _SPIN_SECONDS + work.nbytes / _BYTES_A_SECOND
        self._busy_until = max(self._busy_until, monotonic() + spin)

    def _ended(self, work: Work) -> bool:
        try:
            self._require_mpi()
            if not MPI.Request.Testall(work.requests):
                return False
        except Exception as error:
            self._fail(work, error)
        else:
            work.requests.clear()
            work.finish()
        self._busy_until = max(self._busy_until, monotonic() + _SPIN_SECONDS)
        return True

    def _fail(self, work: Work, error: Exception) -> None:
        if work.requests:
            self._failed.append(work)  # Its other pieces may still use the buffer.
        work.finish(error)

    def _require_mpi(self) -> None:
        if self._finalised.is_set():
            raise RuntimeError("MPI has been finalised. Close the group before MPI.Finalize")

    def _leave_mpi(self, *_: object) -> None:
        if threading.current_thread() is self._thread:
            return self._finalised.set()
        self._inbox.put(self._finalised.set)
        while self._thread.is_alive() and not self._finalised.wait(_LONGEST_NAP_SECONDS):
            pass

    def _stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        # mpi4py finalises MPI after Python has freed its objects, and MPI may write to them then.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([self._running, self._left, self._failed]))


progress = _Progress()
