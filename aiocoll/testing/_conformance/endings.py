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
from aiocoll.testing._conformance.suite_rank import SuiteRank
from aiocoll.testing._conformance.timing import LARGE, start_and_stall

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


def leaks(me: SuiteRank) -> None:
    def work(group: Group) -> None:
        arrays = [me.full(1, 50_000) for _ in range(4)]
        futures = [
            group.allreduce(arrays[0]),
            group.broadcast(arrays[1]),
            group.send(arrays[2], (me.rank + 1) % me.n),
            group.recv((me.rank - 1) % me.n, out=arrays[3]),
        ]
        while futures:
            futures.pop().wait()
        references = list(map(weakref.ref, arrays))
        arrays.clear()
        _settles("arrays still held", lambda: sum(each() is not None for each in references))

    def cycle() -> None:
        with me.join() as group:
            work(group)
            me.meet()

    me.expecting("a finished operation lets go of its arrays")
    work(me.group)
    me.expecting("a closed group leaves no descriptor and no thread")
    cycle()  # An engine may keep what it sets up once for a process.
    time.sleep(0.2)
    descriptors, threads = _descriptors(), _threads()
    for _ in range(3):
        cycle()
    _settles("descriptors left by 3 groups", lambda: _descriptors() - descriptors)
    _settles("threads left by 3 groups", lambda: _threads() - threads)


def closed_peer(me: SuiteRank) -> None:
    me.expecting("what a rank sent before it closed arrives, and later calls name it")
    with me.join() as group:
        array = me.full(me.rank, 300_000)
        group.broadcast(array, me.last).wait()
        me.holds(array, me.last, 300_000)
        if me.rank != me.last:
            error = me.fails(group.allreduce(array), PeerLostError)
            expect("the last rank is named", me.last in error.ranks, True)
            me.meet(without=me.last)
    if me.rank == me.last:
        me.meet()


def _lose_last_rank(me: SuiteRank, *, kill: bool) -> None:
    """It is frozen after its call, so the others are inside the engine when they lose it."""
    me.expecting("a group joins")
    me.meet()
    group = (me.join() if kill else me.join(heartbeat_timeout=_HEARTBEAT_SECONDS)).wait()
    array, victim = me.full(1, LARGE), me.last
    me.usable(group)
    me.expecting(f"an allreduce under way raises PeerLostError that names rank {victim}")
    (future,) = start_and_stall(me, group, lambda: [group.allreduce(array)])
    if me.rank == 0 and kill:
        time.sleep(0.1)
        me.signal(victim, signal.SIGKILL)
    error = me.fails(future, PeerLostError)
    if me.rank != victim:
        expect("the lost ranks", error.ranks, (victim,))
        me.expecting("the survivors shrink, and close")
        with group.shrink() as survivors:
            expect("parent_ranks", survivors.parent_ranks, list(range(victim)))
            me.usable(survivors)
            me.meet(without=victim)
        group.close().wait()
        if me.rank == 0 and not kill:
            me.signal(victim, signal.SIGCONT)
    else:
        me.meet()
        group.close().wait()


def frozen_peer(me: SuiteRank) -> None:
    _lose_last_rank(me, kill=False)


def killed_peer(me: SuiteRank) -> None:
    _lose_last_rank(me, kill=True)


def clean_exit(me: SuiteRank) -> None:
    """The suite then lets the processes end."""
    me.usable()
    me.meet()
    me.group.recv(None, tag="never")
    me.expecting("a process ends with code 0 while its group is open and a receive is pending")
