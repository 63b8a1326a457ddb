"""The thread that drives a team. UCC moves data only while it is polled."""

import atexit
import ctypes
import queue
import threading
import weakref
from collections import deque
from time import monotonic, thread_time
from typing import Any, TypeAlias

from aiocoll.backend import Call, Gpu

from . import _log
from ._abi import libc
from ._team import Team

# After the last sign of life it polls flat out for this long, and then ever more rarely.
_SPIN_SECONDS = 0.002
_LONGEST_NAP_SECONDS = 0.05
# UCC does not say whether a poll moved data, but one did that took this much more CPU time than
# two empty ones.
_WORKING_SECONDS = 0.00005
# UCX may still hold the last bytes of a call that has finished here, or an answer to a peer.
_LINGER_SECONDS = 0.25
_EXIT_SECONDS = 1.0
_RELAXED_CAPTURE = 2

_Direction: TypeAlias = tuple[str, int | None] | None
"""Sending to or receiving from one peer. None is for the collectives."""

_running: "weakref.WeakSet[Progress]" = weakref.WeakSet()
_kept_for_kernels: list[object] = []


class Progress:
    """Collectives run one at a time, and beside them one send and one receive for each peer."""

    def __init__(self, team: Team, gpu: Gpu | None) -> None:
        self._team = team
        self._gpu = gpu
        self._inbox: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._queues: dict[_Direction, deque[Call]] = {}
        self._requests: dict[_Direction, Any] = {}
        self._active_at = self._looking_until = float("-inf")
        self._closing = self._told_to_close = False
        self._thread = threading.Thread(target=self._run, name="aiocoll-ucc", daemon=True)
        self._thread.start()
        _running.add(self)

    def start(self, call: Call) -> None:
        if self._closing:
            raise RuntimeError("the UCC backend is closed")
        self._inbox.put(call)

    def close(self, timeout: float | None = None) -> None:
        self._closing = True
        self._inbox.put(None)
        self._thread.join(timeout)

    def _run(self) -> None:
        _log.take_errors()  # From now on they are collected.
        try:
            if self._gpu is not None:
                _make_current(self._gpu.ordinal)
            self._serve()
            if not self._queues:
                self._team.deliver()
        except Exception as error:
            self._end(error.with_traceback(None))
            while not self._told_to_close and (call := self._inbox.get()) is not None:
                call.finish(error)
        else:
            self._end(RuntimeError("the UCC backend was closed before the call ended"))

    def _serve(self) -> None:
        cheapest = float("inf")
        while self._accept(pause := self._pause()):
            before = thread_time()
            self._team.poll()
            cost = thread_time() - before
            if self._queues:
                cheapest = min(cheapest, cost)
                if cost > 2 * cheapest + _WORKING_SECONDS:
                    if pause == 0:
                        self._active_at = monotonic()
                    else:  # It may only have had cold caches, so it earns a short look.
                        self._looking_until = monotonic() + 4 * cost
            for direction in list(self._requests):
                self._advance(direction)

    def _pause(self) -> float | None:
        """How long to wait for a new call before the next poll."""
        now = monotonic()
        quiet = now - self._active_at
        if self._queues:
            spinning = quiet < _SPIN_SECONDS or now < self._looking_until
            return 0 if spinning else min(quiet / 4, _LONGEST_NAP_SECONDS)
        if quiet < _LINGER_SECONDS:
            return max(quiet, _SPIN_SECONDS)
        return _LONGEST_NAP_SECONDS if self._team.has_unsent_data() else None

    def _accept(self, seconds: float | None) -> bool:
        """Take the new calls. Return False once told to close."""
        if seconds == 0 and self._inbox.empty():
            libc.sched_yield()  # The event loop, or a peer, may be waiting for this core.
            return True
        try:
            call = self._inbox.get(timeout=seconds)
            stale = seconds != 0
            while call is not None:
                direction = (call.kind, call.peer) if call.kind in ("send", "recv") else None
                self._queues.setdefault(direction, deque()).extend(self._team.steps(call))
                if stale:  # Or a send would succeed on a connection that has just broken.
                    self._team.poll()
                    stale = False
                self._advance(direction)
                call = self._inbox.get_nowait()
        except queue.Empty:
            return True
        self._told_to_close = True
        return False

    def _advance(self, direction: _Direction) -> None:
        calls = self._queues[direction]
        while calls:
            if direction not in self._requests:
                self._requests[direction] = self._team.post(calls[0])
                self._active_at = monotonic()
            if not self._team.collect(self._requests[direction]):
                return
            del self._requests[direction]
            self._active_at = monotonic()
            self._team.note_success(calls[0])
            calls.popleft().finish()
        del self._queues[direction]

    def _end(self, error: Exception) -> None:
        """Destroy the team, and then fail the calls that are left."""
        self._team.destroy()
        calls = [call for each in self._queues.values() for call in each]
        if self._gpu:  # UCC's kernels cannot be stopped or waited for.
            _kept_for_kernels.extend(
                (each[0].inputs, each[0].outputs) for each in self._queues.values() if each
            )
        self._queues.clear()
        for call in calls:
            call.finish(error)


def _make_current(ordinal: int) -> None:
    """UCC and UCX work on the calling thread's CUDA context. This one keeps it for life.

    It also breaks no other thread's graph capture from now on.
    """
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {code} for cuda:{ordinal}")

    device, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
    call("cuDeviceGet", ctypes.byref(device), ordinal)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxPushCurrent_v2", context)


@atexit.register
def _stop_all() -> None:
    # UCX's destructors must not run under a thread that is polling it.
    for progress in list(_running):
        progress.close(_EXIT_SECONDS)
