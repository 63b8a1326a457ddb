"""Features about how groups and ranks end."""

import gc
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable

from aiocoll._api.group import Group
from aiocoll._core.errors import PeerLostError
from aiocoll.testing._conformance.reference import expect
from aiocoll.testing._conformance.seat import Seat
from aiocoll.testing._conformance.timing import LARGE

# Threads and sockets end a moment after their group.
_SETTLE_SECONDS = 10
_HEARTBEAT_SECONDS = 3


def _settles(what: str, excess: Callable[[], int]) -> None:
    end = time.monotonic() + _SETTLE_SECONDS
    while excess() > 0 and time.monotonic() < end:
        gc.collect()
        time.sleep(0.02)
    expect(what, max(excess(), 0), 0)


def _descriptors() -> int:
    return len(os.listdir("/dev/fd"))


def _threads() -> int:
    """Native ones too, where the system lists them. The core's own pool comes and goes."""
    pooled = sum(thread.name == "aiocoll-worker" for thread in threading.enumerate())
    listed = os.path.isdir("/proc/self/task")
    return (len(os.listdir("/proc/self/task")) if listed else threading.active_count()) - pooled


def leaks(seat: Seat) -> None:
    def work(group: Group) -> None:
        arrays = [seat.full(1, 50_000) for _ in range(4)]
        futures = [
            group.allreduce(arrays[0]),
            group.broadcast(arrays[1]),
            group.send(arrays[2], (seat.rank + 1) % seat.n),
            group.recv((seat.rank - 1) % seat.n, out=arrays[3]),
        ]
        while futures:
            futures.pop().wait()
        references = list(map(weakref.ref, arrays))
        arrays.clear()
        _settles("arrays still held", lambda: sum(each() is not None for each in references))

    def cycle() -> None:
        with seat.join() as group:
            work(group)
            seat.meet()

    seat.expecting("a finished operation lets go of its arrays")
    work(seat.group)
    seat.expecting("a closed group leaves no descriptor and no thread")
    cycle()  # An engine may keep what it sets up once for a process.
    time.sleep(0.2)
    descriptors, threads = _descriptors(), _threads()
    for _ in range(3):
        cycle()
    _settles("descriptors left by 3 groups", lambda: _descriptors() - descriptors)
    _settles("threads left by 3 groups", lambda: _threads() - threads)


def closed_peer(seat: Seat) -> None:
    seat.expecting("what a rank sent before it closed arrives, and later calls name it")
    with seat.join() as group:
        array = seat.full(seat.rank, 300_000)
        group.broadcast(array, seat.last).wait()
        seat.holds(array, seat.last, 300_000)
        if seat.rank != seat.last:
            error = seat.fails(group.allreduce(array), PeerLostError)
            expect("the last rank is named", seat.last in error.ranks, True)
            seat.meet(without=seat.last)
    if seat.rank == seat.last:
        seat.meet()


def _lose_last_rank(seat: Seat, *, kill: bool) -> None:
    """It is frozen after its call, so the others are inside the engine when they lose it."""
    seat.expecting("a group joins")
    seat.meet()
    group = (seat.join() if kill else seat.join(heartbeat_timeout=_HEARTBEAT_SECONDS)).wait()
    array, victim = seat.full(1, LARGE), seat.last
    seat.usable(group)
    seat.expecting(f"an allreduce under way raises PeerLostError that names rank {victim}")
    future = group.allreduce(array) if seat.rank else None
    group.barrier(key="stall").wait()
    seat.meet()
    if seat.rank == 0:
        seat.signal(victim, signal.SIGSTOP)
        future = group.allreduce(array)
        if kill:
            time.sleep(0.1)
            seat.signal(victim, signal.SIGKILL)
    assert future is not None
    error = seat.fails(future, PeerLostError)
    if seat.rank != victim:
        expect("the lost ranks", error.ranks, (victim,))
        seat.expecting("the survivors shrink, and close")
        with group.shrink() as survivors:
            expect("parent_ranks", survivors.parent_ranks, list(range(victim)))
            seat.usable(survivors)
            seat.meet(without=victim)
        group.close().wait()
        if seat.rank == 0 and not kill:
            seat.signal(victim, signal.SIGCONT)
    else:
        seat.meet()
        group.close().wait()


def frozen_peer(seat: Seat) -> None:
    _lose_last_rank(seat, kill=False)


def killed_peer(seat: Seat) -> None:
    _lose_last_rank(seat, kill=True)


def clean_exit(seat: Seat) -> None:
    """The suite then lets the processes end."""
    seat.usable()
    seat.meet()
    seat.group.recv(None, tag="never")
    seat.expecting("a process ends with code 0 while its group is open and a receive is pending")
