"""Features about when things happen. None can fail because the machine is slow."""

import asyncio
import signal
import time
from collections.abc import Callable
from typing import Any

from aiocoll._core.errors import CollectiveTimeout, MismatchError, WithdrawnError
from aiocoll._core.future import Future
from aiocoll.testing._conformance.reference import expect
from aiocoll.testing._conformance.seat import Seat

# More int32 elements than sockets and staging buffers hold, so both sides must take part.
LARGE = 2**22
_LOOP_CPU_SECONDS = 0.003
_IDLE_SECONDS = 0.2


def mismatch(seat: Seat) -> None:
    group, odd = seat.group, seat.rank == seat.last
    calls: dict[str, Callable[[Any], Future[Any]]] = {
        "shape": lambda t: group.allreduce(seat.full(1, 6) if odd else t),
        "dtype": lambda t: group.allreduce(seat.full(1, 5, "float32") if odd else t),
        "op": lambda t: group.allreduce(t, "max" if odd else "sum"),
        "root": lambda t: group.broadcast(t, int(odd)),
        "kind": lambda t: group.broadcast(t) if odd else group.allreduce(t),
    }
    for what, call in calls.items():
        seat.expecting(f"ranks that disagree on the {what} all get MismatchError")
        error = seat.fails(call(array := seat.full(seat.rank + 1)), MismatchError)
        expect("the last rank's call is shown", seat.last in error.calls, True)
        seat.holds(array, seat.rank + 1)
    seat.usable()


def deadlines(seat: Seat) -> None:
    group, array = seat.group, seat.full(seat.rank + 1)
    seat.expecting("a deadline names the absent rank, and withdraws the call everywhere")
    early = None if seat.rank in (0, seat.last) else group.allreduce(array)
    group.barrier(key="deadlines").wait()
    if seat.rank == 0:
        error = seat.fails(group.allreduce(array, timeout=0.05), CollectiveTimeout)
        expect("the absent ranks", error.ranks, (seat.last,))
    seat.meet()
    if seat.rank:
        seat.fails(early or group.allreduce(array), WithdrawnError)
    seat.holds(array, seat.rank + 1)
    seat.expecting("a receive times out")
    seat.fails(group.recv(None, tag="never", timeout=0.01), CollectiveTimeout)
    seat.usable()


async def cancellation(seat: Seat) -> None:
    group = seat.group

    async def cancel(future: Future[Any]) -> None:
        task = asyncio.ensure_future(future)
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        expect("the task was cancelled", task.cancelled(), True)

    seat.expecting("an operation goes on when its task is cancelled")
    future = None
    if seat.rank == 0:
        await cancel(future := group.allreduce(seat.full(1)))
    seat.meet()
    seat.holds(await (future or group.allreduce(seat.full(1))), seat.n)

    seat.expecting("a cancelled receive loses no message")
    if seat.rank == 0:
        await cancel(group.recv(1, tag="cancelled"))
    seat.meet()
    if seat.rank == 0:
        seat.holds(await group.recv(1, tag="cancelled"), 9)
    elif seat.rank == 1:
        await group.send(seat.full(9), 0, tag="cancelled")

    seat.expecting("a withdrawn call fails on every rank, and leaves its array")
    array = seat.full(seat.rank + 1)
    if seat.rank == 0:
        (future := group.allreduce(array)).withdraw()
        seat.fails(future, WithdrawnError)
    seat.meet()
    if seat.rank:
        seat.fails(group.allreduce(array), WithdrawnError)
    seat.holds(array, seat.rank + 1)

    seat.expecting("a key that one rank gives up fails on the others")
    key = await group.broadcast_object(f"given up at {time.time_ns()}")
    if seat.rank == 0:
        group.withdraw(key)
    else:
        seat.fails(group.allreduce(array, key=key), WithdrawnError)
    seat.usable()


def _start_and_stall(seat: Seat, start: Callable[[], list[Future[Any]]]) -> list[Future[Any]]:
    """Rank 0 starts last, having frozen the last rank: the calls match, and cannot run."""
    futures = start() if seat.rank else None
    seat.group.barrier(key="stall").wait()
    seat.meet()
    if seat.rank == 0:
        seat.signal(seat.last, signal.SIGSTOP)
    return futures or start()


async def _thaw(seat: Seat, *futures: Future[Any]) -> list[Any]:
    """Only rank 0's loop can wake the last rank."""

    async def wake() -> None:
        for _ in range(20):
            await asyncio.sleep(0.005)
        seat.signal(seat.last, signal.SIGCONT)

    return (await asyncio.gather(*futures, *([] if seat.rank else [wake()])))[: len(futures)]


async def completion(seat: Seat) -> None:
    group = seat.group
    seat.expecting("a finished send no longer reads its array, and a finished receive is whole")
    # A larger message would go in slices, and its later ones only once the receiver has woken.
    count, peer = LARGE // 4, {0: seat.last, seat.last: 0}.get(seat.rank, seat.rank)
    arrays = [seat.full(seat.rank + 1, count) for _ in range(4)]

    def start_one(tag: int, array: Any) -> Future[Any]:
        if seat.rank == seat.last:
            return group.recv(peer, tag=tag, out=array)
        sent = group.send(array, peer, tag=tag)
        sent.add_done_callback(lambda _: seat.arrays.fill(array, -1))
        return group.recv(peer, tag=tag) if seat.rank else sent

    futures = _start_and_stall(seat, lambda: [start_one(*each) for each in enumerate(arrays)])
    for array in await _thaw(seat, *futures):
        if seat.rank:
            seat.holds(array, peer + 1, count)

    seat.expecting("a finished allreduce is whole, and no longer touches its array")
    array = seat.full(1, LARGE // 4)
    seat.holds(await group.allreduce(array), seat.n, LARGE // 4)
    seat.arrays.fill(array, -1)
    await group.barrier()
    seat.holds(array, -1, LARGE // 4)


async def free_loop(seat: Seat) -> None:
    group = seat.group
    seat.expecting("the loop runs while a call waits for a rank that only the loop can release")
    future = None
    if seat.rank == 0:
        waiter = asyncio.ensure_future(future := group.allreduce(seat.full(1)))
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
    seat.meet()
    await (waiter if future else group.allreduce(seat.full(1)))

    seat.expecting("the loop runs while the engine waits for a rank that only the loop can wake")
    array = seat.full(1, LARGE)
    await _thaw(seat, *_start_and_stall(seat, lambda: [group.allreduce(array, "max")]))

    seat.expecting("a large allreduce does its work off the loop's thread")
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
