"""The other operations on float32, 2 ranks, NumPy, into arrays that are allocated beforehand.

The size is that of the larger array of the call, as in nccl-tests. A ping-pong is a round trip.
"""

import numpy as np

from benchmarks.doubling import PERIOD
from benchmarks.harness import Bench, Contender, compare
from benchmarks.report import Row, Target, size_name

RANKS = 2
AS_FAST = Target("vs mpi4py", at_least=1)
TARGETS = {8: None, 2**16: AS_FAST, 2**20: AS_FAST, 2**24: AS_FAST}
MOST_CALLS = 100_000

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


async def time_at(bench: Bench, operation: str, size: int) -> dict[str, list[float]]:
    loops, share, output = OPERATIONS[operation]
    rank, count = bench.group.rank, int(size // 4 * share)
    pattern = np.resize(np.arange(1, PERIOD + 1, dtype=np.float32), count)
    inputs = np.stack([pattern + PERIOD * each for each in range(RANKS)])
    first = inputs[rank].copy()
    # Each loop first changes its input, or the untimed call's result would pass for the timed ones.
    marked = slice(None, None, max(1, count // RANKS))
    inputs[:, marked] += 2
    expected = output(inputs, rank).ravel()
    t, out = np.empty_like(first), np.empty_like(expected)
    marks = t[marked]

    def marking(loop):
        def repeat(calls: int):
            np.add(marks, 1, out=marks)
            return loop(calls)

        return repeat

    def prepare() -> None:
        t[:], out[:] = first, 0

    ours, theirs = map(marking, loops(bench.group, bench.comm, t, out))
    return await bench.interleave(
        [Contender("aiocoll", ours), Contender("mpi4py", theirs, bound=True)],
        prepare,
        check=lambda calls: np.array_equal(out, expected) and np.array_equal(t, inputs[rank]),
        most_calls=MOST_CALLS,
    )


async def measure(bench: Bench):
    for operation in OPERATIONS:
        for size, target in TARGETS.items():
            times = await time_at(bench, operation, size)
            yield Row(f"{operation} {size_name(size)}", compare(times), target)
