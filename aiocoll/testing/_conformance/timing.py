"""Features about when things happen. None can fail because the machine is slow."""

import asyncio
import signal
import time
from collections.abc import Callable
from typing import Any

from aiocoll._api.group import Group
from aiocoll._core.errors import CollectiveTimeout, MismatchError, WithdrawnError
from aiocoll._core.future import Future
from aiocoll.testing._conformance.reference import expect
from aiocoll.testing._conformance.suite_rank import SuiteRank

# More int32 elements than sockets and staging buffers hold, so both sides must take part.
LARGE = 2**22
_LOOP_CPU_SECONDS = 0.003
_IDLE_SECONDS = 0.2


def mismatch(me: SuiteRank) -> None:
    group, odd = me.group, me.rank == me.last
    calls: dict[str, Callable[[Any], Future[Any]]] = {
        "shape": lambda t: group.allreduce(me.full(1, 6) if odd else t),
        "dtype": lambda t: group.allreduce(me.full(1, 5, "float32") if odd else t),
        "op": lambda t: group.allreduce(t, "max" if odd else "sum"),
        "root": lambda t: group.broadcast(t, int(odd)),
        "kind": lambda t: group.broadcast(t) if odd else group.allreduce(t),
    }
    for what, call in calls.items():
        me.expecting(f"ranks that disagree on the {what} all get MismatchError")
        error = me.fails(call(array := me.full(me.rank + 1)), MismatchError)
        expect("the last rank's call is shown", me.last in error.calls, True)
        me.holds(array, me.rank + 1)
    me.usable()


def deadlines(me: SuiteRank) -> None:
    group, array = me.group, me.full(me.rank + 1)
    me.expecting("a deadline names the absent rank, and withdraws the call everywhere")
    early = None if me.rank in (0, me.last) else group.allreduce(array)
    group.barrier(key="deadlines").wait()
    if me.rank == 0:
        error = me.fails(group.allreduce(array, timeout=0.05), CollectiveTimeout)
        expect("the absent ranks", error.ranks, (me.last,))
    me.meet()
    if me.rank:
        me.fails(early or group.allreduce(array), WithdrawnError)
    me.holds(array, me.rank + 1)
    me.expecting("a receive times out")
    me.fails(group.recv(None, tag="never", timeout=0.01), CollectiveTimeout)
    me.usable()


async def cancellation(me: SuiteRank) -> None:
    group = me.group

    async def cancel(future: Future[Any]) -> None:
        task = asyncio.ensure_future(future)
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        expect("the task was cancelled", task.cancelled(), True)

    me.expecting("an operation goes on when its task is cancelled")
    future = None
    if me.rank == 0:
        await cancel(future := group.allreduce(me.full(1)))
    me.meet()
    me.holds(await (future or group.allreduce(me.full(1))), me.n)

    me.expecting("a cancelled receive loses no message")
    if me.rank == 0:
        await cancel(group.recv(1, tag="cancelled"))
    me.meet()
    if me.rank == 0:
        me.holds(await group.recv(1, tag="cancelled"), 9)
    elif me.rank == 1:
        await group.send(me.full(9), 0, tag="cancelled")

    me.expecting("a withdrawn call fails on every rank, and leaves its array")
    array = me.full(me.rank + 1)
    if me.rank == 0:
        (future := group.allreduce(array)).withdraw()
        me.fails(future, WithdrawnError)
    me.meet()
    if me.rank:
        me.fails(group.allreduce(array), WithdrawnError)
    me.holds(array, me.rank + 1)

    me.expecting("a key that one rank gives up fails on the others")
    key = await group.broadcast_object(f"given up at {time.time_ns()}")
    if me.rank == 0:
        group.withdraw(key)
    else:
        me.fails(group.allreduce(array, key=key), WithdrawnError)
    me.usable()


def start_and_stall(me: SuiteRank, group: Group, start: Callable[[], list[Any]]) -> list[Any]:
    """Rank 0 starts last, having frozen the last rank: the calls match, and cannot run."""
    futures = start() if me.rank else None
    group.barrier(key="stall").wait()
    me.meet()
    if me.rank == 0:
        me.signal(me.last, signal.SIGSTOP)
    return futures or start()


async def _thaw(me: SuiteRank, *futures: Future[Any]) -> list[Any]:
    """Only rank 0's loop can wake the last rank."""

    async def wake() -> None:
        for _ in range(20):
            await asyncio.sleep(0.005)
        me.signal(me.last, signal.SIGCONT)

    results: list[Any] = await asyncio.gather(*futures, *([] if me.rank else [wake()]))
    return results[: len(futures)]


async def completion(me: SuiteRank) -> None:
    group = me.group
    me.expecting("a finished send no longer reads its array, and a finished receive is whole")
    # A larger message would go in slices, and its later ones only once the receiver has woken.
    count, peer = LARGE // 4, {0: me.last, me.last: 0}.get(me.rank, me.rank)
    arrays = [me.full(me.rank + 1, count) for _ in range(4)]

    def start_one(tag: int, array: Any) -> Future[Any]:
        if me.rank == me.last:
            return group.recv(peer, tag=tag, out=array)
        sent = group.send(array, peer, tag=tag)
        sent.add_done_callback(lambda _: me.arrays.fill(array, -1))
        return group.recv(peer, tag=tag) if me.rank else sent

    futures = start_and_stall(me, group, lambda: [start_one(*each) for each in enumerate(arrays)])
    for array in await _thaw(me, *futures):
        if me.rank:
            me.holds(array, peer + 1, count)

    me.expecting("a finished allreduce is whole, and no longer touches its array")
    array = me.full(1, LARGE // 4)
    me.holds(await group.allreduce(array), me.n, LARGE // 4)
    me.arrays.fill(array, -1)
    await group.barrier()
    me.holds(array, -1, LARGE // 4)


async def free_loop(me: SuiteRank) -> None:
    group = me.group
    me.expecting("the loop runs while a call waits for a rank that only the loop can release")
    future = None
    if me.rank == 0:
        waiter = asyncio.ensure_future(future := group.allreduce(me.full(1)))
        # Work that is left over from earlier features may fall into one window, but not into all.
        for _ in range(5):
            before = time.process_time()
            await asyncio.sleep(_IDLE_SECONDS)
            if (used := time.process_time() - before) < _IDLE_SECONDS / 10:
                break
        else:
            raise AssertionError(
                f"CPU time of a rank that waits {_IDLE_SECONDS} s: expected almost none, got "
                f"{used:.3f} s"
            )
    me.meet()
    await (waiter if future else group.allreduce(me.full(1)))

    me.expecting("the loop runs while the engine waits for a rank that only the loop can wake")
    array = me.full(1, LARGE)
    await _thaw(me, *start_and_stall(me, group, lambda: [group.allreduce(array, "max")]))

    me.expecting("a large allreduce does its work off the loop's thread")
    least = float("inf")
    for _ in range(10):
        before = time.thread_time()
        await group.allreduce(array)
        least = min(least, time.thread_time() - before)
        if max(await group.allgather_object(least)) < _LOOP_CPU_SECONDS:
            break
    if least >= _LOOP_CPU_SECONDS:
        raise AssertionError(
            f"CPU time of the loop's thread: expected about 1 ms at most, got {least * 1e3:.1f} ms"
        )
