"""Calls that give new arrays or objects, on 2 ranks. Receivers do not know the sizes beforehand.

mpi4py probes for a message's size, or first exchanges the sizes, and it pickles objects. A size is
that of the float32 that one rank has for another. A ping-pong is a round trip. The input is written
before each call, except for the last ratio.
"""

import numpy as np

from benchmarks.changing import Changing, in_both_forms
from benchmarks.harness import Bench
from benchmarks.report import Row, Target, size_name

RANKS = 2
SIZES = 8, 2**16
AS_FAST = Target("vs mpi4py", at_least=1)

# Each takes this rank's input, and a function that gives any rank's. It gives three functions:
# aiocoll's call, MPI's, and one for the right result.


def ping_pong(group, comm, t, input_of):
    from mpi4py import MPI

    status = MPI.Status()

    def receive(source: int) -> np.ndarray:
        message = comm.Mprobe(source, status=status)
        out = np.empty(status.Get_count(MPI.FLOAT), np.float32)
        message.Recv(out)
        return out

    ours = round_trip(group.rank, group.send, group.recv, t)
    return ours, blocking_round_trip(group.rank, comm.Send, receive, t), lambda: input_of(0)


def gather(group, comm, t, input_of):
    is_root = group.rank == 0

    def theirs():
        # Every rank's array has the root's shape, in aiocoll too.
        out = np.empty((RANKS, t.size), np.float32) if is_root else None
        comm.Gather(t, out)
        return out

    return lambda: group.gather(t), theirs, lambda: everyones(input_of) if is_root else None


def scatter(group, comm, t, input_of):
    rank, size, parts = group.rank, np.empty(1, np.int32), np.split(t, RANKS)

    def theirs():
        sizes = None if rank else np.array([part.size for part in parts], np.int32)
        comm.Scatter(sizes, size)
        out = np.empty(size[0], np.float32)
        comm.Scatterv(None if rank else [t, sizes], out)
        return out

    return lambda: group.scatter(parts), theirs, lambda: np.split(input_of(0), RANKS)[rank]


def allgatherv(group, comm, t, input_of):
    size, sizes = np.empty(1, np.int32), np.empty(RANKS, np.int32)
    mine = t[group.rank :]

    def theirs():
        size[0] = mine.size
        comm.Allgather(size, sizes)
        first, second = counts = sizes.tolist()
        out = np.empty(first + second, np.float32)
        comm.Allgatherv(mine, [out, counts])
        return [out[:first], out[first:]]

    return lambda: group.allgatherv(mine), theirs, lambda: [input_of(0), input_of(1)[1:]]


def alltoall(group, comm, t, input_of):
    def cut(whole: np.ndarray) -> list[np.ndarray]:
        return np.split(whole, [whole.size // RANKS - 1])

    parts, coming = cut(t), np.empty(RANKS, np.int32)

    def theirs():
        sizes = [part.size for part in parts]
        comm.Alltoall(np.array(sizes, np.int32), coming)
        first, second = counts = coming.tolist()
        out = np.empty(first + second, np.float32)
        comm.Alltoallv([t, sizes], [out, counts])
        return [out[:first], out[first:]]

    def result():
        return [cut(each)[group.rank] for each in everyones(input_of)]

    return lambda: group.alltoall(parts), theirs, result


def object_ping_pong(group, comm, o, input_of):
    ours = round_trip(group.rank, group.send_object, group.recv_object, o)
    theirs = blocking_round_trip(group.rank, comm.send, lambda src: comm.recv(None, src), o)
    return ours, theirs, lambda: input_of(0)


def broadcast_object(group, comm, o, input_of):
    return lambda: group.broadcast_object(o), lambda: comm.bcast(o), lambda: input_of(0)


def allgather_object(group, comm, o, input_of):
    return lambda: group.allgather_object(o), lambda: comm.allgather(o), lambda: everyones(input_of)


def everyones(input_of) -> list:
    return list(map(input_of, range(RANKS)))


def round_trip(rank: int, send, receive, value):
    async def serve():
        await send(value, 1)
        return await receive(1)

    async def answer():
        await send(received := await receive(0), 0)
        return received

    return answer if rank else serve


def blocking_round_trip(rank: int, send, receive, value):
    def serve():
        send(value, 1)
        return receive(1)

    def answer():
        send(received := receive(0), 0)
        return received

    return answer if rank else serve


# The calls, and how many ranks the input has a part for.
OF_ARRAYS = {
    "ping-pong with no out": (ping_pong, 1),
    "gather": (gather, 1),
    "scatter": (scatter, RANKS),
    "allgatherv": (allgatherv, 1),
    "uneven alltoall": (alltoall, RANKS),
}
OF_OBJECTS = {
    "ping-pong of an object": object_ping_pong,
    "broadcast_object": broadcast_object,
    "allgather_object": allgather_object,
}


async def figures(bench: Bench, calls, prepare, write) -> dict[str, float]:
    ours, theirs, expected = calls
    last = None

    async def awaiting(count: int) -> None:
        nonlocal last
        for _ in range(count):
            last = await ours()

    async def blocking(count: int) -> None:
        nonlocal last
        for _ in range(count):
            last = theirs()

    def check(count: int) -> bool:
        np.testing.assert_equal(last, expected())
        return True

    return await in_both_forms(bench, awaiting, blocking, prepare, check, write)


async def of_arrays(bench: Bench, make_calls, count: int) -> dict[str, float]:
    data = Changing(bench.group, count)
    calls = make_calls(bench.group, bench.comm, data.t, lambda rank: data.of_all_ranks()[rank])
    return await figures(bench, calls, data.reset, data.write)


async def of_objects(bench: Bench, make_calls) -> dict[str, float]:
    o = {"rank": bench.group.rank, "step": 0, "loss": 0.25, "phase": "train", "ids": [1, 2, 3]}

    def write() -> None:
        o["step"] += 1

    calls = make_calls(bench.group, bench.comm, o, lambda rank: o | {"rank": rank})
    return await figures(bench, calls, lambda: o.update(step=0), write)


async def measure(bench: Bench):
    for name, (make_calls, parts) in OF_ARRAYS.items():
        for size in SIZES:
            measured = await of_arrays(bench, make_calls, size // 4 * parts)
            yield Row(f"{name} {size_name(size)}", measured, AS_FAST)
    for name, make_calls in OF_OBJECTS.items():
        yield Row(name, await of_objects(bench, make_calls), AS_FAST)
