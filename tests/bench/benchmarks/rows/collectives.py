"""The other operations on float32, 2 ranks, NumPy, into arrays that are allocated beforehand.

The size is that of the larger array of the call, as in nccl-tests. A ping-pong is a round trip.
The input is written before each call, except for the last ratio.
"""

import numpy as np

from benchmarks.changing import Changing, in_both_forms
from benchmarks.harness import Bench
from benchmarks.report import Point, Row, Target, size_name

RANKS = 2
SIZES = 8, 2**16, 2**20, 2**24
AT_LEAST = {"allgather 1 MiB": 1.1, "alltoall 1 MiB": 1.1, "ping-pong 8 B": 0.8}

# Each takes this rank's input and output, and gives aiocoll's loop and MPI's.


def broadcast(group, comm, t, out):
    if group.rank:
        t = out

    async def ours(calls: int) -> None:
        for _ in range(calls):
            await group.broadcast(t)

    async def theirs(calls: int) -> None:
        for _ in range(calls):
            comm.Bcast(t)

    return ours, theirs


def allgather(group, comm, t, out):
    out = out.reshape(RANKS, -1)

    async def ours(calls: int) -> None:
        for _ in range(calls):
            await group.allgather(t, out=out)

    async def theirs(calls: int) -> None:
        for _ in range(calls):
            comm.Allgather(t, out)

    return ours, theirs


def reduce_scatter(group, comm, t, out):
    async def ours(calls: int) -> None:
        for _ in range(calls):
            await group.reduce_scatter(t, out=out)

    async def theirs(calls: int) -> None:
        for _ in range(calls):
            comm.Reduce_scatter_block(t, out)

    return ours, theirs


def alltoall(group, comm, t, out):
    async def ours(calls: int) -> None:
        for _ in range(calls):
            await group.alltoall(t, out=out)

    async def theirs(calls: int) -> None:
        for _ in range(calls):
            comm.Alltoall(t, out)

    return ours, theirs


def ping_pong(group, comm, t, out):
    serves = group.rank == 0

    async def ours(calls: int) -> None:
        for _ in range(calls):
            if serves:
                await group.send(t, 1)
                await group.recv(1, out=out)
            else:
                await group.recv(0, out=out)
                await group.send(out, 0)

    async def theirs(calls: int) -> None:
        for _ in range(calls):
            if serves:
                comm.Send(t, 1)
                comm.Recv(out, 1)
            else:
                comm.Recv(out, 0)
                comm.Send(out, 0)

    return ours, theirs


# The loops, the input's share of the size, and a rank's output given every rank's input.
OPERATIONS = {
    "broadcast": (broadcast, 1, lambda inputs, rank: inputs[0] * rank),
    "allgather": (allgather, 1 / RANKS, lambda inputs, rank: inputs),
    "reduce_scatter": (reduce_scatter, 1, lambda inputs, rank: piece(inputs, rank).sum(0)),
    "alltoall": (alltoall, 1, lambda inputs, rank: piece(inputs, rank)),
    "ping-pong": (ping_pong, 1, lambda inputs, rank: inputs[0]),
}


def piece(inputs: np.ndarray, rank: int) -> np.ndarray:
    return np.hsplit(inputs, RANKS)[rank]


async def time_at(bench: Bench, operation: str, size: int) -> dict[str, float]:
    loops, share, output = OPERATIONS[operation]
    rank, data = bench.group.rank, Changing(bench.group, int(size // 4 * share))
    out = np.empty(output(data.of_all_ranks(), rank).size, np.float32)

    def prepare() -> None:
        data.reset()
        out[:] = 0

    def check(calls: int) -> bool:
        inputs = data.of_all_ranks()
        expected = output(inputs, rank).ravel()
        return np.array_equal(out, expected) and np.array_equal(data.t, inputs[rank])

    ours, theirs = loops(bench.group, bench.comm, data.t, out)
    return await in_both_forms(bench, ours, theirs, prepare, check, data.write)


async def measure(bench: Bench):
    for operation in OPERATIONS:
        for size in SIZES:
            case = f"{operation} {size_name(size)}"
            target = Target("vs mpi4py", at_least=AT_LEAST.get(case, 1))
            point = Point(f"Float32 {operation} on 2 ranks of one host", size)
            yield Row(case, await time_at(bench, operation, size), target, point)
